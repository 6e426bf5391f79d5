"""Erases the other copies of an environment that has left the database, and what has expired."""

import asyncio
import glob
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dibs.configs import ENV_FILE
from dibs.control.jobs import environments
from dibs.control.loop.runner import ControlLoop
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.model.bulk_changes import CHANGE_RECORD
from dibs.model.errors import Unavailable
from dibs.model.job import JobRecord
from dibs.model.notifications import Delivery
from dibs.model.size_limits import ENVIRONMENT_KEPT_DAYS
from dibs.model.states import Status
from dibs.model.transaction import Changes
from dibs.store.sqlite.files import remove_upgrade_copy, upgrade_copies

_UPGRADE_COPY_KEPT_DAYS = 7
# Scrubbing takes a few syncs, which must not come between every two short jobs. So a few
# are made at once, and any more at this pace.
_SCRUBS_AT_ONCE, _BETWEEN_SCRUBS_SECONDS = 8, 0.25
_AT_A_TIME = 2000
_RECORDS_WITH_URLS = ("message", "destination")


class Eraser:
    def __init__(self, loop: ControlLoop, database_file: str, snapshots: Sequence[str]) -> None:
        self._loop, self._store = loop, loop.store
        self._database_file, self._snapshots = database_file, snapshots
        self._maybe_deleted: set[str] = set()  # the digests of payloads that a job no longer uses
        self._is_dirty = True  # the last server may have been killed before it could scrub
        self._next_scrub_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._store.after_commit.append(self._note)
        # Scrubbing comes after the turn's launches, so that no job waits for it.
        loop.after_turn.append(lambda _: self._scrub_when_due())
        self._scrub_when_due()

    async def expire(self) -> None:
        """Erases what has been kept for its time: environments, messages and upgrades' copies."""
        now = self._loop.state.clock.wall()
        for copy, made_at in upgrade_copies(self._database_file).items():
            if now - made_at > _UPGRADE_COPY_KEPT_DAYS * DAY_SECONDS:
                remove_upgrade_copy(copy, f"it is over {_UPGRADE_COPY_KEPT_DAYS} days old")
        cutoff, has_erased = now - ENVIRONMENT_KEPT_DAYS * DAY_SECONDS, False
        await self._loop.do(partial(_drop_failed_messages, cutoff=cutoff))
        while digests := await asyncio.to_thread(self._expired, cutoff):
            await self._loop.do(partial(environments.erase, digests=digests))
            has_erased = True
        if has_erased:
            await self.sweep_snapshots()

    async def sweep_snapshots(self) -> None:
        """Removes config.env from the snapshots of all jobs whose environment is erased."""

        def sweep() -> None:
            for root in self._snapshots:
                for name in glob.glob(f"*/config/{ENV_FILE}", root_dir=root):
                    with self._store.read() as reader:
                        job = reader.job(name.partition(".")[0])
                    if job and (job.status is Status.COMPLETED or not job.payload_digest):
                        with suppress(OSError):
                            os.unlink(os.path.join(root, name))

        await asyncio.to_thread(sweep)

    def _expired(self, cutoff: float) -> dict[int, str]:
        with self._store.read() as reader:
            if reader.meta().get("environments_kept_since", 0) >= cutoff:
                return {}
            return reader.payloads_unused_since(cutoff, _AT_A_TIME)

    def _note(self, changes: Changes) -> None:
        """Notes what a commit has removed, and erases the files that held a copy of it."""
        for number, (digest, _) in changes.erased_payloads.items():
            self._maybe_deleted.add(digest)
            if (job := changes.changed_jobs.get(number)) and job.spec.config:
                self._remove_env_files(job)
        self._maybe_deleted.update(changes.edited_jobs.values())
        # A message has its URL until it is sent, and a bulk change its jobs' environments.
        has_secrets = any(
            kind in _RECORDS_WITH_URLS or (kind == CHANGE_RECORD and record is None)
            for (kind, _), record in changes.records.items()
        )
        self._is_dirty |= has_secrets or bool(changes.deleted_jobs)
        if changes.deleted_jobs:
            oldest = min(job.queued_at for job in changes.deleted_jobs)
            for copy, made_at in upgrade_copies(self._database_file).items():
                if oldest <= made_at:
                    remove_upgrade_copy(copy, "a job that it holds has been deleted")

    def _remove_env_files(self, job: JobRecord) -> None:
        files = self._loop.backends.files
        for attempt in job.attempts:
            for nth in range(len(attempt.parts)):
                for shared in (False, True):
                    folder = files.snapshot_folder(job.id, attempt.number, shared, nth)
                    with suppress(OSError):
                        os.unlink(os.path.join(folder, "config", ENV_FILE))

    def _scrub_when_due(self) -> None:
        if self._timer or not (self._is_dirty or self._maybe_deleted):
            return
        if (wait := self._next_scrub_at - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(wait, self._scrub)
        else:
            self._scrub()

    def _scrub(self) -> None:
        """Has the database overwrite what was deleted from it, if that held a secret."""
        self._timer = None
        with suppress(Unavailable):
            # Equal jobs share a payload, so most leave it where it is.
            self._is_dirty |= not all(map(self._store.has_payload, self._maybe_deleted))
            self._maybe_deleted.clear()
            self._is_dirty = self._is_dirty and not self._store.database.scrub()
        earliest = time.monotonic() - _SCRUBS_AT_ONCE * _BETWEEN_SCRUBS_SECONDS
        self._next_scrub_at = max(self._next_scrub_at, earliest) + _BETWEEN_SCRUBS_SECONDS
        self._scrub_when_due()


def _drop_failed_messages(state: State, cutoff: float) -> None:
    """Removes old messages that were given up, since they keep their URLs for a retry."""
    for message in list(state.outbox.messages.values()):
        if message.status is Delivery.FAILED and (message.tried_at or 0) < cutoff:
            state.outbox.remove(message)
