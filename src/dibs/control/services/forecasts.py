"""Caches the forecast of start times. It is made on demand, in slices, so as to block nothing."""

import asyncio
import logging
import time
from statistics import median

from dibs.control.loop.runner import ControlLoop
from dibs.model.errors import Unavailable
from dibs.model.forecast_scope import MOST_FORECAST
from dibs.model.job import JobSpec
from dibs.model.reasons import Forecast
from dibs.sim.forecast import Forecaster

log = logging.getLogger(__name__)

_PAST_JOBS = 500
_SLICE_SECONDS = 0.001
_BUDGET_SECONDS = 0.4
_FRESH_SECONDS = 10.0
# After a slow forecast, the next one waits this many times as long as that one took.
_REST_FACTOR = 5
_QUICK_SECONDS = 0.05
# A forecast that so many changes overtake is cut short, and the next waits: jobs come first.
_MOST_CHANGES = 20
_OVERTAKEN_REST_SECONDS = 3.0
# A rush of short jobs is over once none has ended for this long.
_RUSH_GAP_SECONDS = 0.1


class Forecasts:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._known: dict[str, Forecast | None] = {}  # None where nothing tells when
        self._version, self._made_at, self._rest_until = -1, 0.0, 0.0
        self._making: asyncio.Task[None] | None = None

    def of(self, job_id: str) -> Forecast | None:
        return self._known.get(job_id)

    def covers(self, job_id: str) -> bool:
        """Whether the last forecast got as far as a job, even if it found no time for it."""
        return job_id in self._known

    def stands_in_rush(self) -> bool:
        """Whether the forecast is recent, and jobs end so fast that a new one would not last."""
        since_an_end = asyncio.get_running_loop().time() - self._loop.last_end
        return (
            since_an_end < _RUSH_GAP_SECONDS
            and self._loop.version > self._version + _MOST_CHANGES
            and time.monotonic() - self._made_at < _FRESH_SECONDS
        )

    async def refresh(self, patience: float) -> None:
        """Waits at most `patience` seconds for a forecast that includes the latest change."""
        deadline = time.monotonic() + patience
        version = self._loop.version
        while self._version < version or time.monotonic() - self._made_at > _FRESH_SECONDS:
            if not self._loop.state.scheduler.waiting:
                return
            if self._making is None:
                if time.monotonic() < self._rest_until:
                    return
                self._making = asyncio.create_task(self._make())
            left = max(0, deadline - time.monotonic())
            done, _ = await asyncio.wait([self._making], timeout=left)
            if not done:
                return

    async def _make(self) -> None:
        began, version = time.monotonic(), self._loop.version
        try:
            self._known = await self._run_forward(version + _MOST_CHANGES)
        except Exception as error:  # a forecast is never worth a failed request
            log.error("cannot make a forecast", exc_info=not isinstance(error, Unavailable))
        self._making, self._version, self._made_at = None, version, time.monotonic()
        if (took := self._made_at - began) > _QUICK_SECONDS:
            self._rest_until = self._made_at + took * _REST_FACTOR
        if self._loop.version > version + _MOST_CHANGES:
            self._rest_until = max(self._rest_until, self._made_at + _OVERTAKEN_REST_SECONDS)

    async def _run_forward(self, last_version: int) -> dict[str, Forecast | None]:
        past = await asyncio.to_thread(self._read_past)
        state = self._loop.state

        def likely_duration(job_id: str, elapsed: float) -> float | None:
            if (job := state.jobs.get(job_id)) is None:
                return None
            for key in _similarity_keys(job.user_id, job.spec):
                if longer := [seconds for seconds in past.get(key, ()) if seconds > elapsed]:
                    return median(longer)
            return None

        forecaster = Forecaster(state.now(), likely_duration)
        began = resumed = time.monotonic()
        for _ in forecaster.steps(state.scheduler.history(MOST_FORECAST)):
            now = time.monotonic()
            if now - began > _BUDGET_SECONDS or self._loop.version > last_version:
                return dict(forecaster.forecasts)
            if now - resumed > _SLICE_SECONDS:
                await asyncio.sleep(0)
                resumed = time.monotonic()
        return dict.fromkeys(forecaster.left_waiting()) | forecaster.forecasts

    def _read_past(self) -> dict[object, list[float]]:
        """Returns the durations of recent jobs, by similarity key."""
        past: dict[object, list[float]] = {}
        with self._loop.store.read() as reader:
            for user_id, spec, seconds in reader.recent_durations(_PAST_JOBS):
                for key in _similarity_keys(user_id, spec):
                    past.setdefault(key, []).append(seconds)
        return past


def _similarity_keys(user_id: int, spec: JobSpec) -> list[object]:
    """Returns the keys that a job shares with similar jobs, the most exact first."""
    size = spec.request.gpus, spec.request.gpu_fraction, spec.request.gpu_share
    kind = user_id, size, spec.config and spec.config.name
    program_and_script = tuple(word for word in spec.command if not word.startswith("-"))[:2]
    named = [(kind, "named", spec.name)] if spec.name else []
    return [(kind, spec.command), *named, (kind, "runs", program_and_script)]
