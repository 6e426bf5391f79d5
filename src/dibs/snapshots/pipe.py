"""Messages and files' bytes, one after another in a pipe of bytes."""

import hashlib
import io
import json
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from dibs.model.errors import DibsError, Invalid, Unavailable, error_from_wire
from dibs.snapshots.manifest import LARGEST_MANIFEST

PIECE_BYTES = 256 * 1024

_HEAD = struct.Struct("!cI")
_MESSAGE, _BYTES, _ERROR = b"m", b"b", b"e"


class TransferCut(Unavailable):
    """The other end of a transfer went away."""


class Pipe:
    """One end of a transfer. What it sends is held back until there is a piece, or it receives."""

    def __init__(self, source: IO[bytes], write: Callable[[bytes], object]) -> None:
        self._source, self._write = source, write
        self._unsent = bytearray()

    def send(self, message: object) -> None:
        self._put(_MESSAGE, json.dumps(message).encode())

    def send_bytes(self, content: bytes) -> None:
        self._put(_BYTES, content)

    def send_error(self, error: DibsError) -> None:
        self._put(_ERROR, json.dumps([error.code, str(error)]).encode())

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        for start in range(0, len(unsent), PIECE_BYTES):
            self._write(bytes(memoryview(unsent)[start : start + PIECE_BYTES]))

    def receive(self) -> Any:
        kind, content = self._take()
        if kind != _MESSAGE:
            raise Invalid("the other end of the transfer sent bytes in place of a message")
        return _decoded(content)

    def receive_bytes(self) -> bytes:
        kind, content = self._take()
        if kind != _BYTES:
            raise Invalid("the other end of the transfer sent a message in place of bytes")
        return content

    def receive_pieces(self, size: int) -> Iterator[bytes]:
        """Yields pieces of a file, until there have been `size` bytes."""
        while size > 0:
            piece = self.receive_bytes()
            if not 0 < len(piece) <= size:
                raise Invalid("the other end of the transfer sent a file of another size")
            size -= len(piece)
            yield piece

    def _put(self, kind: bytes, content: bytes) -> None:
        self._unsent += _HEAD.pack(kind, len(content))
        self._unsent += content
        if len(self._unsent) >= PIECE_BYTES:
            self.flush()

    def _take(self) -> tuple[bytes, bytes]:
        self.flush()
        kind, size = _HEAD.unpack(self._read(_HEAD.size))
        if size > LARGEST_MANIFEST:
            raise Invalid("the other end of the transfer sent a message that is too large")
        content = self._read(size)
        if kind == _ERROR:
            match _decoded(content):
                case [str(code), str(detail)]:
                    raise error_from_wire(code, detail)
        return kind, content

    def _read(self, size: int) -> bytes:
        if len(content := self._source.read(size)) < size:
            raise TransferCut("the transfer was cut off")
        return content


def packed(message: object) -> bytes:
    """Returns the bytes that a `Pipe` sends for one message."""
    sent = bytearray()
    pipe = Pipe(io.BytesIO(), sent.extend)
    pipe.send(message)
    pipe.flush()
    return bytes(sent)


def unpacked(content: bytes) -> Any:
    """Returns the first message in what a `Pipe` has sent, or raises its error."""
    return Pipe(io.BytesIO(content), lambda _: None).receive()


def pieces_of(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yields the next `size` bytes of a file, or as many as it has."""
    # A piece and its head then fill one frame of a stream.
    while size > 0 and (piece := file.read(min(size, PIECE_BYTES - _HEAD.size))):
        size -= len(piece)
        yield piece


def hash_of(file: IO[bytes], size: int) -> "hashlib._Hash":
    """Returns the hash of the next `size` bytes of a file, to which more can be added."""
    hashed = hashlib.sha256()
    for piece in pieces_of(file, size):
        hashed.update(piece)
    return hashed


def _decoded(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        raise Invalid("the other end of the transfer sent a message that cannot be read") from None
