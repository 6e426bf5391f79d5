"""Opens transfers to the server, takes them up again after a cut, and uploads a snapshot."""

import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

from dibs.client.connection import Connection
from dibs.client.snapshots.scan import TreeCopy, hashes_of, take_snapshot
from dibs.client.streams.stream import ClientStream, open_stream
from dibs.model.errors import Invalid, Unavailable, WrongState
from dibs.model.frames import Channel
from dibs.model.text import plural
from dibs.model.units import format_size
from dibs.snapshots.folders import open_regular
from dibs.snapshots.manifest import FileEntry, digest_of, shown
from dibs.snapshots.pipe import Pipe
from dibs.snapshots.transfer import FileChanged, send_snapshot

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
Say = Callable[[str], None]

_PATIENCE_SECONDS, _PAUSE_SECONDS = 60.0, 0.5
_TRIES, _MOST_QUICK_CUTS = 3, 20
_ANNOUNCED_BYTES = 8 * 2**20


class _Output(io.RawIOBase):
    """The bytes that come from a stream, as a file."""

    def __init__(self, stream: ClientStream) -> None:
        self._stream, self._rest, self._has_ended = stream, memoryview(b""), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while not (self._rest or self._has_ended):
            frame = self._stream.receive()
            self._has_ended = frame is None or frame.channel is Channel.EOF
            self._rest = memoryview(frame.data if frame else b"")
        size = min(len(room := memoryview(buffer)), len(self._rest))
        room[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class Transfers:
    """Runs one piece of work over streams, and runs it again for as long as a cut may pass."""

    def __init__(self, connection: Connection, say: Say) -> None:
        self._connection, self._say = connection, say
        self._cut_at: float | None = None  # since when no stream has opened
        self._quick_cuts = 0  # in a row
        self.was_cut = False

    @contextmanager
    def open(
        self, request: Mapping[str, object], job: str | None = None
    ) -> Iterator[tuple[Pipe, dict[str, Any]]]:
        """Yields a transfer's pipe, and what the server said as it accepted it."""
        with open_stream(self._connection, request, job) as stream:
            self._cut_at, began = None, time.monotonic()
            try:
                source = io.BufferedReader(_Output(stream))
                yield Pipe(source, partial(stream.send, Channel.INPUT)), stream.opened
            except Unavailable:
                self.was_cut, self._cut_at = True, time.monotonic()
                # A transfer that breaks at once each time must not be tried for ever.
                self._quick_cuts = self._quick_cuts + 1 if self._cut_at - began < 1 else 0
                raise

    def run(self, work: Callable[[], T]) -> T:
        has_said = False
        while True:
            try:
                return work()
            except Unavailable as error:
                waited = time.monotonic() - (self._cut_at or 0.0)
                if (
                    not self.was_cut
                    or waited > _PATIENCE_SECONDS
                    or self._quick_cuts > _MOST_QUICK_CUTS
                ):
                    raise
                if not has_said:
                    self._say(f"{error}; the transfer goes on when that is back")
                has_said = True
            time.sleep(_PAUSE_SECONDS)


def upload_snapshot(
    connection: Connection, cwd: str, say: Say, dry_run: bool = False
) -> tuple[TreeCopy, str]:
    """Takes a snapshot, and sends the server what it lacks. Returns it with its digest."""
    for tries_left in reversed(range(_TRIES)):
        snapshot = take_snapshot(cwd)
        digest = digest_of(encoded := snapshot.manifest.encode())
        try:
            if not dry_run:
                _upload(Transfers(connection, say), snapshot, encoded, say)
            break
        except BaseException as error:
            snapshot.discard()
            if not isinstance(error, FileChanged):
                raise
            hashes_of(snapshot.original).clear()
            if not tries_left:
                raise WrongState(f"{error}; let it be finished, or have git ignore it") from None
    return snapshot, digest


def _upload(transfers: Transfers, snapshot: TreeCopy, encoded: bytes, say: Say) -> None:
    def open_file(file: FileEntry) -> IO[bytes]:
        try:
            return open_regular(os.path.join(snapshot.original, file.path))
        except FileNotFoundError:
            raise FileChanged(file) from None
        except OSError as error:
            raise Invalid(f"cannot read {shown(file.path)}: {error.strerror}") from None

    def announce(count: int, size: int) -> None:
        if size >= _ANNOUNCED_BYTES:
            say(f"sending {plural(count, 'file')} of the snapshot, {format_size(size)}")

    def send() -> None:
        with transfers.open({"kind": "upload", "digest": digest_of(encoded)}) as (pipe, _):
            send_snapshot(pipe, encoded, lambda: snapshot.manifest.files, open_file, announce)

    transfers.run(send)
