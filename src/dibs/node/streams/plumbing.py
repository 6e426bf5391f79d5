"""What every hop of a stream shares: a bounded inbox, relaying, and running a handler."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from dibs.model.errors import DibsError
from dibs.model.frames import MAX_FRAME_BYTES, Frame, check_size
from dibs.model.streams import Stream, StreamClosed

log = logging.getLogger(__name__)

# The most that one hop holds of one direction of a stream.
WINDOW_BYTES = 2**20
# A frame counts for this much more than its data, or empty ones could pile up without limit.
_FRAME_OVERHEAD_BYTES = 128
# A handler has this long to finish once the other end has gone.
_LINGER_SECONDS = 5.0

Work = Coroutine[Any, Any, None]


def cost_of(frame: Frame) -> int:
    return len(frame.data) + _FRAME_OVERHEAD_BYTES


def read_no_tls_ahead(transport: asyncio.BaseTransport) -> None:
    """Keeps a paused reader's last bytes, which uvloop drops if it finds the end behind them."""
    if set_limits := getattr(transport, "set_read_buffer_limits", None):
        set_limits(high=1, low=0)


class BufferedStream(Stream):
    """The receiving half of a stream's end. A subclass sends and closes."""

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque()
        self._held = 0
        self._error: DibsError | None = None
        self._readable, self._has_room = asyncio.Event(), asyncio.Event()
        self.ended = asyncio.Event()

    async def receive(self) -> Frame | None:
        while not self._frames:
            if self._error:
                raise self._error
            if self.ended.is_set():
                return None
            self._readable.clear()
            await self._readable.wait()
        frame = self._frames.popleft()
        self._held -= cost_of(frame)
        self._has_room.set()
        return frame

    def deliver(self, frame: Frame) -> None:
        self._frames.append(frame)
        self._held += cost_of(frame)
        self._readable.set()

    async def deliver_when_room(self, frame: Frame) -> None:
        while self._held + cost_of(frame) > WINDOW_BYTES and not self.ended.is_set():
            self._has_room.clear()
            await self._has_room.wait()
        if self.ended.is_set():
            raise StreamClosed
        self.deliver(frame)

    def end(self, error: DibsError | None = None) -> None:
        """Notes that no more frames will come. Those that have come can still be received."""
        if not self.ended.is_set():
            self._error = error
            for event in (self.ended, self._readable, self._has_room):
                event.set()

    def discard(self) -> None:
        """Drops the frames that have yet to be received."""
        self._frames.clear()
        self._held = 0


class PipeEnd(BufferedStream):
    """One end of a stream within this process."""

    def __init__(self, peer: "PipeEnd | None" = None) -> None:
        super().__init__()
        self.peer: PipeEnd = peer or PipeEnd(self)

    async def send(self, frame: Frame) -> None:
        await self.peer.deliver_when_room(check_size(frame))

    def close(self) -> None:
        self.end()
        self.peer.end()


class PlainSocket:
    """A non-blocking socket whose two directions fail apart.

    asyncio's streams drop all that is still unread as soon as a write fails.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._loop = connection, asyncio.get_running_loop()

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self.socket, data)

    async def receive(self) -> bytes:
        return await self._loop.sock_recv(self.socket, MAX_FRAME_BYTES)


@asynccontextmanager
async def opened(serve: Callable[[Stream], Work]) -> AsyncIterator[Stream]:
    """Gives the near end of a stream whose far end `serve` has, and cancels that on leaving.

    With `partial(backend.serve_stream, ref, request)`, the server itself opens a stream to a node.
    """
    near = PipeEnd()

    async def serve_far_end() -> None:
        near.end(await run_handler(serve(near.peer), near.peer))
        near.close()

    serving = asyncio.create_task(serve_far_end())
    try:
        yield near
    finally:
        await cancel_all(serving)
        near.close()


async def run_handler(handler: Work, stream: BufferedStream) -> DibsError | None:
    """Runs a stream's handler, and returns the error to tell the other end, if there is one."""
    running = asyncio.create_task(handler)
    ending = asyncio.create_task(stream.ended.wait())
    try:
        await asyncio.wait((running, ending), return_when=asyncio.FIRST_COMPLETED)
        if not running.done():
            await asyncio.wait((running,), timeout=_LINGER_SECONDS)
    finally:
        await cancel_all(running, ending)
    error = None if running.cancelled() else running.exception()
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is None or isinstance(error, StreamClosed):
        return None
    if isinstance(error, DibsError):
        return error
    log.error("a stream failed", exc_info=error)
    return DibsError(f"dibs met a {type(error).__name__}, which its log on that machine has")


async def relay(near: Stream, far: Stream) -> None:
    """Passes frames both ways, until the far end has ended and all that it sent is passed on."""

    async def outward() -> None:
        with suppress(StreamClosed, DibsError):
            await _copy(near, far)
            far.close()

    sending = asyncio.create_task(outward())
    try:
        await _copy(far, near)
    finally:
        await cancel_all(sending)


async def _copy(source: Stream, sink: Stream) -> None:
    while (frame := await source.receive()) is not None:
        await sink.send(frame)


async def until_first_ends(*work: Work) -> None:
    """Runs coroutines side by side, until one of them returns or raises."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await cancel_all(*tasks)


async def cancel_all(*tasks: asyncio.Task[Any]) -> None:
    """Cancels the tasks, and waits until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
