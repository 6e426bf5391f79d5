"""Fails a job on which dibs itself has raised, so that the error affects no other job."""

from dibs.control.execution import attempts
from dibs.control.state.live import State
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.states import Outcome, Status


def fail_blamed(state: State) -> None:
    """Fails the jobs that `state.blamed` names, except those that are yet to be submitted."""
    for job_id in [job_id for job_id in state.blamed if job_id in state.jobs]:
        fail(state, state.jobs[job_id], state.blamed.pop(job_id))


def fail(state: State, job: JobRecord, cause: str) -> None:
    """Fails the job for good. A running one keeps its GPUs until its processes are gone."""
    attempt = job.running_attempt
    if attempt is None:
        attempts.finish(state, job, Status.FAILED, SYSTEM, cause)
        return
    state.stop_replicas(job)
    if not attempt.parts[0].error:
        attempt.parts[0].error = cause
        if attempt.stopping is not Outcome.CANCELLED:
            attempt.stopping, attempt.detail = Outcome.ERROR, cause
        state.update(job, "error", SYSTEM, cause)
