"""A transfer pauses for hand-overs, in simulated time."""

import asyncio
import math
import random
from functools import partial

import pytest

from dibs.model.frames import Channel, Frame
from dibs.node.streams.low_priority import NODES_PATIENCE, SERVERS_PATIENCE, LowPriorityStream
from tests.simulation.timeline import Process, Timeline

FRAME = Frame(Channel.OUTPUT, b"x")


class Link:
    """A stream on which each frame takes a millisecond."""

    async def send(self, frame):
        await asyncio.sleep(0.001)

    async def receive(self):
        await asyncio.sleep(0.001)
        return FRAME


def times_of_frames(direction, ends, seconds, hops=(SERVERS_PATIENCE,)):
    timeline, times = Timeline(random.Random(0)), []

    def last_end():
        return max((end for end in ends if end <= timeline.now), default=-math.inf)

    async def transfer():
        stream = Link()
        for patience in hops:
            stream = LowPriorityStream(stream, last_end, patience)
        carry = partial(stream.send, FRAME) if direction == "fetch" else stream.receive
        while timeline.now < seconds:
            await carry()
            times.append(timeline.now)

    process = Process(timeline)
    process.create_task(transfer())
    timeline.run_until(seconds + 1)
    process.kill()
    return times


@pytest.mark.parametrize("direction", ["fetch", "upload"])
def test_a_transfer_pauses_after_an_end_and_at_no_other_time(direction):
    times = times_of_frames(direction, ends=[0.1], seconds=0.2)
    assert not [time for time in times if 0.102 < time < 0.124]
    assert len(times) == pytest.approx(175, abs=3)


@pytest.mark.parametrize("direction", ["fetch", "upload"])
def test_a_transfer_keeps_a_fifth_of_the_time_among_endless_short_jobs(direction):
    times = times_of_frames(direction, ends=[n / 100 for n in range(200)], seconds=2)
    assert len(times) == pytest.approx(400, rel=0.15)


def test_the_pauses_of_a_node_and_of_the_server_together_do_not_stall_a_fetch():
    ends, hops = [n / 100 for n in range(200)], (SERVERS_PATIENCE, NODES_PATIENCE)
    assert len(times_of_frames("fetch", ends, seconds=2, hops=hops)) > 200
