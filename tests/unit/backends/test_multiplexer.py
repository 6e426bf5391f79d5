"""Streams over one connection: credit, fairness, and a peer that keeps to no rule."""

import asyncio
from functools import partial, wraps

import pytest
from msgspec import msgpack

from dibs.backends.multiplexer import Multiplexer, SendQueue
from dibs.model import worker_protocol as wire
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import DibsError, NotFound
from dibs.model.frames import MAX_FRAME_BYTES, Channel, Frame
from dibs.model.streams import Forward, StreamClosed
from dibs.node.streams.plumbing import WINDOW_BYTES, opened

FULL = Frame(Channel.OUTPUT, bytes(MAX_FRAME_BYTES))
decode = msgpack.Decoder(wire.FromWorker | wire.ToWorker).decode


def in_a_loop(test):
    @wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 30))

    return run


async def settle():
    for _ in range(300):
        await asyncio.sleep(0)


class Link:
    """A server's side, and a worker's whose streams `handler` serves."""

    def __init__(self, handler):
        self._handler, queues = handler, (SendQueue(), SendQueue())
        self.server, self.worker = map(Multiplexer, queues)
        sides = zip(queues, (self.worker, self.server), strict=True)
        self._tasks = [asyncio.create_task(q.deliver(partial(self._carry, to))) for q, to in sides]

    async def _carry(self, to, encoded):
        if isinstance(message := decode(encoded), wire.StreamOpen):
            to.accept(message.stream, self._handler)
        else:
            to.take(message)

    def open(self):
        return opened(partial(self.server.relay, AttemptRef("j", 1, "h"), Forward(1)))


async def wait_for_ever(_stream):
    await asyncio.Event().wait()


@pytest.mark.parametrize("frame", [FULL, Frame(Channel.OUTPUT)], ids=["full", "empty"])
@in_a_loop
async def test_a_sender_stops_while_nothing_is_received_and_goes_on_after(frame):
    sent = []

    async def flood(stream):
        while True:
            sent.append(await stream.send(frame))

    async with Link(flood).open() as stream:
        before = -1
        while before != (before := len(sent)):
            await settle()
        assert 0 < before * (len(frame.data) + 128) <= 3 * WINDOW_BYTES
        for _ in range(before + 5):
            assert await stream.receive() == frame


@in_a_loop
async def test_frames_come_before_the_error_that_followed_them():
    async def fail(stream):
        for _ in range(9):
            await stream.send(FULL)
        raise NotFound("it has gone")

    async with Link(fail).open() as stream:
        assert [await stream.receive() for _ in range(9)] == [FULL] * 9
        with pytest.raises(NotFound, match="it has gone"):
            await stream.receive()
        with pytest.raises(StreamClosed):
            await stream.send(FULL)


@in_a_loop
async def test_a_close_delivers_what_was_sent_and_a_cancel_stops_the_handler():
    seen = []

    async def collect(stream):
        try:
            while frame := await stream.receive():
                seen.append(frame.data)
            seen.append("end")
        except asyncio.CancelledError:
            seen.append("cancelled")

    link = Link(collect)
    async with link.open() as stream:
        await stream.send(Frame(Channel.INPUT, b"last"))
        stream.close()
        await settle()
    async with link.open():
        await settle()
    await settle()
    assert seen == [b"last", "end", "cancelled"]


@pytest.mark.parametrize(
    ("channel", "size", "cause"),
    [
        (Channel.OUTPUT, MAX_FRAME_BYTES, "more was sent"),
        (Channel.OUTPUT, MAX_FRAME_BYTES + 1, "at most"),
        (Channel.OPENED, 1, "channel 6"),
    ],
)
@in_a_loop
async def test_a_worker_that_breaks_the_rules_loses_that_stream(channel, size, cause):
    async with (link := Link(wait_for_ever)).open() as stream:
        await settle()
        for _ in range(100):
            link.server.take(wire.StreamData(1, channel, bytes(size)))
        received = []

        async def receive_all():
            while frame := await stream.receive():
                received.append(frame)

        with pytest.raises(DibsError, match=cause):
            await receive_all()
    assert len(received) * size <= WINDOW_BYTES


@in_a_loop
async def test_a_worker_cannot_speak_on_a_stream_of_another():
    own, other = Link(wait_for_ever), Link(wait_for_ever)
    async with own.open() as stream:
        await settle()
        for link, data in ((other, b"forged"), (own, b"true")):
            link.server.take(wire.StreamData(1, Channel.OUTPUT, data))
        other.server.take(wire.StreamEnd(1))
        assert (await stream.receive()).data == b"true"
        await stream.send(FULL)


@in_a_loop
async def test_orders_overtake_data_and_no_stream_queues_more_than_a_frame():
    side, sent = Multiplexer(queue := SendQueue()), []

    async def send_three(stream):
        for _ in range(3):
            await stream.send(FULL)

    async def slowly(encoded):
        sent.append(decode(encoded))
        await settle()

    for number in (1, 2):
        side.accept(number, send_three)
        side.take(wire.StreamCredit(number, 2**40))
    await settle()
    queue.put(wire.Stop("h"))
    delivering = asyncio.create_task(queue.deliver(slowly))
    while len(sent) < 9:
        await settle()
    delivering.cancel()
    assert sent[0] == wire.Stop("h")
    assert [each.stream for each in sent if isinstance(each, wire.StreamData)] == [1, 2] * 3
