"""An attempt's log, which loses its middle rather than take the last room on its disk."""

import ctypes
import math
import os
import time
from contextlib import suppress

from dibs.node.keeper.logs.disk_room import NO_ROOM, TAIL_BYTES, LogTail, room_for_log

_RETRY_SECONDS = 1.0
# Other programs fill the disk too, so its room is checked after this many bytes, or a second.
_MOST_UNCHECKED = 4 * 2**20
_TAIL_ONLY_NOTE = b"\ndibs: the disk is nearly full; only the last of the output will follow\n"
_LEAST_UNCHECKED = 32 * 1024
_ENDING_BYTES = TAIL_BYTES + 4096
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE

BEGUN_ANEW = b"dibs: the earlier output was removed while the job ran\n"

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Log:
    """An open log. No method raises: what cannot be written waits in memory, or is counted."""

    def __init__(self, path: str, spare: "SpareLog | None" = None) -> None:
        self._path, self._fd = path, spare.open(path) if spare else open_log(path)
        self._room, self._checked_at = 0.0, -math.inf
        self._tail: LogTail | None = None
        self._error: OSError | None = None  # why the last write failed, if one has
        self._reserves_room = self._has_written = False
        self.lost_bytes = 0

    @property
    def has_room(self) -> bool:
        self._check_room()
        return self._room > 0

    @property
    def size(self) -> int:
        with suppress(OSError):
            return os.fstat(self._fd).st_size
        return 0

    def write(self, output: bytes | memoryview) -> None:
        if self._tail is None:
            if len(output) > self._room or self._is_check_due or self._is_removed:
                self._check_room(len(output))
            written = self._append(output[: int(self._room)])
            self._room -= written
            if written == len(output):
                return
            self._tail, output = LogTail(), output[written:]
        was_whole = not self._tail.dropped
        self._tail.add(output)
        if was_whole and self._tail.dropped:
            self._append(_TAIL_ONLY_NOTE)

    def say(self, message: str) -> None:
        """Adds a line of dibs's own, which is short enough to take any room that is left."""
        line = os.fsencode(f"dibs: {message}\n")
        if self._tail is None:
            self._append(line)
        else:
            self._tail.add(line)

    def catch_up(self) -> float:
        """Writes the tail from memory, if it has room. Returns the seconds until the next try."""
        if self._tail is not None and self._is_check_due:
            self._check_room(len(self._tail))
            # With less room than that, the log would soon have another gap.
            if self._room > 2 * len(self._tail):
                self._write_tail(self._tail)
        return math.inf if self._tail is None else _RETRY_SECONDS

    def reserve_room(self) -> None:
        """Reserves room from now on for the end of the output, in case the disk fills."""
        self._reserves_room = True
        self._check_room()

    def close(self) -> None:
        if self._tail is not None:
            self._check_room()
            self._write_tail(self._tail)
        if self._tail is not None:
            self.lost_bytes += self._tail.dropped + len(self._tail)
        with suppress(OSError):
            if self._reserves_room:  # truncating frees the room reserved past the end
                os.ftruncate(self._fd, os.fstat(self._fd).st_size)
        with suppress(OSError):  # on NFS, closing reports earlier writes that failed
            os.close(self._fd)

    @property
    def _is_check_due(self) -> bool:
        return time.monotonic() >= self._checked_at + _RETRY_SECONDS

    @property
    def _is_removed(self) -> bool:
        """Whether someone has deleted or emptied the file."""
        with suppress(OSError):
            file = os.fstat(self._fd)
            return file.st_nlink == 0 or (self._has_written and file.st_size == 0)
        return False

    def _check_room(self, coming: int = 0) -> None:
        self._room, self._checked_at = 0, time.monotonic()
        try:
            if self._is_removed:  # a deleted file keeps its room for as long as it is open
                removed, self._fd = self._fd, open_log(self._path)
                os.close(removed)
                self._append(BEGUN_ANEW)
            size = os.fstat(self._fd).st_size
        except OSError as error:
            self._error = error
            return
        wanted = min(max(16 * coming, _LEAST_UNCHECKED), _MOST_UNCHECKED)
        with suppress(OSError):
            room = int(min(room_for_log(self._fd, size), wanted))
            self._room = room if self._allocate(size, room + _ENDING_BYTES) else 0

    def _allocate(self, offset: int, length: int) -> bool:
        """Reserves room past the file's end. Returns False only if a disk or a quota is full."""
        failed = self._reserves_room and _fallocate(self._fd, _KEEP_SIZE, offset, length)
        return not (failed and ctypes.get_errno() in NO_ROOM)

    def _write_tail(self, tail: LogTail) -> None:
        if self._error:
            ending = tail.as_ending(f"it could not be written: {self._error.strerror}")
        else:
            ending = tail.as_ending()
        if not (written := self._append(ending)):
            return
        self.lost_bytes += tail.dropped
        self._room -= min(self._room, written)
        if written == len(ending):
            self._tail = self._error = None
        else:
            self._tail = LogTail()
            self._tail.add(ending[written:])

    def _append(self, raw: bytes | memoryview) -> int:
        """Writes as much as it can, and returns how many bytes that was."""
        written = 0
        try:
            while written < len(raw):
                written += os.write(self._fd, raw[written:])
                self._has_written = True
        except OSError as error:
            self._error = error
        return written


class SpareLog:
    """A file without a name, which a keeper makes while a job runs, for its successor's log.

    Finding a free inode can take ext4 longer than all else that lies between two short jobs.
    """

    def __init__(self) -> None:
        self._fd: int | None = None

    def make(self, folder: str) -> None:
        with suppress(OSError):  # not every file system has such files
            self.close()
            self._fd = os.open(folder, os.O_TMPFILE | os.O_WRONLY | os.O_APPEND, 0o600)

    def open(self, path: str) -> int:
        """Does what `open_log` does, by giving the spare file that name if it can."""
        if (fd := self._fd) is not None:
            with suppress(OSError):
                # Only with a folder's descriptor, unused here, does Python follow the link.
                os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd)
                self._fd = None
                return fd
        return open_log(path)

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            os.close(fd)


def open_log(path: str) -> int:
    """Returns a descriptor that appends to the file, which is made if it is missing."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:  # someone may have removed the logs to make room
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return os.open(path, flags, 0o600)
