"""Makes a transfer of files wait while a job's place is handed to the next one.

A transfer keeps several processes busy, on cores that the hand-over may need. The stream's flow
control passes the pause on to all of them.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from dibs.model.frames import Frame
from dibs.model.streams import Stream

HAND_OVER_SECONDS = 0.025  # from an attempt's end until the next one has surely started


class Patience(NamedTuple):
    """Bounds the pauses, since short jobs may follow each other for hours."""

    longest_pause: float
    then_unpaused: float


SERVERS_PATIENCE = Patience(0.4, 0.1)
# A node hears of its own ends first. Its pauses are short, or with the server's no time is left.
NODES_PATIENCE = Patience(0.015, 0.03)


class LowPriorityStream(Stream):
    def __init__(self, stream: Stream, last_end: Callable[[], float], patience: Patience) -> None:
        """`last_end` gives the event loop's time at which an attempt last ended."""
        self._stream, self._last_end, self._patience = stream, last_end, patience
        self._unpaused_until = 0.0

    async def send(self, frame: Frame) -> None:
        await self._wait_for_hand_overs()
        await self._stream.send(frame)

    async def receive(self) -> Frame | None:
        frame = await self._stream.receive()
        await self._wait_for_hand_overs()
        return frame

    def close(self) -> None:
        self._stream.close()

    async def _wait_for_hand_overs(self) -> None:
        now = asyncio.get_running_loop().time
        give_up_at = now() + self._patience.longest_pause
        while self._unpaused_until <= now() < (over_at := self._last_end() + HAND_OVER_SECONDS):
            if now() >= give_up_at:
                self._unpaused_until = now() + self._patience.then_unpaused
                return
            # uvloop's clock counts in milliseconds, and it does not wait for less than one.
            await asyncio.sleep(max(min(over_at, give_up_at) - now(), 0.001))
