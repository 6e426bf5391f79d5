"""Serves clients' streams, each for as long as its caller keeps the rights that opened it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec import DecodeError, json

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.streams import entering
from dibs.control.services.streams.call import StreamCall
from dibs.control.services.streams.forwards import Forwards
from dibs.control.services.streams.snapshots import serve_fetch, serve_upload
from dibs.control.state.view import StateView
from dibs.model.errors import DibsError, Malformed, TooManyTries, Unauthenticated, Unavailable
from dibs.model.frames import (
    KEEPALIVE_SECONDS,
    Channel,
    Frame,
    check_size,
    handler_frame,
    json_frame,
)
from dibs.model.people import User
from dibs.model.size_limits import check_json_nesting
from dibs.model.streams import Attach, Exec, Fetch, Forward, StreamClosed, StreamOpening, Upload
from dibs.node.streams.plumbing import BufferedStream, cancel_all, run_handler

MOST_STREAMS_PER_USER = 256
_OPENING_SECONDS = 30.0
_FAREWELL_SECONDS = 30.0
_EXPIRY_CHECK_SECONDS = 1.0

Receive = Callable[[], Awaitable[bytes | None]]
Send = Callable[[bytes], Awaitable[None]]


class _SocketStream(BufferedStream):
    """The server's end of a client's WebSocket. While its inbox is full, the socket is not read."""

    def __init__(self, receive: Receive, send: Send) -> None:
        super().__init__()
        self._receive, self._send = receive, send
        self._is_cut_off = False

    async def send(self, frame: Frame) -> None:
        if self.ended.is_set() or self._is_cut_off:
            raise StreamClosed
        try:
            await self._send(check_size(frame).encode())
        except OSError:
            self.end()
            raise StreamClosed from None
        await asyncio.sleep(0)  # a socket that always has room would never let other work in

    def close(self) -> None:
        self.end()

    def cut_off(self) -> None:
        """Carries no more, while its handler cleans up. An end would look like the client's own."""
        self._is_cut_off = True
        self.discard()

    async def keep_reading(self) -> None:
        """Fills the inbox until the client has gone. Raises if it sends what is no frame."""
        with suppress(StreamClosed):
            while (message := await self._receive()) is not None:
                if not message:
                    raise Malformed("a frame begins with the byte of its channel")
                await self.deliver_when_room(handler_frame(message[0], message[1:]))
        self.end()

    async def keep_alive(self) -> None:
        """Sends empty frames, which keep a proxy from hanging up and find out a vanished client."""
        with suppress(StreamClosed):
            while True:
                await asyncio.sleep(KEEPALIVE_SECONDS)
                await self.send(Frame(Channel.KEEPALIVE))


class StreamService:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._forwards = Forwards()
        self._counts = Counter[int]()  # of open streams, by user
        self._reviews: set[Callable[[], None]] = set()
        loop.after_turn.append(self._review_all)

    async def _dispatch(self, call: StreamCall) -> None:
        match request := call.opening.request:
            case Attach():
                await entering.attach(call, request)
            case Exec():
                await entering.execute(call, request)
            case Forward():
                await self._forwards.serve(call, request)
            case Upload():
                await serve_upload(call, request)
            case Fetch():
                await serve_fetch(call, request)

    async def serve(
        self, caller: User, is_admitted: Callable[[], bool], receive: Receive, send: Send
    ) -> None:
        """Serves one WebSocket of a caller who has been identified, until its stream ends."""
        self._counts[caller.id] += 1
        try:
            if self._counts[caller.id] > MOST_STREAMS_PER_USER:
                raise TooManyTries(f"you have {MOST_STREAMS_PER_USER} streams open; close some")
            if opening := await _read_opening(receive):
                stream = _SocketStream(receive, send)
                await self._run(
                    StreamCall(self._loop, caller, opening, stream), stream, is_admitted
                )
        except DibsError as error:
            farewell = json_frame({"code": error.code, "detail": str(error)}, Channel.ERROR)
            with suppress(OSError):
                await asyncio.wait_for(send(farewell.encode()), _FAREWELL_SECONDS)
        finally:
            self._counts[caller.id] -= 1

    async def _run(
        self, call: StreamCall, stream: _SocketStream, is_admitted: Callable[[], bool]
    ) -> None:
        self._check(call, is_admitted)
        causes: list[DibsError] = []
        handling = asyncio.create_task(self._handle(call, stream))

        def cut_off(cause: DibsError) -> None:
            if not causes:
                causes.append(cause)
                stream.cut_off()
                handling.cancel()

        def review() -> None:
            try:
                self._check(call, is_admitted)
            except DibsError as error:
                cut_off(error)

        async def read() -> None:
            try:
                await stream.keep_reading()
            except DibsError as error:
                cut_off(error)

        async def watch_expiry() -> None:
            while True:
                await asyncio.sleep(_EXPIRY_CHECK_SECONDS)
                review()

        helpers = [asyncio.create_task(each()) for each in (read, watch_expiry, stream.keep_alive)]
        self._reviews.add(review)
        try:
            await asyncio.wait((handling,))
        finally:
            self._reviews.remove(review)
            await cancel_all(handling, *helpers)
        if error := causes[0] if causes else handling.result():
            raise error

    async def _handle(self, call: StreamCall, stream: _SocketStream) -> DibsError | None:
        return await run_handler(self._dispatch(call), stream)

    def _check(self, call: StreamCall, is_admitted: Callable[[], bool]) -> None:
        with suppress(Unavailable):  # nothing can have been revoked without the database
            state, caller = self._loop.state, call.caller
            if not is_admitted() or state.directory.user(caller.id).unix_user != caller.unix_user:
                raise Unauthenticated(
                    "the stream was ended: its token was revoked or has expired, or its user was "
                    "disabled or changed"
                )
            call.check_again(state)

    def _review_all(self, _: StateView) -> None:
        for review in self._reviews:
            review()


async def _read_opening(receive: Receive) -> StreamOpening | None:
    """Returns the client's first message, or None if it left without one."""
    try:
        if (message := await asyncio.wait_for(receive(), _OPENING_SECONDS)) is None:
            return None
        check_json_nesting(message, "the stream's first message")
        return json.decode(message, type=StreamOpening)
    except TimeoutError:
        raise Malformed("a stream begins with a message that says what it is for") from None
    except (DecodeError, UnicodeError) as error:
        raise Malformed(f"the stream's first message is not understood: {error}") from None
