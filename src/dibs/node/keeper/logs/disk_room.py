"""How much of a disk logs may take, and what is kept of output that does not fit.

Logs leave room for the database, and for the start of the next job's log.
"""

import errno
import math
import os

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

# A long log leaves this much free, or an eighth of a small disk.
_MOST_KEPT_FREE = 256 * 2**20
_LONGEST_HEAD = 2**20

TAIL_BYTES = 128 * 1024
_LONGEST_LINE = 4096
# Why output is missing from the log of a job that ran elsewhere.
SERVER_DISK_FULL = "the server's disk was nearly full"


def room_for_log(where: str | int, size: int) -> float:
    """How many more bytes a log of that size may take, on the disk of a path or a descriptor.

    The start of a log may go further than the rest, so that one flood silences no other job.
    """
    disk = os.statvfs(where)
    if not disk.f_blocks:  # some file systems report no size
        return math.inf
    free = disk.f_bavail * disk.f_frsize
    kept_free = min(_MOST_KEPT_FREE, disk.f_blocks * disk.f_frsize // 8)
    head_left = min(_LONGEST_HEAD, kept_free // 8) - size
    return max(0, free - kept_free, min(head_left, free - kept_free // 4))


def require_room(where: str | int, size: int, more: int) -> None:
    """Raises as a full disk would, if a log of that size may not take that many more bytes."""
    if more > room_for_log(where, size):
        raise OSError(errno.ENOSPC, "the disk is nearly full")


class LogTail:
    """The last `TAIL_BYTES` of output that has no room on disk, held in memory."""

    def __init__(self, dropped: int = 0) -> None:
        self._kept = bytearray()
        self.dropped = dropped  # bytes that came before those that are kept

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, output: bytes | bytearray | memoryview) -> None:
        self._kept += output[-TAIL_BYTES:]
        self.dropped += max(0, len(output) - TAIL_BYTES)
        self._drop(max(0, len(self._kept) - TAIL_BYTES))

    def as_ending(self, cause: str = "the disk was nearly full") -> bytes:
        """Returns what to append to the log: a note on what is missing, then whole lines."""
        if not self.dropped:
            return bytes(self._kept)
        self._drop(self._kept.find(b"\n", 0, _LONGEST_LINE) + 1)
        note = f"\ndibs: {self.dropped:,} bytes of output are missing here, since {cause}\n"
        return note.encode() + self._kept

    def _drop(self, count: int) -> None:
        del self._kept[:count]
        self.dropped += count
