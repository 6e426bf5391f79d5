"""Connections between `srun` and runners, which carry messages: a JSON object, and some bytes."""

import json
import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dibs.model.runners import FOLDER_VARIABLE

Message = dict[str, Any]

# A job can outlast an upgrade, after which its `srun` is of a later release than its runner.
VERSION = 1

_LENGTH = struct.Struct("!I")
_LONGEST_FRAME = 32 * 2**20


class StepLink:
    """One connection. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: Message, data: bytes = b"") -> bool:
        """Sends a message, and waits while the other end is behind. False if that has gone."""
        frame = json.dumps(message).encode() + b"\n" + data
        with self._sending:
            frame = self._seal(frame)
            try:
                self.socket.sendall(_LENGTH.pack(len(frame)) + frame)
            except OSError:
                return False
        return True

    def receive(self, longest: int = _LONGEST_FRAME) -> tuple[Message, bytes] | None:
        """Returns the next message, or None once the connection has ended."""
        try:
            (length,) = _LENGTH.unpack(read_exactly(self.socket, _LENGTH.size))
            if length > longest:
                return None
            head, _, data = self._open(read_exactly(self.socket, length)).partition(b"\n")
        except OSError:
            return None
        return json.loads(head), data

    def hang_up(self) -> None:
        """Ends the connection, and wakes each thread that waits on it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self.socket.close()

    def _seal(self, frame: bytes) -> bytes:
        return frame

    def _open(self, frame: bytes) -> bytes:
        return frame


def read_exactly(connection: socket.socket, count: int) -> bytes:
    found = bytearray()
    while len(found) < count:
        if not (piece := connection.recv(count - len(found))):
            raise ConnectionResetError("the other end hung up")
        found += piece
    return bytes(found)


def socket_path() -> str:
    """Returns where this node's runner listens for `srun`. Only the job's account gets there."""
    return os.path.join(os.environ[FOLDER_VARIABLE], "srun.sock")


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Starts a thread that does not keep its process alive."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def write_fully(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # another program made a shared pipe non-blocking
            select.select([], [descriptor], [])
