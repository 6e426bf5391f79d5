"""A worker's lease: the time during which the server will not rerun its fenced jobs elsewhere.

The agent renews it, and each keeper reads it, so a job stops in time even if the agent is dead.
"""

import math
import os
import struct
import time
from contextlib import suppress

# The file holds when the lease was granted, on a clock that counts suspends, and its length.
_LEASE = struct.Struct("dd")
# The job is killed after this share of the lease, since clocks drift and processes die slowly.
_KILL_AT = 0.85
# After this share, a keeper that has not ended its job is killed, which kills the job too.
_KEEPER_KILLED_AT = 0.95
_MOST_GRACE_SHARE = 0.2
_POLLS_PER_LEASE = 25
_SLOWEST_POLL_SECONDS = 1.0


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def renew(path: str, granted_at: float, seconds: float) -> None:
    """Writes the lease over the old one, in place, so that a full disk cannot end it."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(fd, _LEASE.pack(granted_at, seconds), 0)
    finally:
        os.close(fd)


class Lease:
    """Reads the lease for a keeper. Without a path the job is not fenced, and it never expires."""

    def __init__(self, path: str | None, grace: float) -> None:
        self._path, self._grace = path, grace

    def must_stop(self) -> bool:
        """Whether the lease is so near its end that the job must get its stop signal now."""
        left, length = self._read()
        return left <= min(self._grace, length * _MOST_GRACE_SHARE)

    def seconds_to_kill(self) -> float:
        return self._read()[0]

    def keepers_deadline(self) -> float:
        """Returns when the keeper itself is to be killed, on the clock of `now`."""
        left, length = self._read()
        margin = length * (_KEEPER_KILLED_AT - _KILL_AT) or _SLOWEST_POLL_SECONDS
        return now() + max(left, 0) + margin

    def seconds_to_next_look(self) -> float:
        if self._path is None:
            return math.inf
        return min(max(self._read()[1] / _POLLS_PER_LEASE, 0.01), _SLOWEST_POLL_SECONDS)

    def _read(self) -> tuple[float, float]:
        """Returns the seconds until the job must be killed, and the lease's length."""
        if self._path is None:
            return math.inf, 0.0
        with suppress(OSError, struct.error), open(self._path, "rb", buffering=0) as file:
            granted_at, seconds = _LEASE.unpack(file.read(_LEASE.size))
            return granted_at + seconds * _KILL_AT - now(), seconds
        return 0.0, 0.0
