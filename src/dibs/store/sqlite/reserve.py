"""A file that holds room on the database's disk, so that a full disk can still be cleared."""

import os
import shutil
from contextlib import suppress
from enum import IntEnum

from dibs.model.bulk_changes import Slice
from dibs.model.transaction import Changes

# Enough for a purge's portion of jobs. A small disk gives a sixteenth of itself.
_MOST_BYTES = 32 * 2**20
_LEAST_STEP = 32 * 1024


class Urgency(IntEnum):
    """How many eighths of the reserve a write may use."""

    NEW_WORK = 0
    ROUTINE = 4
    CLEARING = 7
    LAST_RESORT = 8  # opening the database, or a checkpoint, without which nothing can be written


def urgency_of(changes: Changes) -> Urgency:
    if changes.new_jobs:
        return Urgency.NEW_WORK
    clears = changes.deleted_jobs or any(entry.action == "job.cancel" for entry in changes.audit)
    stopped = any(event.kind == "cancelled" for _, event in changes.events)
    if clears or stopped:
        return Urgency.CLEARING
    is_staging = any(isinstance(part, Slice) and part.screened for part in changes.records.values())
    return Urgency.NEW_WORK if is_staging else Urgency.ROUTINE


class DiskReserve:
    """The reserve file. It shrinks in steps, since whatever filled the disk may take the room."""

    def __init__(self, database_path: str) -> None:
        self._path = f"{database_path}.reserve"
        self.wal_path = f"{database_path}-wal"
        self._folder = os.path.dirname(os.path.abspath(self._path))
        disk = os.statvfs(self._folder)
        self._whole = min(_MOST_BYTES, disk.f_blocks * disk.f_frsize // 16)
        self._step = _LEAST_STEP

    @property
    def disk_is_full(self) -> bool:
        disk = os.statvfs(self._folder)
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _LEAST_STEP

    @property
    def freed_room_may_be_lost(self) -> bool:
        """Whether the disk keeps room for root, and root may have used it.

        Freed blocks then go to root's share first, so only room inside a file is of any use.
        """
        disk = os.statvfs(self._folder)
        return disk.f_bavail == 0 < disk.f_bfree

    def widen_wal(self) -> None:
        """Gives the write-ahead log room of its own. SQLite ignores the zeros after its end."""
        with suppress(OSError), open(self.wal_path, "r+b") as file:
            if shutil.disk_usage(self._folder).free > self._whole // 4:
                os.posix_fallocate(file.fileno(), 0, self._whole // 8)

    def release(self, urgency: Urgency, to_wal: bool = False) -> bool:
        """Shrinks the reserve, twice as much at each call. False if `urgency` allows no more.

        Room that is meant for the write-ahead log is given to it at once, since a large write
        would lose the race for it against whatever fills the disk.
        """
        with suppress(OSError):
            size, least = os.path.getsize(self._path), self._whole * (8 - urgency) // 8
            if size > least:
                kept, self._step = max(least, size - self._step), 2 * self._step
                if not to_wal:
                    os.truncate(self._path, kept)
                    return True
                with open(self.wal_path, "r+b") as wal:
                    end = wal.seek(0, os.SEEK_END)
                    os.truncate(self._path, kept)
                    with suppress(OSError):
                        os.posix_fallocate(wal.fileno(), end, size - kept)
                return True
        return False

    def refill(self) -> None:
        """Grows the reserve back as far as the disk allows, even if the file was removed."""
        self._step = _LEAST_STEP
        with suppress(OSError):
            if os.path.getsize(self._path) >= self._whole:
                return
        with suppress(OSError), open(self._path, "ab", opener=_private) as file:
            size, step = file.tell(), self._whole
            while size < self._whole and step >= _LEAST_STEP:
                try:
                    os.posix_fallocate(file.fileno(), size, min(step, self._whole - size))
                except OSError:
                    step //= 2
                size = os.fstat(file.fileno()).st_size


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
