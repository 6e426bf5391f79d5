"""Reading a job's output, in constant memory."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from dibs.control.services.queries import Queries
from dibs.model.errors import Invalid, NotFound, Unavailable
from dibs.model.job import Attempt, JobRecord
from dibs.model.node import Place
from dibs.model.states import Outcome
from dibs.model.terminal_lines import TerminalRows
from dibs.model.text import plural, quote
from dibs.node.job_files import CHUNK_BYTES, TAIL_REACH_BYTES, JobFiles
from dibs.node.log_tails import start_of_last

# Other processes write the log, so following it means polling: more often while output flows.
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.02, 0.15
# How far a tail, and one look back in the dashboard, go through the drawings of a progress bar.
_TAIL_REDRAWN_BYTES, _PIECE_REDRAWN_BYTES = 4 * 2**30, 2**30
_PIECE_LINES = 500
_MAY_NOT_HAVE_RUN = (None, Outcome.LAUNCH_FAILED, Outcome.LOST)


class Logs:
    def __init__(self, queries: Queries, files: JobFiles) -> None:
        self._queries, self._files = queries, files
        self._readers = Counter[str]()  # by job

    def is_being_read(self, job_id: str) -> bool:
        return job_id in self._readers

    @contextmanager
    def _reading(self, job_id: str) -> Iterator[None]:
        self._readers[job_id] += 1
        try:
            yield
        finally:
            self._readers -= Counter([job_id])

    def choose_attempt(self, job: JobRecord, asked: int | None, follow: bool) -> int:
        """Returns the attempt asked for, or else the latest; to follow a waiting job, its next."""
        coming = not job.ended and job.running_attempt is None
        latest = max(1, len(job.attempts) + (follow and coming))
        if asked is None:
            return latest
        if not 1 <= asked <= max(latest, len(job.attempts) + coming):
            made = plural(len(job.attempts), "attempt")
            raise NotFound(f"job {job.id} has no attempt {asked}; it has made {made}")
        return asked

    def check_rank(self, job: JobRecord, rank: int) -> None:
        if not 0 <= rank < job.spec.replicas:
            raise NotFound(f"job {job.id} has no rank {rank}; its last is {job.spec.replicas - 1}")

    def require_file(self, job: JobRecord, number: int, rank: int = 0) -> None:
        """Refuses if an attempt's log file is missing, so that it is not taken for an empty log."""
        path = self._files.log_path(job.id, number, rank)
        begun = number <= len(job.attempts)
        if job.logs_removed and not os.path.exists(path):
            raise NotFound(f"the logs of job {job.id} were removed, since {job.logs_removed}")
        if begun and _has_log(job.attempts[number - 1], rank) and not os.path.exists(path):
            raise NotFound(f"the log of job {job.id} is missing: the server has no {path}")

    def path(self, job: JobRecord, attempt: int) -> str:
        return self._files.log_path(job.id, attempt)

    def output_path(self, job: JobRecord, name: str) -> str:
        """Returns the path of a file that the job's latest attempt brought back from the cloud."""
        remote = job.attempts[-1].remote if job.attempts else None
        if not (remote and name in remote.files):
            raise NotFound(f"job {job.id} has no output file {quote(name)}")
        path = os.path.join(self._files.outputs_folder(job.id, len(job.attempts)), name)
        if not os.path.isfile(path):
            raise NotFound(f"the output file {quote(name)} is no longer in the server's log folder")
        return path

    def size(self, job: JobRecord, attempt: int, rank: int = 0) -> int:
        # Until the attempt begins, a file of its name is another job's, from before a restore.
        return self._files.log_size(job.id, attempt, rank) if attempt <= len(job.attempts) else 0

    async def start_of(
        self, job: JobRecord, attempt: int, tail: int | None, offset: int, rank: int
    ) -> int:
        """Returns where to start reading: at the last `tail` lines, or else at `offset`."""
        if not (0 <= offset < 2**62 and 0 <= (tail or 0) < 2**62):
            raise Invalid("tail and offset must be 0 or more, and less than 2^62")
        if tail is None or attempt > len(job.attempts):
            return offset
        return await asyncio.to_thread(self._files.tail_offset, job.id, attempt, tail, rank)

    async def piece(
        self, job: JobRecord, attempt: int, rank: int, before: int | None, most: int
    ) -> tuple[int, bytes]:
        """Returns the offset and the bytes of the last piece of a log before `before`, or its end.

        The piece has at most `most` bytes, and starts with a whole line where it can.
        """
        size = self.size(job, attempt, rank)
        end = size if before is None else min(size, max(0, before))
        start = max(0, end - most)
        found = await asyncio.to_thread(self._files.read_log, job.id, attempt, start, rank)
        found = found[: end - start]
        cut = start and (found.find(b"\n", 0, most // 2) + 1 or found.find(b"\r", 0, most // 2) + 1)
        return start + cut, found[cut:]

    async def shown_piece(
        self, job: JobRecord, attempt: int, rank: int, before: int | None, most: int
    ) -> tuple[int, int, bytes]:
        """Returns the start and the end of a piece, and bytes that a terminal shows as it would.

        It is a plain `piece`, unless a progress bar fills that. It then reaches back to the lines
        before the bar, and has only the bar's last drawing.
        """
        start, found = await self.piece(job, attempt, rank, before, most)
        end, read = start + len(found), self._files.log_reader(job.id, attempt, rank)
        if start == 0 or found.count(b"\r") + found.count(b"\x1b[") <= found.count(b"\r\n"):
            return start, end, found

        def condensed() -> tuple[int, int, bytes]:
            first = start_of_last(read, end, _PIECE_LINES, CHUNK_BYTES, _PIECE_REDRAWN_BYTES)
            if first >= start:
                return start, end, found
            rows, lines = TerminalRows(), []
            for offset in range(first, end, CHUNK_BYTES):
                lines += rows.feed(read(offset, min(CHUNK_BYTES, end - offset)))
            return first, end, b"\n".join([*lines, rows.rest()]) + rows.cursor()

        return await asyncio.to_thread(condensed)

    async def read_shown(
        self, job: JobRecord, attempt: int, tail: int | None, offset: int, rank: int
    ) -> AsyncIterator[bytes]:
        """Yields the log, or its last `tail` lines, without what a terminal would draw over."""
        read, end = self._files.log_reader(job.id, attempt, rank), self.size(job, attempt, rank)
        if tail is not None:
            reach = max(TAIL_REACH_BYTES, end - offset)
            offset = await asyncio.to_thread(
                start_of_last, read, end, tail, reach, _TAIL_REDRAWN_BYTES
            )
        rows = TerminalRows()

        def take(at: int) -> bytes:
            return b"\n".join([*rows.feed(read(at, min(CHUNK_BYTES, end - at))), b""])

        with self._reading(job.id):
            for at in range(offset, end, CHUNK_BYTES):
                if lines := await asyncio.to_thread(take, at):
                    yield lines
        yield rows.rest()

    async def read(
        self, job: JobRecord, attempt: int, offset: int, rank: int = 0
    ) -> AsyncIterator[bytes]:
        """Yields the log up to its present end, however fast the job goes on writing."""
        end = self.size(job, attempt, rank)
        with self._reading(job.id):
            while offset < end:
                chunk = await asyncio.to_thread(self._files.read_log, job.id, attempt, offset, rank)
                if not chunk:
                    return
                yield chunk[: end - offset]
                offset += len(chunk)

    async def follow(
        self, job: JobRecord, attempt: int, offset: int, rank: int = 0
    ) -> AsyncIterator[bytes]:
        """Yields the log as it grows, until the attempt has ended or can no longer begin."""

        def over(job: JobRecord) -> bool:
            return job.ended or any(a.outcome for a in job.attempts[attempt - 1 : attempt])

        pause = _SHORTEST_POLL_SECONDS
        while True:
            last_round = over(job)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
            if offset > self.size(job, attempt, rank):
                offset = 0  # someone emptied the file
            async for chunk in self.read(job, attempt, offset, rank):
                offset, pause = offset + len(chunk), _SHORTEST_POLL_SECONDS
                yield chunk
            if last_round:
                return
            try:
                job = await self._queries.wait(job.id, over, pause)
            except NotFound:  # deleted meanwhile
                return
            except Unavailable:  # the output flows on without the database
                await asyncio.sleep(pause)


def _has_log(attempt: Attempt, rank: int) -> bool:
    """Whether a replica surely left a file. On the server's machine even a silent command does."""
    replica = attempt.parts[rank]
    ran_here = replica.place is Place.LOCAL and attempt.outcome not in _MAY_NOT_HAVE_RUN
    # The outcome of a gang, or of an error in dibs, does not tell whether this replica began.
    return replica.has_log or (ran_here and replica.end is None)
