"""Measures what jobs' logs take, and removes those beyond `max_log_age` and `max_log_storage`.

Both mean going through the log folder, so a walk is followed by a rest a hundred times as long.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from dibs.control.loop.runner import ControlLoop
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import NoRoom, Unavailable
from dibs.model.job import SYSTEM
from dibs.model.log_limits import LogLimits
from dibs.node import log_folder
from dibs.node.log_folder import LogTotals

log = logging.getLogger(__name__)

_REST_FACTOR, _LEAST_REST_SECONDS = 100, 5.0
_PATIENCE_SECONDS = 0.25
# Whoever waits for a job that has just ended may be about to ask for its log.
_SPARED_SECONDS = 5.0
_JOBS_IN_A_TURN, _JOBS_IN_A_QUERY = 25, 500


class LogUsage(NamedTuple):
    totals: LogTotals
    measured_at: float


class LogRetention:
    def __init__(self, loop: ControlLoop, is_being_read: Callable[[str], bool]) -> None:
        self._loop, self._is_being_read = loop, is_being_read
        self._folder = loop.backends.files.log_folder
        self._usage: LogUsage | None = None
        self._fresh_until = -math.inf
        self._measuring: asyncio.Task[None] | None = None

    async def usage(self) -> LogUsage | None:
        """Returns the latest measure, if there is one. A new one is awaited only briefly."""
        if time.monotonic() >= self._fresh_until:
            if self._measuring is None or self._measuring.done():
                self._measuring = asyncio.create_task(self._measure())
            await asyncio.wait([self._measuring], timeout=_PATIENCE_SECONDS)
        return self._usage

    async def keep(self) -> None:
        """Enforces the limits for as long as the server runs. Without any, it only sleeps."""
        settings, changed = None, asyncio.Event()

        def notice_change(state: StateView) -> None:
            if state.settings is not settings:
                changed.set()

        self._loop.after_turn.append(notice_change)
        while True:
            changed.clear()
            began, has_limits = time.monotonic(), True
            try:
                settings = self._loop.state.settings
                if has_limits := any(settings.log_limits):
                    await self.enforce()
            except (OSError, Unavailable) as error:
                log.warning("cannot remove old logs, and will try again: %s", error)
            # Removing a backlog may take long, which is no reason to rest for days.
            rest = min(_rest_after(began), 3600) if has_limits else None
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), rest)

    async def enforce(self) -> None:
        await self._measure()
        state = self._loop.state
        limits, now = state.settings.log_limits, state.clock.wall()
        if self._usage is None or not _may_be_beyond(limits, self._usage.totals, now):
            return
        causes = list((await asyncio.to_thread(self._choose, limits, now)).items())
        for start in range(0, len(causes), _JOBS_IN_A_TURN):
            if self._loop.state.settings.log_limits != limits:  # an admin has thought again
                break
            portion = causes[start : start + _JOBS_IN_A_TURN]
            await self._remove({job: why for job, why in portion if not self._is_being_read(job)})
        if causes:
            await self._measure()

    async def _measure(self) -> None:
        began, measured_at = time.monotonic(), self._loop.clock.wall()
        try:
            self._usage = LogUsage(
                await asyncio.to_thread(log_folder.add_up, self._folder), measured_at
            )
        except OSError as error:
            log.warning("cannot measure the logs: %s", error)
        self._fresh_until = time.monotonic() + _rest_after(began)

    def _choose(self, limits: LogLimits, now: float) -> dict[str, str]:
        """Returns the jobs whose logs are to go. Those of another database's jobs never count."""
        sizes, ends = log_folder.sizes_by_job(self._folder), dict[str, float | None]()
        ids = list(sizes)
        for start in range(0, len(ids), _JOBS_IN_A_QUERY):
            with self._loop.store.read() as reader:
                ends |= reader.end_times(ids[start : start + _JOBS_IN_A_QUERY])
        causes = log_folder.beyond_limits(limits, sizes, ends, now)
        return {job: why for job, why in causes.items() if now - (ends[job] or 0) > _SPARED_SECONDS}

    async def _remove(self, causes: Mapping[str, str]) -> None:
        """Notes the removal first, so that a kill leaves no log missing without its cause."""
        try:
            attempts = await self._loop.do(partial(note_removal, causes=causes))
        except NoRoom:  # only removing the logs can make room
            jobs = filter(None, map(self._loop.state.find, causes))
            attempts = {job.id: len(job.attempts) for job in jobs if job.ended}
        for job_id, count in attempts.items():
            try:
                await asyncio.to_thread(log_folder.remove, self._folder, job_id, count)
            except OSError as error:  # it comes first in every round, and must hold up no other
                log.warning("cannot remove the logs of job %s: %s", job_id, error)


def note_removal(state: State, causes: Mapping[str, str]) -> dict[str, int]:
    """Writes in ended jobs why their logs are about to go. Returns each one's count of attempts."""
    jobs = [job for job in map(state.find, causes) if job and job.ended and job.attempts]
    for job in jobs:
        if not job.logs_removed:
            job.attempts[-1].parts[0].logs_removed = causes[job.id]
            state.record(job, "expired", SYSTEM, f"its logs were removed, since {causes[job.id]}")
    return {job.id: len(job.attempts) for job in jobs}


def _may_be_beyond(limits: LogLimits, totals: LogTotals, now: float) -> bool:
    is_old = now - totals.oldest_write > (limits.age or math.inf)
    return is_old or totals.size > (limits.size or math.inf)


def _rest_after(began: float) -> float:
    return max(_LEAST_REST_SECONDS, (time.monotonic() - began) * _REST_FACTOR)
