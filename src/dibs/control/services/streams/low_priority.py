"""Makes a transfer of files wait while a job's place is handed to the next one.

A transfer keeps several processes busy, on cores that the hand-over may need. The stream's flow
control passes the pause on to all of them.
"""

import asyncio
from collections.abc import Callable

from dibs.model.frames import Frame
from dibs.model.streams import Stream

HAND_OVER_SECONDS = 0.025  # from an attempt's end until the next one has surely started
# Short jobs may follow each other for hours, and a transfer then still gets a fifth of the time.
LONGEST_PAUSE_SECONDS, UNPAUSED_SECONDS = 0.4, 0.1


class LowPriorityStream(Stream):
    def __init__(self, stream: Stream, last_end: Callable[[], float]) -> None:
        """`last_end` gives the event loop's time at which an attempt last ended."""
        self._stream, self._last_end = stream, last_end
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
        give_up_at = now() + LONGEST_PAUSE_SECONDS
        while self._unpaused_until <= now() < (over_at := self._last_end() + HAND_OVER_SECONDS):
            if now() >= give_up_at:
                self._unpaused_until = now() + UNPAUSED_SECONDS
                return
            # uvloop's clock counts in milliseconds, and it does not wait for less than one.
            await asyncio.sleep(max(min(over_at, give_up_at) - now(), 0.001))
