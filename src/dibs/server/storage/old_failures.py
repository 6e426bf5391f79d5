"""Finds the error lines of the jobs that failed before an upgrade, as its migration lists them."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from dibs.control.loop.runner import ControlLoop
from dibs.control.state.live import State
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.model.errors import Unavailable
from dibs.model.states import Outcome

log = logging.getLogger(__name__)

_JOBS_IN_A_TURN = 50


async def read_old_failures(loop: ControlLoop) -> None:
    try:
        while ids := loop.state.unread_failures[:_JOBS_IN_A_TURN]:
            lines = await asyncio.to_thread(lambda: {job: _error_line(loop, job) for job in ids})
            await loop.do(partial(_note, lines=lines))
    except Unavailable as error:
        log.warning("the error lines of older jobs are left for the next start: %s", error)


def _error_line(loop: ControlLoop, job_id: str) -> str | None:
    # Imported late, to save memory on a server where no job has failed.
    from dibs.node.error_lines.choice import read_error_line

    with loop.store.read() as reader:
        job = reader.job(job_id)
    last = job.attempts[-1] if job and job.attempts else None
    # Of a gang, only the message says which replica failed. A cloud provider has said why itself.
    if not last or last.outcome is not Outcome.FAILED or len(last.parts) != 1 or last.remote:
        return None
    ref = AttemptRef(job_id, last.number, last.handle)
    end = AttemptEnded(ref=ref, ending=Ending.EXITED, exit_code=last.exit_code)
    try:
        found = read_error_line(loop.backends.files, end)
    except OSError:  # its log has gone, and its exit code stands for the line
        return None
    return found.text if found else None


def _note(state: State, lines: Mapping[str, str | None]) -> None:
    for job_id, line in lines.items():
        if line and (job := state.find(job_id)):
            job.attempts[-1].parts[0].error_line = line
            state.touch(job)
    left = [job_id for job_id in state.unread_failures if job_id not in lines]
    state.unread_failures = state.remember("unread_failures", left)
