"""The client's end of a forward: a local port, each of whose connections becomes a stream."""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from dibs.client.connection import Connection
from dibs.client.streams import loopback
from dibs.client.streams.stream import ClientStream, open_stream
from dibs.model.errors import DibsError, NotListening, Unavailable, WrongState
from dibs.model.frames import MAX_FRAME_BYTES, Channel

# A connection waits this long for a server that restarts, or a job that does not listen yet.
_PATIENCE_SECONDS = 30.0
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_REPEAT_AFTER_SECONDS = 60.0
_SILENT_SECONDS = 20.0  # that a running job may take to listen on its port
_MAY_PASS = (NotListening, Unavailable, WrongState)


class PortPair(NamedTuple):
    local: int | None = None  # None for the remote port's number if that is free, and else any
    remote: int | None = None  # None for the one that the job was given


class Listening(NamedTuple):
    """Where a job has been found to listen."""

    port: int
    attempt: int
    node: str


class Forwarder:
    """Forwards one port until it is closed. It tells of troubles from threads of its own."""

    def __init__(
        self,
        connection: Connection,
        job_id: str,
        rank: int,
        ports: PortPair,
        of_dashboard: Collection[int],
        tell: Callable[[str], None],
    ) -> None:
        loopback.require_peer_accounts()
        self._connection, self._job_id, self._rank = connection, job_id, rank
        self._of_dashboard, self._tell = of_dashboard, tell
        self._request = {"kind": "forward", "port": ports.remote, "session": os.urandom(8).hex()}
        self._told: dict[str, float] = {}
        self._listeners: list[socket.socket] = []
        self._chosen_port = ports.local
        self.obstacle: str | None = None  # why `await_job` has yet to return
        self.closed = threading.Event()

    @property
    def local_port(self) -> int:
        return int(self._listeners[0].getsockname()[1])

    def await_job(self) -> Listening | None:
        """Waits until the job listens, without connecting to it. Returns None once it is closed."""
        began = running_since = time.monotonic()
        is_remark_due = self._request["port"] is None
        while not self.closed.is_set():
            try:
                with self._open(probe=True) as stream:
                    port, self.obstacle = _first_answer(stream)["port"], None
                    return Listening(port, stream.opened["attempt"], stream.opened["node"])
            except _MAY_PASS as error:
                self.obstacle = str(error)
                if not isinstance(error, NotListening):
                    running_since = time.monotonic()
                elif is_remark_due and time.monotonic() - running_since > _SILENT_SECONDS:
                    is_remark_due = False
                    self._tell_once(
                        f"{error} yet; give its program {{port}} or $DIBS_JOB_PORT, or reach "
                        f"another port by `dibs forward {self._job_id} PORT`"
                    )
            self._pause(began)
        return None

    def listen(self, preferred: int) -> None:
        """Starts to listen, unless it does already.

        The job may run on this machine, so its port's number may be taken only once it listens.
        """
        if self._listeners:
            return
        if self._chosen_port:
            self._listeners = loopback.listen_at(self._chosen_port, self._of_dashboard)
        else:
            self._listeners = loopback.listen_near(preferred, self._of_dashboard)
        for listener in self._listeners:
            _in_thread(self._accept_all, listener)

    def close(self) -> None:
        self.closed.set()
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which wakes its thread

    def _accept_all(self, listener: socket.socket) -> None:
        with listener:
            while not self.closed.is_set():
                try:
                    _in_thread(self._serve, listener.accept()[0])
                except OSError:  # it is closed, or out of descriptors for now
                    self.closed.wait(_SHORTEST_PAUSE_SECONDS)

    def _serve(self, local: socket.socket) -> None:
        is_whole = False
        with local:
            try:
                if self._admits(local):
                    with self._connect() as stream:
                        is_whole = _carry(local, stream)
            except DibsError as error:
                self._tell_once(f"a connection to {self._job_id} failed: {error}")
            except OSError:  # the program at this end has hung up
                pass
            if not is_whole:
                # A reset, so that a download that was cut short is not taken for a whole one.
                local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _admits(self, local: socket.socket) -> bool:
        if (account := loopback.peer_account(local)) not in (None, os.geteuid()):
            self._tell_once(f"refused a connection from another account, with the uid {account}")
        return account == os.geteuid()

    def _connect(self) -> ClientStream:
        began = time.monotonic()
        while True:
            try:
                stream = self._open(probe=False)
                try:
                    _first_answer(stream)
                except DibsError:
                    stream.close()
                    raise
                return stream
            except _MAY_PASS:
                if self.closed.is_set() or time.monotonic() - began > _PATIENCE_SECONDS:
                    raise
            self._pause(began)

    def _open(self, probe: bool) -> ClientStream:
        request = self._request | {"probe": probe}
        return open_stream(self._connection, request, self._job_id, self._rank)

    def _pause(self, began: float) -> None:
        seconds = _SHORTEST_PAUSE_SECONDS + (time.monotonic() - began) / 30
        self.closed.wait(min(seconds, _LONGEST_PAUSE_SECONDS))

    def _tell_once(self, message: str) -> None:
        """Tells of a trouble, but not for each of a browser's connections."""
        now = time.monotonic()
        is_news = now - self._told.get(message, -_REPEAT_AFTER_SECONDS) >= _REPEAT_AFTER_SECONDS
        if is_news and not self.closed.is_set():
            self._told[message] = now
            self._tell(message)


def _first_answer(stream: ClientStream) -> Any:
    """Returns what the node says once it has found the job's port."""
    if (frame := stream.receive()) is None:
        raise Unavailable("the job's node ended the stream without an answer")
    return frame.json()


def _carry(local: socket.socket, stream: ClientStream) -> bool:
    """Carries bytes both ways until the stream ends. Returns whether the job's bytes all came."""

    def outward() -> None:
        with suppress(DibsError):  # the other thread meets it too, after the frames before it
            try:
                while data := local.recv(MAX_FRAME_BYTES):
                    stream.send(Channel.INPUT, data)
            except OSError:
                stream.close()
            else:
                stream.send(Channel.EOF)

    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sending, is_whole = _in_thread(outward), False
    try:
        for frame in stream:
            if frame.channel is Channel.EOF:
                is_whole = True
                local.shutdown(socket.SHUT_WR)
            elif frame.channel is Channel.OUTPUT:
                local.sendall(frame.data)
    finally:
        stream.close()
        with suppress(OSError):
            local.shutdown(socket.SHUT_RD)
        sending.join()
    return is_whole


def _in_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread
