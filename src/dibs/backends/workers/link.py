"""One connection to a worker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import count

from msgspec import msgpack

from dibs.backends import Files
from dibs.model import wire
from dibs.model.launch import AttemptRef

log = logging.getLogger(__name__)

_encode = msgpack.Encoder().encode
_numbers = count(1)


class Link:
    def __init__(self, files: Files) -> None:
        self.number, self._files = next(_numbers), files
        self.name: str | None = None  # the worker's, once it has been welcomed
        # All that its token speaks for, by handle. It cannot name any other attempt.
        self.attempts: dict[str, AttemptRef] = {}
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._storing: dict[str, asyncio.Task[None]] = {}
        self._cannot_store = False

    def send(self, message: wire.ToWorker) -> None:
        self._outbox.put_nowait(_encode(message))

    def close(self) -> None:
        """After what has been sent so far."""
        self._outbox.put_nowait(None)

    async def deliver(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while (frame := await self._outbox.get()) is not None:
            await send(frame)

    def store(self, output: wire.Output) -> None:
        """In a thread, so that a slow disk holds up no heartbeat."""
        handle = output.handle
        if (ref := self.attempts.get(handle)) and handle not in self._storing:
            self._storing[handle] = asyncio.create_task(self._store(ref, output))

    async def _store(self, ref: AttemptRef, output: wire.Output) -> None:
        size = offset = max(0, output.offset)
        try:
            size = await asyncio.to_thread(
                self._files.write_log, ref, offset, output.data, output.anew
            )
            self._cannot_store = False
        except OSError as error:
            if not self._cannot_store:
                log.error(
                    "cannot store logs from %s, which keeps them meanwhile: %s", self.name, error
                )
            self._cannot_store = True
        del self._storing[output.handle]
        self.send(wire.Stored(output.handle, size))
