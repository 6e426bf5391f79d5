"""Chooses the job to stop when memory runs short.

No process is in charge, since a server may be away. Each keeper writes its job's `Standing` in its
record and reads those of the others. All apply one rule, and each acts only on its own job.
"""

import fcntl
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from dibs.node.keeper.memory.headroom import Headroom
from dibs.node.keeper.record import Record

# Memory is tight from when fewer than TIGHT reserves are spare, until more than _AMPLE are.
TIGHT, _AMPLE = 3, 8
_CALM_SECONDS = 3600.0  # after so long above TIGHT, memory is no longer tight either
# A job counts as growing for twice the time that its last step took, within these bounds.
_STEPS_PER_RESERVE, _GROWING_SECONDS = 64, (1.0, 600.0)


class Standing(NamedTuple):
    """What the rule needs to know of a job. Sizes are in bytes."""

    asked: int | None = None
    held: int = 0
    taken: int = 0  # since memory became tight, beyond its peak until then
    growing_until: float = 0.0  # on the monotonic clock

    @property
    def excess(self) -> int:
        return self.held - (self.asked or 0)


class Growth:
    """Follows one job's memory beside the headroom, to tell whether it took the last of that."""

    def __init__(self, asked: int | None) -> None:
        self._asked = asked
        self._peak = self._peak_before = self._peak_at_step = 0
        self._tight_at: float | None = None
        self._stepped_at: float | None = None
        self._growing_until = 0.0

    def standing(self, held: int, room: Headroom, now: float) -> Standing:
        self._peak = max(self._peak, held)
        if room.spare < TIGHT * room.reserve:
            self._tight_at = now
        elif (
            self._tight_at is None
            or room.spare > _AMPLE * room.reserve
            or now - self._tight_at > _CALM_SECONDS
        ):
            self._tight_at, self._peak_before = None, self._peak
        if self._peak - self._peak_at_step >= room.reserve / _STEPS_PER_RESERVE:
            took = 0.0 if self._stepped_at is None else now - self._stepped_at
            least, most = _GROWING_SECONDS
            self._growing_until = now + min(max(2 * took, least), most)
            self._stepped_at, self._peak_at_step = now, self._peak
        return Standing(self._asked, held, max(0, held - self._peak_before), self._growing_until)


def choose_victim(jobs: Mapping[str, Standing], room: Headroom, now: float) -> str | None:
    """Returns the job to stop now, if any."""
    if room.spare >= room.reserve or (chosen := furthest_over(jobs, room, now)) is None:
        return None
    # A job that has the machine to itself may fill it, unless it goes on growing past its request.
    job = jobs[chosen]
    return chosen if len(jobs) > 1 or (job.asked and job.growing_until > now) else None


def furthest_over(jobs: Mapping[str, Standing], room: Headroom, now: float) -> str | None:
    """Returns the job that is furthest over what it asked for, of those that it helps to stop.

    A job that asked for nothing is over by all that it holds. That counts against it only if it is
    taking the last of the memory, or keeps others from what they asked for.
    """
    least = room.reserve // 2
    over = {name: job for name, job in jobs.items() if job.excess >= least}
    decisive = max(room.spare, least, 1)  # whoever took this much took the last of the memory
    candidates = [
        name
        for name, job in jobs.items()
        if job.asked
        and job.excess > 0
        and (name in over or (job.growing_until > now and job.taken >= decisive))
    ]
    unstated = [name for name, job in over.items() if not job.asked]
    growing = [name for name in unstated if jobs[name].growing_until > now]
    if sum(jobs[name].taken for name in growing) >= decisive:
        candidates.append(max(growing, key=lambda name: (jobs[name].taken, name)))
    if not candidates and room.spare < least:
        within = (job for job in jobs.values() if job.asked and job.excess <= 0)
        if sum(job.taken for job in within if job.growing_until > now) >= room.reserve:
            candidates = [name for name in unstated if jobs[name].held >= room.reserve]
    return max(candidates, key=lambda name: (jobs[name].excess, name), default=None)


def read_standings(records: str) -> dict[str, Standing]:
    """Returns the standing of each attempt that runs from that folder of records, by handle."""
    found = {}
    with suppress(OSError):
        for handle in os.listdir(records):
            with suppress(OSError), Record(os.path.join(records, handle)) as record:
                status = record.status()
                if "started_at" in status and "ended_at" not in status:
                    found[handle] = Standing(*status.get("standing", ()))
    return found


class StopLock:
    """The lock that a keeper holds while it stops its job, so that no second job goes in vain."""

    def __init__(self, records: str) -> None:
        self._records = records
        self._fd: int | None = None
        self._until = float("inf")

    def acquire(self) -> bool:
        try:
            self._fd = os.open(self._records, os.O_RDONLY)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
        return self._fd is not None

    def release_after(self, seconds: float) -> None:
        """Releases the lock if the first such call was that long ago."""
        self._until = min(self._until, time.monotonic() + seconds)
        if time.monotonic() >= self._until:
            self.release()

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
