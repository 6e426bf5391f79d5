"""Many streams over a worker's one connection. The server and the agent each have one side.

Each direction of a stream has credit for one window, which its receiver renews as it consumes. So
the connection is always read, and a stalled stream holds up nothing else.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec import msgpack

from dibs.model import worker_protocol as wire
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import DibsError, error_from_wire
from dibs.model.frames import Frame, check_size, handler_frame
from dibs.model.streams import Stream, StreamClosed, StreamRequest
from dibs.node.streams.plumbing import (
    WINDOW_BYTES,
    BufferedStream,
    Work,
    cost_of,
    relay,
    run_handler,
)

_encode = msgpack.Encoder().encode
_RENEW_AFTER_BYTES = WINDOW_BYTES // 4
_UNSENT_BYTES = 128 * 1024
_LONGEST_DETAIL = 2000


def keep_send_queue_short(connection: Any) -> None:
    """Keeps the kernel from queueing megabytes on a TCP socket, which nothing could overtake."""
    with suppress(OSError):  # it is a Unix socket, or closed
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


class SendQueue:
    """What waits to go out on a connection. Streams' data goes after all else, a frame of each."""

    def __init__(self) -> None:
        self._urgent: deque[bytes | None] = deque()
        self._data: deque[tuple[bytes, asyncio.Event]] = deque()
        self._is_filled = asyncio.Event()

    def put(self, message: wire.WorkerMessage) -> None:
        self._urgent.append(_encode(message))
        self._is_filled.set()

    def put_data(self, message: wire.StreamData, taken: asyncio.Event) -> None:
        self._data.append((_encode(message), taken))
        self._is_filled.set()

    def close(self) -> None:
        """Ends `deliver`, once the messages other than data that are queued have been sent."""
        self._urgent.append(None)
        self._is_filled.set()

    async def deliver(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            if self._urgent:
                if (encoded := self._urgent.popleft()) is None:
                    return
                await send(encoded)
            elif self._data:
                data, taken = self._data.popleft()
                taken.set()
                await send(data)
            else:
                self._is_filled.clear()
                await self._is_filled.wait()


class MuxStream(BufferedStream):
    """One end of a stream that crosses a worker's connection."""

    def __init__(self, number: int, queue: SendQueue, forget: Callable[[int], object]) -> None:
        super().__init__()
        self._number, self._queue, self._forget = number, queue, forget
        self._credit = self._peer_credit = WINDOW_BYTES
        self._consumed = 0  # since the peer's credit was last renewed
        self._sending = asyncio.Lock()
        self._credited, self._taken = asyncio.Event(), asyncio.Event()

    async def send(self, frame: Frame) -> None:
        cost = cost_of(check_size(frame))
        async with self._sending:
            while self._credit < cost and not self.ended.is_set():
                self._credited.clear()
                await self._credited.wait()
            if self.ended.is_set():
                raise StreamClosed
            self._credit -= cost
            # Waiting for its turn keeps a stream's end behind its data, and the queue short
            # whatever credit the peer gives.
            self._taken = asyncio.Event()
            self._queue.put_data(wire.StreamData(self._number, *frame), self._taken)
            await self._taken.wait()

    async def receive(self) -> Frame | None:
        if frame := await super().receive():
            self._consumed += cost_of(frame)
        if self._consumed >= _RENEW_AFTER_BYTES and not self.ended.is_set():
            self._queue.put(wire.StreamCredit(self._number, self._consumed))
            self._peer_credit, self._consumed = self._peer_credit + self._consumed, 0
        return frame

    def close(self, error: DibsError | None = None, abort: bool = False) -> None:
        if not self.ended.is_set():
            cause = (error.code, str(error)) if error else None
            self._queue.put(wire.StreamEnd(self._number, cause, abort))
            self.end(error)

    def end(self, error: DibsError | None = None) -> None:
        super().end(error)
        self._forget(self._number)
        self._credited.set()
        self._taken.set()

    def take(self, message: wire.StreamMessage) -> None:
        match message:
            case wire.StreamData(_, channel, data):
                self._take_data(channel, data)
            case wire.StreamCredit(_, size):
                self._credit += size
                self._credited.set()
            case wire.StreamEnd(_, cause):
                self.end(error_from_wire(cause[0], cause[1][:_LONGEST_DETAIL]) if cause else None)

    def _take_data(self, channel: int, data: bytes) -> None:
        try:
            frame = handler_frame(channel, data)
        except DibsError as error:
            return self.close(error, abort=True)
        self._peer_credit -= cost_of(frame)
        if self._peer_credit < 0:
            return self.close(DibsError("more was sent than the stream had room for"), abort=True)
        return self.deliver(frame)


class Multiplexer:
    """The streams of one connection. Only the server opens them, and it numbers them."""

    def __init__(self, queue: SendQueue) -> None:
        self._queue = queue
        self._numbers = count(1)
        self._streams: dict[int, MuxStream] = {}
        self._handlers: dict[int, asyncio.Task[None]] = {}

    async def relay(self, ref: AttemptRef, request: StreamRequest, stream: Stream) -> None:
        """Opens a stream to the worker, and joins it to `stream` until it ends."""
        far = self._add(number := next(self._numbers))
        self._queue.put(wire.StreamOpen(number, ref.handle, request))
        try:
            await relay(stream, far)
        finally:
            far.close(abort=True)

    def accept(self, number: int, serve: Callable[[Stream], Work]) -> None:
        """Serves a stream that the server has opened."""
        stream = self._add(number)

        async def handle() -> None:
            stream.close(await run_handler(serve(stream), stream))

        def forget(_: object) -> None:
            del self._handlers[number]
            stream.end()

        self._handlers[number] = asyncio.create_task(handle())
        self._handlers[number].add_done_callback(forget)

    def take(self, message: wire.StreamMessage) -> None:
        """Takes a message from the peer. One about no stream of this connection is ignored."""
        if not (stream := self._streams.get(message.stream)):
            return
        is_abort = isinstance(message, wire.StreamEnd) and message.abort
        if is_abort and (handler := self._handlers.get(message.stream)):
            # The stream ends only after its handler, which would take that for a clean end.
            stream.discard()
            handler.cancel()
        else:
            stream.take(message)

    def end_all(self, error: DibsError) -> None:
        """Ends every stream, since the connection has ended."""
        for stream in list(self._streams.values()):
            stream.end(error)

    def _add(self, number: int) -> MuxStream:
        stream = MuxStream(number, self._queue, lambda ended: self._streams.pop(ended, None))
        self._streams[number] = stream
        return stream
