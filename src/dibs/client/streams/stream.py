"""Opens a stream, and sends and receives its frames with calls that block."""

import json
import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from websockets.client import ClientProtocol
from websockets.frames import Close, CloseCode, Opcode
from websockets.frames import Frame as WebSocketFrame
from websockets.http11 import Response
from websockets.uri import WebSocketURI

from dibs.client.connection import Connection, ServerAway
from dibs.client.endpoint import Endpoint, socket_behind
from dibs.client.http import Exchange
from dibs.model.errors import DibsError, TooLarge, error_from_wire
from dibs.model.frames import (
    KEEPALIVE_SECONDS,
    MAX_FRAME_BYTES,
    STREAM_PATH,
    Channel,
    Frame,
    check_size,
    json_frame,
)

_HANDSHAKE_SECONDS = 30.0
_SILENCE_SECONDS = 3 * KEEPALIVE_SECONDS
_READ_BYTES = 2 * MAX_FRAME_BYTES
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def open_stream(
    connection: Connection, request: Mapping[str, object], job: str | None = None, rank: int = 0
) -> "ClientStream":
    """Returns an open stream, or raises its refusal. `request` has the `kind`, and its fields."""
    stream = connection.with_socket(_upgrade)
    try:
        stream.begin({"request": request, "job": job, "rank": rank})
    except BaseException:
        stream.close()
        raise
    return stream


class ClientStream:
    """The client's end of a stream. One thread may receive while others send, or close it.

    An error that ends the stream is raised as the `DibsError` that it was. A broken connection to
    the server is `ServerAway`, and one to a worker `Unavailable`, of which that is a subclass.
    """

    def __init__(self, connection: socket.socket, endpoint: Endpoint) -> None:
        self._socket, self._endpoint = connection, endpoint
        path = endpoint.prefix + STREAM_PATH
        uri = WebSocketURI(endpoint.tls, endpoint.bare_host, endpoint.port, path, "")
        self._protocol = ClientProtocol(uri, max_size=MAX_FRAME_BYTES + 1)
        # Neither the protocol nor a TLS socket may be used by two threads at once. So the socket
        # never blocks, and threads wait for it outside this lock.
        self._io = threading.Lock()
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._response: Response | None = None
        self._parts: list[bytes] = []  # of a message that came in fragments
        self._frames: deque[Frame] = deque()
        self._has_ended = False
        self._error: DibsError | None = None
        self.opened: dict[str, Any] = {}  # what the server said as it accepted the stream
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # That timeout would also end a stream whose job is merely slow to read.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Frame]:
        return iter(self.receive, None)

    def send(self, channel: Channel, data: bytes = b"") -> None:
        """Sends a frame, waiting for room. Once the stream has ended well, the frame is dropped."""
        self._send_message(check_size(Frame(channel, data)).encode())

    def send_json(self, content: object, channel: Channel = Channel.CONTROL) -> None:
        self.send(*json_frame(content, channel))

    def receive(self, timeout: float | None = None) -> Frame | None:
        """Returns the next frame, or None at the end. Raises TimeoutError after `timeout`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._receiving:
            while not (self._frames or self._has_ended):
                if not self._read():
                    self._await_bytes(deadline)
            if self._frames:
                return self._frames.popleft()
        if self._error:
            raise self._error
        return None

    def close(self) -> None:
        """Ends the stream, and wakes the threads that wait on it."""
        with self._io, suppress(OSError):
            self._has_ended = True
            # The plain socket's method, since that of a TLS socket would go on in clear text.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        # The descriptor is kept while a thread may be waiting on it, or it could be reused.
        if not (self._sending.locked() or self._receiving.locked()):
            with self._io:
                self._socket.close()

    def shake_hands(self) -> Response:
        request = self._protocol.connect()
        if self._endpoint.token:
            request.headers["Authorization"] = f"Bearer {self._endpoint.token}"
        self._protocol.send_request(request)
        self._write(b"".join(self._protocol.data_to_send()))
        deadline = time.monotonic() + _HANDSHAKE_SECONDS
        while self._response is None:
            if self._has_ended:
                raise self._error or self._away("its answer is not HTTP")
            if not self._read():
                self._await_bytes(deadline)
        return self._response

    def begin(self, opening: Mapping[str, object]) -> None:
        """Says what the stream is for, and returns once the server has accepted it."""
        self._send_message(json.dumps(opening).encode())
        if (first := self.receive()) is None or first.channel is not Channel.OPENED:
            raise self._away("it ended the stream without an answer")
        self.opened = first.json()

    def _send_message(self, message: bytes) -> None:
        with self._sending:
            self._look_for_end()
            with self._io:
                if not self._has_ended:
                    self._protocol.send_binary(message)
                encoded = b"".join(self._protocol.data_to_send())
            try:
                self._write(encoded)
            except OSError as error:
                self._look_for_end()
                raise self._error or self._away(error.strerror or str(error)) from None
        if self._error:
            raise self._error

    def _look_for_end(self) -> None:
        """Reads ahead a little, so that a caller who only sends still learns of an error."""
        if self._receiving.acquire(blocking=False):
            try:
                while not (self._frames or self._has_ended) and self._read():
                    pass
            finally:
                self._receiving.release()

    def _write(self, encoded: bytes) -> None:
        rest = memoryview(encoded)
        while rest and not self._has_ended:
            try:
                with self._io:
                    rest = rest[self._socket.send(rest) :]
            except _WOULD_BLOCK:
                self._wait(select.POLLOUT, 1.0)

    def _read(self) -> bool:
        """Takes in what has arrived, and returns whether anything had."""
        with self._io:
            if self._has_ended:
                return True
            try:
                data = self._socket.recv(_READ_BYTES)
            except _WOULD_BLOCK:
                return False
            except OSError as error:
                self._end(self._away(error.strerror or str(error)))
                return True
            if data:
                self._protocol.receive_data(data)
            else:
                self._protocol.receive_eof()
            for event in self._protocol.events_received():
                if isinstance(event, Response):
                    self._response = event
                elif isinstance(event, WebSocketFrame):
                    self._take(event)
            if not data or self._protocol.parser_exc or self._protocol.handshake_exc:
                self._end(self._away("the connection was closed"))
        return True

    def _take(self, part: WebSocketFrame) -> None:
        if part.opcode is Opcode.CLOSE:
            self._end(self._cause_of(Close.parse(part.data)))
        elif part.opcode in (Opcode.BINARY, Opcode.CONT):
            self._parts.append(bytes(part.data))
            if part.fin:
                message, self._parts = b"".join(self._parts), []
                frame = Frame(Channel(message[0]), message[1:])
                if frame.channel is Channel.ERROR:
                    problem = frame.json()
                    self._end(error_from_wire(problem["code"], problem["detail"]))
                elif frame.channel is not Channel.KEEPALIVE:
                    self._frames.append(frame)

    def _cause_of(self, close: Close) -> DibsError | None:
        if close.code == CloseCode.MESSAGE_TOO_BIG:
            return TooLarge(f"the request is larger than the server takes: {close.reason}")
        return None if close.code == CloseCode.NORMAL_CLOSURE else self._away(str(close))

    def _await_bytes(self, deadline: float | None) -> None:
        left = _SILENCE_SECONDS if deadline is None else max(0.0, deadline - time.monotonic())
        if self._wait(select.POLLIN, min(left, _SILENCE_SECONDS)):
            return
        if left < _SILENCE_SECONDS:
            raise TimeoutError("it does not answer")
        self._end(self._away("it has fallen silent"))

    def _wait(self, event: int, seconds: float) -> bool:
        if (descriptor := self._socket.fileno()) < 0:
            return True
        waiting = select.poll()
        waiting.register(descriptor, event)
        return bool(waiting.poll(seconds * 1000))

    def _end(self, error: DibsError | None) -> None:
        if not self._has_ended:
            self._error, self._has_ended = error, True

    def _away(self, cause: str) -> ServerAway:
        return ServerAway(f"lost the server at {self._endpoint.url}: {cause}")


def _upgrade(connection: socket.socket, endpoint: Endpoint) -> ClientStream:
    stream = ClientStream(connection, endpoint)
    try:
        address = None if endpoint.socket_path else connection.getpeername()[:2]
        response = stream.shake_hands()
    except BaseException:
        stream.close()
        raise
    if response.status_code == 101:
        return stream
    stream.close()
    # The caller's own personal server wants a token on TCP, and none on its socket.
    home = response.headers.get("dibs-home")
    if home and address and not endpoint.token and (path := socket_behind(address, home)):
        own = Endpoint(endpoint.url, path)
        return _upgrade(Exchange(own).detach(), own)
    with suppress(ValueError, TypeError, KeyError):
        problem = json.loads(response.body)
        raise error_from_wire(problem["code"], str(problem["detail"]))
    if response.status_code in (502, 503, 504):
        raise ServerAway(f"{endpoint.url} answered {response.status_code}")
    raise DibsError(
        f"{endpoint.url} answered {response.status_code} to a WebSocket; a proxy must pass those "
        "on, and a server of an older release needs `dibs server restart`"
    )
