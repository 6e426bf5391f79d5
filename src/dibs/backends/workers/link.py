"""One connection to a worker."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count

from msgspec import msgpack

from dibs.model import worker_protocol
from dibs.model.backend_messages import AttemptRef

_encode = msgpack.Encoder().encode
_numbers = count(1)


class Link:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.name: str | None = None  # the worker's, once it has been welcomed
        # The worker's attempts, by handle. Its messages about any other attempt are ignored.
        self.attempts: dict[str, AttemptRef] = {}
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()

    def send(self, message: worker_protocol.ToWorker) -> None:
        self._outbox.put_nowait(_encode(message))

    def close(self) -> None:
        """Ends the connection once the messages already queued have been sent."""
        self._outbox.put_nowait(None)

    async def deliver(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while (frame := await self._outbox.get()) is not None:
            await send(frame)
