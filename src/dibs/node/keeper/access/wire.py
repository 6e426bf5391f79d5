"""The frames on a keeper's socket, and the keeper's end of a connection.

A frame is a header and its bytes. A connection begins with a CONTROL frame that holds the request.
"""

import json
import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

HEADER = struct.Struct("!BI")  # the kind of frame, and its length
# These are the channels of a stream, which a keeper cannot import. A refusal ends the connection.
INPUT, OUTPUT, ERROR_OUTPUT, END_OF_INPUT, RESIZE, CONTROL, REFUSAL = range(7)

PIECE_BYTES = 128 * 1024
# A client keeps its input until it hears that the job has it, which it is told this often.
ACKNOWLEDGED_BYTES = 128 * 1024
# A full-screen program draws itself afresh only if it has had the time to see another size.
REDRAW_SECONDS = 0.15
HUNG_UP = select.POLLHUP | select.POLLERR


def socket_path(record_path: str, keeper: int) -> str:
    """Returns where a keeper listens: beside the records' folder, which only its account enters."""
    return f"{os.path.dirname(os.path.dirname(record_path))}/keeper-{keeper}.sock"


def framed(kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def take_frames(received: bytearray) -> Iterator[tuple[int, bytes]]:
    """Yields the whole frames at the start of a buffer, and removes each as it does."""
    while len(received) >= HEADER.size:
        kind, length = HEADER.unpack_from(received)
        if len(received) < (end := HEADER.size + length):
            return
        payload = bytes(received[HEADER.size : end])
        del received[:end]
        yield kind, payload


class Caller:
    """One connection to a keeper. No method blocks, and none raises when the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self.fd = connection, connection.fileno()
        self.is_gone = False
        self._received, self._unsent = bytearray(), bytearray()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def events(self, wants_frames: bool) -> int:
        """Returns what to poll it for. A hang-up is reported in any case."""
        return (select.POLLIN if wants_frames else 0) | (select.POLLOUT if self._unsent else 0)

    def serve(self, events: int) -> None:
        """Reads and writes as far as a poll has found that it can."""
        if events & select.POLLOUT:
            self._flush()
        if events & select.POLLIN:
            try:
                self._received += (piece := self.socket.recv(PIECE_BYTES))
                self.is_gone |= not piece
            except BlockingIOError:
                pass
            except OSError:
                self.is_gone = True
        elif events & HUNG_UP:
            self.is_gone = True

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yields the whole frames that have arrived. Those that are not asked for are kept."""
        return take_frames(self._received)

    def send(self, kind: int, payload: bytes) -> None:
        self._unsent += framed(kind, payload)
        self._flush()

    def tell(self, **fields: object) -> None:
        self.send(CONTROL, json.dumps(fields).encode())

    def refuse(self, cause: str) -> None:
        self.send(REFUSAL, cause.encode("utf-8", "replace"))
        self.close()

    def finish_sending(self) -> None:
        """Waits until the other end has taken everything, or has gone."""
        with suppress(OSError):
            self.socket.setblocking(True)
            self.socket.sendall(self._unsent)

    def close(self) -> None:
        self.is_gone = True
        self.socket.close()

    def _flush(self) -> None:
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.is_gone = True
