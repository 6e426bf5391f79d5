"""A Pod's output on disk: each byte once, however often the stream breaks or the server restarts.

The kubelet puts a timestamp on every line. Beside the log lies a mark: the latest timestamp, and
where its line begins. A new stream starts a little before that, and the log's size says how much of
it to skip. Every method blocks.
"""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from dibs.node.keeper.logs.disk_room import SERVER_DISK_FULL, LogTail, require_room

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = len("2006-01-02T15:04:05.000000000+07:00 ")
# Standard output and standard error are stamped apart, so lines can be slightly out of order.
_OVERLAP_SECONDS = 5
_NANO = 10**9
_GAP = b"dibs: some output may be missing here, since the node no longer had it\n"


class LogFile:
    def __init__(self, path: str) -> None:
        self._path, self._mark_path = path, f"{path}.mark"
        self._latest = self._line_at = 0  # the mark
        self._size = self._position = 0  # of the file, and of the stream in it
        self._seeking = self._mid_line = self._stamped = False
        self._unfinished = b""
        self._tail: LogTail | None = None

    @property
    def exists(self) -> bool:
        return os.path.exists(self._path)

    def begin(self) -> None:
        """Writes the mark before the Pod is made, to tell a later server that it may have run."""
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        self._save_mark()

    @property
    def begun(self) -> bool:
        return os.path.exists(self._mark_path)

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self._mark_path)

    def rewind(self, only_the_end: bool = False) -> str | None:
        """Gets ready for a new stream, and returns the time that it should start from.

        With `only_the_end`, what is new waits in memory for `write_the_end`.
        """
        self._tail = LogTail() if only_the_end else None
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        self._latest = self._line_at = self._size = 0
        with suppress(OSError, ValueError), open(self._mark_path) as file:
            self._latest, self._line_at = map(int, file.read().split())
        with suppress(FileNotFoundError):
            self._size = os.path.getsize(self._path)
        self._position, self._seeking = min(self._line_at, self._size), bool(self._latest)
        self._mid_line, self._unfinished = False, b""
        if not self._latest:
            return None
        since = datetime.fromtimestamp(self._latest // _NANO - _OVERLAP_SECONDS, UTC)
        return since.strftime("%Y-%m-%dT%H:%M:%SZ")

    def take(self, chunk: bytes) -> None:
        """Strips the timestamps from a chunk of the stream, and keeps what the log lacks."""
        data, self._unfinished = self._unfinished + chunk, b""
        output, start = bytearray(), 0
        while start < len(data):
            end = data.find(b"\n", start) + 1 or len(data)
            if not self._mid_line:
                if stamp := _STAMP.match(data, start):
                    start = stamp.end()
                    self._begin_line(_nanoseconds(stamp), output)
                elif end - start < _LONGEST_STAMP and data[end - 1 : end] != b"\n":
                    self._unfinished = data[start:]
                    break
                self._stamped = bool(stamp)  # a line with no stamp is the kubelet's own complaint
            if self._stamped and not self._seeking:
                output += data[start:end]
            self._mid_line, start = data[end - 1 : end] != b"\n", end
        if news := output[max(0, self._size - self._position) :]:
            self._keep(news)
        self._position += len(output)

    def write_the_end(self) -> int:
        """Writes what waits in memory, and returns how many bytes of the output are lost."""
        if not self._tail:
            return 0
        try:
            self._append(self._tail.as_ending(SERVER_DISK_FULL))
        except OSError:
            return self._tail.dropped + len(self._tail)
        return self._tail.dropped

    def say(self, message: str) -> None:
        """Adds a line of dibs's own. Call it only once no more output will come."""
        self._append(f"dibs: {message}\n".encode())

    def _begin_line(self, stamp: int, output: bytearray) -> None:
        if self._seeking and stamp >= self._latest:
            self._seeking = False
            if stamp > self._latest:  # the kubelet serves only the newest of its rotated files
                self._position = self._size
                output += _GAP
        if stamp > self._latest:
            self._latest, self._line_at = stamp, self._position + len(output)

    def _keep(self, news: bytearray) -> None:
        if self._tail is None:
            require_room(os.path.dirname(self._path), self._size, len(news))
            self._append(news)
            self._save_mark()
        else:
            self._tail.add(news)
            self._size += len(news)

    def _append(self, raw: bytes | bytearray) -> None:
        with open(self._path, "ab") as file:
            file.write(raw)
        self._size += len(raw)

    def _save_mark(self) -> None:
        """Writes the mark in place and at one length, so that it is never found empty."""
        descriptor = os.open(self._mark_path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, b"%20d %20d\n" % (self._latest, self._line_at))
        finally:
            os.close(descriptor)


def _nanoseconds(stamp: re.Match[bytes]) -> int:
    return _seconds(stamp[1] + stamp[3]) * _NANO + int((stamp[2] or b"").ljust(9, b"0"))


@lru_cache(maxsize=256)
def _seconds(text: bytes) -> int:
    return int(datetime.fromisoformat(text.decode()).timestamp())
