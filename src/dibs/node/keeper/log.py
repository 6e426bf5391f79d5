"""An attempt's log, which loses its middle rather than take the last room on its disk."""

import math
import os
import time
from contextlib import suppress

from dibs.node.keeper.disk_room import room_for_log
from dibs.node.keeper.log_tail import TAIL_BYTES, LogTail

_RETRY_SECONDS = 1.0
# Other programs fill the disk too, so it is asked again after this many bytes, or a second.
_MOST_UNCHECKED = 4 * 2**20
_HOLDING = b"\ndibs: the disk is nearly full; only the last of the output will follow\n"
_REMOVED = b"dibs: the earlier output was removed while the job ran\n"


class Log:
    """Once it is open, no call raises: what cannot be written waits in memory, or is counted."""

    def __init__(self, path: str) -> None:
        self._path, self._fd = path, open_log(path)
        self._room, self._checked_at = 0.0, -math.inf
        self._waiting: LogTail | None = None
        self._error: OSError | None = None  # why it waits, unless that is just for lack of room
        self._placeholder: int | None = None
        self.lost_bytes = 0

    @property
    def has_room(self) -> bool:
        self._check_room()
        return self._room > 0

    def write(self, output: bytes | memoryview) -> None:
        if self._waiting is None:
            if len(output) > self._room or self._is_check_due:
                self._check_room()
            written = self._append(output[: int(self._room)])
            self._room -= written
            if written == len(output):
                return
            self._waiting, output = LogTail(), output[written:]
        was_whole = not self._waiting.dropped
        self._waiting.add(output)
        if was_whole and self._waiting.dropped:
            self._append(_HOLDING)

    def say(self, message: str) -> None:
        """Adds a line of dibs's own, which is short enough to take any room that is left."""
        line = os.fsencode(f"dibs: {message}\n")
        if self._waiting is None:
            self._append(line)
        else:
            self._waiting.add(line)

    def catch_up(self) -> float:
        """Writes what waits, if there is room again. Returns the seconds until its next try."""
        if self._waiting is not None and self._is_check_due:
            self._check_room()
            # With less room than that, the log would soon have another gap.
            if self._room > 2 * len(self._waiting):
                self._write_waiting(self._waiting)
        return math.inf if self._waiting is None else _RETRY_SECONDS

    def set_room_aside(self) -> None:
        """Keeps room for the end of the output, in case something else fills the disk."""
        with suppress(OSError):
            self._placeholder = os.open(os.path.dirname(self._path), os.O_TMPFILE | os.O_WRONLY)
            os.posix_fallocate(self._placeholder, 0, TAIL_BYTES + 8192)

    def close(self) -> None:
        if self._placeholder is not None:
            os.close(self._placeholder)
        if self._waiting is not None:
            self._check_room()
            self._write_waiting(self._waiting)
        if self._waiting is not None:
            self.lost_bytes += self._waiting.dropped + len(self._waiting)
        with suppress(OSError):  # on NFS, it reports earlier writes that failed
            os.close(self._fd)

    @property
    def _is_check_due(self) -> bool:
        return time.monotonic() >= self._checked_at + _RETRY_SECONDS

    def _check_room(self) -> None:
        self._room, self._checked_at = 0, time.monotonic()
        try:
            file = os.fstat(self._fd)
            if file.st_nlink == 0:  # someone wants its room, which an open file would keep
                removed, self._fd = self._fd, open_log(self._path)
                os.close(removed)
                self._append(_REMOVED)
                file = os.fstat(self._fd)
            self._room = min(room_for_log(self._fd, file.st_size), _MOST_UNCHECKED)
        except OSError as error:
            self._error = error

    def _write_waiting(self, waiting: LogTail) -> None:
        if self._error:
            ending = waiting.as_ending(f"it could not be written: {self._error.strerror}")
        else:
            ending = waiting.as_ending()
        if not (written := self._append(ending)):
            return
        self.lost_bytes += waiting.dropped
        self._room -= min(self._room, written)
        if written == len(ending):
            self._waiting = self._error = None
        else:
            self._waiting = LogTail()
            self._waiting.add(ending[written:])

    def _append(self, raw: bytes | memoryview) -> int:
        """Returns how much of it was written."""
        written = 0
        try:
            while written < len(raw):
                written += os.write(self._fd, raw[written:])
        except OSError as error:
            self._error = error
        return written


def open_log(path: str) -> int:
    """Returns a descriptor that appends to the file, which is made if it is missing."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:  # someone may have removed the logs to make room
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return os.open(path, flags, 0o600)
