"""A worker's lease: until when the server will not give its fenced jobs to another.

The agent renews it, and each keeper reads it, so a job stops in time even if the agent is dead.
"""

import math
import os
import struct
import time
from contextlib import suppress

# When it was granted, on a clock that runs on through a suspend; and for how long.
_LEASE = struct.Struct("dd")
# SIGKILL comes this early, to allow for clocks that drift and processes that are slow to die.
_KILL_AT = 0.85
# A keeper that has not ended its job by then is killed itself, which takes the job along.
_KEEPER_KILLED_AT = 0.95
_MOST_FOR_GRACE = 0.2
_LOOKS = 25
_SLOWEST_LOOK_SECONDS = 1.0


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def renew(path: str, granted_at: float, seconds: float) -> None:
    """In place, so that a full disk does not end it."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(fd, _LEASE.pack(granted_at, seconds), 0)
    finally:
        os.close(fd)


class Lease:
    """Without a path, it never runs out."""

    def __init__(self, path: str | None, grace: float) -> None:
        self._path, self._grace = path, grace

    def must_stop(self) -> bool:
        left, length = self._read()
        return left <= min(self._grace, length * _MOST_FOR_GRACE)

    def seconds_to_kill(self) -> float:
        return self._read()[0]

    def keepers_deadline(self) -> float:
        """When the keeper must have ended the job, on the clock of `now`."""
        left, length = self._read()
        margin = length * (_KEEPER_KILLED_AT - _KILL_AT) or _SLOWEST_LOOK_SECONDS
        return now() + max(left, 0) + margin

    def seconds_to_next_look(self) -> float:
        if self._path is None:
            return math.inf
        return min(max(self._read()[1] / _LOOKS, 0.01), _SLOWEST_LOOK_SECONDS)

    def _read(self) -> tuple[float, float]:
        """The seconds until the kill, and the lease's length."""
        if self._path is None:
            return math.inf, 0.0
        with suppress(OSError, struct.error), open(self._path, "rb", buffering=0) as file:
            granted_at, seconds = _LEASE.unpack(file.read(_LEASE.size))
            return granted_at + seconds * _KILL_AT - now(), seconds
        return 0.0, 0.0
