"""How much of a disk logs may take, so that the database and the next job's log still fit."""

import errno
import math
import os

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

# A long log leaves this much free, or an eighth of a small disk.
_MOST_KEPT_FREE = 256 * 2**20
_LONGEST_HEAD = 2**20


def room_for_log(where: str | int, size: int) -> float:
    """How many more bytes a log of that size may take, on the disk of a path or a descriptor.

    The start of a log may go further than the rest, so that one flood silences no other job.
    """
    disk = os.statvfs(where)
    if not disk.f_blocks:  # some file systems do not say
        return math.inf
    free = disk.f_bavail * disk.f_frsize
    kept_free = min(_MOST_KEPT_FREE, disk.f_blocks * disk.f_frsize // 8)
    head_left = min(_LONGEST_HEAD, kept_free // 8) - size
    return max(0, free - kept_free, min(head_left, free - kept_free // 4))


def require_room(where: str | int, size: int, more: int) -> None:
    """Raises as a full disk would, if a log of that size may not take that many more bytes."""
    if more > room_for_log(where, size):
        raise OSError(errno.ENOSPC, "the disk is nearly full")
