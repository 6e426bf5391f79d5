"""Copies a Pod's output into its log: each byte once, despite broken streams and restarts.

The kubelet puts a timestamp on every line. Beside the log lies a mark: the latest timestamp, and
where its line begins. A new stream starts a little before that, and the log's size says how much of
it to skip.
"""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import TypeVar

from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.names import CONTAINER
from dibs.model.restores import ACTIVE_LEASE_SECONDS
from dibs.node.keeper.logs.disk_room import NO_ROOM, SERVER_DISK_FULL, LogTail, require_room

log = logging.getLogger(__name__)

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = len("2006-01-02T15:04:05.000000000+07:00 ")
# Standard output and standard error are stamped apart, so lines can be slightly out of order.
_OVERLAP_SECONDS = 5
_NANO = 10**9
_GAP = b"dibs: some output may be missing here, since the node no longer had it\n"
T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_LAST_TRIES = 5
# After this much silence a stream is opened again, in case its connection has died.
_SILENCE_WHILE_RUNNING, _SILENCE_AT_THE_END = 300.0, 20.0
_PATIENCE_SECONDS = 5.0

# One thread, so that a write whose task was cancelled ends before the next one begins.
_DISK = ThreadPoolExecutor(1, "pod-logs")
# After a restart, thousands of handshakes at once would hold up the event loop.
_OPENING, _SECONDS_BETWEEN_OPENINGS = asyncio.Lock(), 0.005


class LogFile:
    """A Pod's log and its mark, on disk. Every method blocks."""

    def __init__(self, path: str) -> None:
        self.path, self.mark_path = path, f"{path}.mark"
        self._latest = self._line_at = 0  # the mark
        self._size = self._position = 0  # of the file, and of the stream in it
        self._seeking = self._mid_line = self._stamped = False
        self._unfinished = b""
        self._tail: LogTail | None = None

    def begin(self) -> None:
        """Writes the mark before the Pod is made, to tell a later server that it may have run."""
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        self._save_mark()

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self.mark_path)

    def rewind(self, only_the_end: bool = False) -> str | None:
        """Gets ready for a new stream, and returns the time that it should start from.

        With `only_the_end`, what is new waits in memory for `write_the_end`.
        """
        self._tail = LogTail() if only_the_end else None
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        self._latest = self._line_at = self._size = 0
        with suppress(OSError, ValueError), open(self.mark_path) as file:
            self._latest, self._line_at = map(int, file.read().split())
        with suppress(FileNotFoundError):
            self._size = os.path.getsize(self.path)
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
            require_room(os.path.dirname(self.path), self._size, len(news))
            self._append(news)
            self._save_mark()
        else:
            self._tail.add(news)
            self._size += len(news)

    def _append(self, raw: bytes | bytearray) -> None:
        with open(self.path, "ab") as file:
            file.write(raw)
        self._size += len(raw)

    def _save_mark(self) -> None:
        """Writes the mark in place and at one length, so that it is never found empty."""
        descriptor = os.open(self.mark_path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, b"%20d %20d\n" % (self._latest, self._line_at))
        finally:
            os.close(descriptor)


def _nanoseconds(stamp: re.Match[bytes]) -> int:
    return _seconds(stamp[1] + stamp[3]) * _NANO + int((stamp[2] or b"").ljust(9, b"0"))


@lru_cache(maxsize=256)
def _seconds(text: bytes) -> int:
    return int(datetime.fromisoformat(text.decode()).timestamp())


class PodLog:
    def __init__(self, api: Api, pod_name: str, path: str) -> None:
        self._api, self._pod_name, self._file = api, pod_name, LogFile(path)
        self._follower: asyncio.Task[None] | None = None
        self._attached, self._ending = asyncio.Event(), asyncio.Event()
        self._chunks = 0  # received so far
        self._not_before = 0.0
        self.lost_bytes = 0  # output that the disk had no room for

    def take_over(self) -> None:
        """Delays writing, since the last server may not know yet that it was replaced."""
        self._not_before = time.monotonic() + ACTIVE_LEASE_SECONDS

    async def begin(self) -> None:
        with suppress(OSError):  # a full disk is not the job's fault
            await _on_disk(self._file.begin)

    async def begun(self) -> bool:
        return await _on_disk(os.path.exists, self._file.mark_path)

    async def exists(self) -> bool:
        return await _on_disk(os.path.exists, self._file.path)

    def close(self) -> None:
        _DISK.submit(self._file.close)

    def follow(self) -> None:
        """Starts copying. The kubelet rotates its files and removes them, so this cannot wait."""
        self._follower = self._follower or asyncio.create_task(self._keep_following())

    async def attached(self) -> None:
        """Waits a while for a stream to open, after which deleting the Pod loses no output."""
        if self._follower:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._attached.wait(), _PATIENCE_SECONDS)

    async def finish(self, can_read: bool) -> None:
        """Stops following, and reads the end again, since a cut stream can look complete."""
        self._ending.set()
        while self._follower and not self._follower.done():
            before = self._chunks
            await asyncio.wait([self._follower], timeout=_PATIENCE_SECONDS)
            if before == self._chunks or not can_read:
                self._follower.cancel()
        tries, only_the_end = 0, False
        while can_read:
            try:
                await self._copy(follow=False, only_the_end=only_the_end)
                self.lost_bytes = await _on_disk(self._file.write_the_end)
                return
            except KubeError as error:
                if error.status == 404:
                    return
                tries += error.status is not None  # while the API is away, the Pod stays
                if tries == _LAST_TRIES:
                    note = f"the end of the output could not be read: {error}"
                    with suppress(OSError):
                        await _on_disk(self._file.say, note)
                    return
            except OSError as error:
                if error.errno in NO_ROOM and not only_the_end:
                    only_the_end = True
                    continue
                log.error("cannot save the log of Pod %s yet: %s", self._pod_name, error)
                await asyncio.sleep(_LONGEST_PAUSE)
            await asyncio.sleep(_FIRST_PAUSE * 2**tries)

    async def _keep_following(self) -> None:
        pause = _FIRST_PAUSE
        while not self._ending.is_set():
            before = self._chunks
            with suppress(KubeError, OSError):
                await self._copy(follow=True)
            self._attached.clear()
            flowed = self._chunks - before > 1  # every stream begins with a chunk seen before
            pause = _FIRST_PAUSE if flowed else min(pause * 2, _LONGEST_PAUSE)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), pause)

    async def _copy(self, follow: bool, only_the_end: bool = False) -> None:
        if (left := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._api.require_active()
        params = {"container": CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if since := await _on_disk(self._file.rewind, only_the_end):
            params["sinceTime"] = since
        path = self._api.path("pods", self._pod_name, "log")
        async with _OPENING:
            await asyncio.sleep(_SECONDS_BETWEEN_OPENINGS)
        most_silence = _SILENCE_WHILE_RUNNING if follow else _SILENCE_AT_THE_END
        async with self._api.stream(path, params, most_silence) as chunks:
            self._attached.set()
            async for chunk in chunks:
                self._api.require_active()
                await _on_disk(self._file.take, chunk)
                self._chunks += 1


async def _on_disk(work: Callable[..., T], *args: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_DISK, work, *args)
