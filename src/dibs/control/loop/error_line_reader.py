"""Holds back the report of a failure until the end of its log has been read, in a thread."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from dibs.control.execution.attempts import running
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, Ending, ErrorLine
from dibs.model.states import Outcome
from dibs.node.job_files import JobFiles

log = logging.getLogger(__name__)

# A log's disk may hang, and the job's GPUs must not wait for it.
_PATIENCE_SECONDS = 5.0


class ErrorLineReader:
    """Passes on the ends of replicas, a job's in their order, since its first failure counts."""

    def __init__(self, files: JobFiles, pass_on: Callable[[AttemptEnded], None]) -> None:
        self._files, self._pass_on = files, pass_on
        self._loop = asyncio.get_running_loop()
        self._held: dict[str, deque[tuple[AttemptEnded, bool]]] = {}  # by job

    def take(self, end: AttemptEnded, state: StateView | None) -> None:
        """Takes an end. Without a state, which tells of stops, any unclean exit is a failure."""
        entry = end, _is_failure(end, state)
        if (job_id := end.ref.job_id) in self._held:
            self._held[job_id].append(entry)
        else:
            self._held[job_id] = deque([entry])
            self._advance(job_id)

    def _advance(self, job_id: str) -> None:
        held = self._held[job_id]
        while held and not held[0][1]:
            self._pass_first(job_id, None)
        if not held:
            del self._held[job_id]
            return
        reading = self._loop.run_in_executor(None, self._read, held[0][0])
        timer = self._loop.call_later(_PATIENCE_SECONDS, reading.cancel)
        reading.add_done_callback(partial(self._has_read, job_id, timer))

    def _has_read(
        self, job_id: str, timer: asyncio.TimerHandle, reading: asyncio.Future[ErrorLine | None]
    ) -> None:
        timer.cancel()
        self._pass_first(job_id, None if reading.cancelled() else reading.result())
        self._advance(job_id)

    def _pass_first(self, job_id: str, line: ErrorLine | None) -> None:
        end, _ = self._held[job_id].popleft()
        self._pass_on(replace(end, error_line=line) if line or end.error_line else end)

    def _read(self, end: AttemptEnded) -> ErrorLine | None:
        try:
            # Imported late, to save memory on a server where no job has failed.
            from dibs.node.error_lines.choice import read_error_line

            return read_error_line(self._files, end)
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            log.error("job %s: cannot find its error line: %s", end.ref.job_id, cause)
            return None


def _is_failure(end: AttemptEnded, state: StateView | None) -> bool:
    """Whether the replica failed for a reason that only its output can tell."""
    if end.ending is not Ending.EXITED or end.exit_code == 0:
        return False
    if end.timed_out or end.memory_stop or end.oom_killed:
        return False
    if state is None or state.successors.offered.get(end.ref.job_id) == end.ref.handle:
        return True
    # A replica that is stopped because another has failed may yet have the cause in its log.
    found = running(state, end.ref)
    return found is not None and (
        end.ended_by_itself or found[1].stopping in (None, Outcome.FAILED)
    )
