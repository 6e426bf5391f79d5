"""Stores workers' output in a thread, so that a slow disk holds up no heartbeat."""

import asyncio
import logging
from collections.abc import Callable

from dibs.model import worker_protocol
from dibs.model.backend_messages import AttemptRef
from dibs.node.job_files import CHUNK_BYTES, JobFiles
from dibs.node.keeper.logs.disk_room import NO_ROOM

log = logging.getLogger(__name__)

# Thousands of jobs that each print a line cost far less when they are written together.
_GATHER_SECONDS = 0.02

Piece = tuple[AttemptRef, worker_protocol.Output, Callable[[worker_protocol.Stored], None]]


class LogWriter:
    def __init__(self, files: JobFiles) -> None:
        self._files = files
        self._waiting: dict[str, Piece] = {}  # by handle: an attempt sends one piece at a time
        self._writing: asyncio.Task[None] | None = None
        self._is_failing = False

    def store(
        self,
        ref: AttemptRef,
        output: worker_protocol.Output,
        answer: Callable[[worker_protocol.Stored], None],
    ) -> None:
        self._waiting[ref.handle] = ref, output, answer
        self._writing = self._writing or asyncio.create_task(self._write_all())

    async def _write_all(self) -> None:
        while self._waiting:
            pieces, self._waiting = list(self._waiting.values()), {}
            results = await asyncio.to_thread(self._write, pieces)
            for (_, _, answer), stored in zip(pieces, results, strict=True):
                answer(stored)
            # A full piece means that more is waiting behind it.
            if all(len(output.data) < CHUNK_BYTES for _, output, _ in pieces):
                await asyncio.sleep(_GATHER_SECONDS)
        self._writing = None

    def _write(self, pieces: list[Piece]) -> list[worker_protocol.Stored]:
        return [self._write_one(ref, output) for ref, output, _ in pieces]

    def _write_one(self, ref: AttemptRef, output: worker_protocol.Output) -> worker_protocol.Stored:
        offset = max(0, output.offset)
        try:
            size = self._files.write_log(ref, offset, output.data, output.ending)
        except OSError as error:
            if not self._is_failing:
                log.error("cannot store logs, so workers keep them meanwhile: %s", error)
            self._is_failing = True
            return worker_protocol.Stored(ref.handle, offset, disk_full=error.errno in NO_ROOM)
        self._is_failing = False
        return worker_protocol.Stored(ref.handle, size)
