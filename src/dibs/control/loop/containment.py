"""Fails a job on which dibs itself has raised, and makes up for a report that raised."""

from msgspec import Struct

from dibs.control import attempts, worker_reports
from dibs.control.state import State, live_refs
from dibs.model.job import SYSTEM, Job
from dibs.model.launch import AttemptEnded, AttemptRef, Progressed, Report, TreeChecked
from dibs.model.states import Outcome, Status
from dibs.model.wire import Refused
from dibs.model.workers import WorkerJoined, WorkerSilent

REDIAL = Refused("the server met an error, which its log has", final=False)


class Mishap(Struct, frozen=True):
    """An error in an effect or a report, which is kept until a turn has committed what follows."""

    cause: str
    job_id: str | None = None
    ref: AttemptRef | None = None  # if it is about one replica, and no later attempt
    report: Report | None = None  # the one that raised


def job_of(report: Report) -> str | None:
    """Returns the id of the one job that the report is about, if there is one."""
    if isinstance(report, AttemptEnded | Progressed):
        return report.ref.job_id
    return report.job_id if isinstance(report, TreeChecked) else None


def take(state: State, mishap: Mishap) -> None:
    """Fails the job, and does the least that keeps the report's sender from waiting for ever."""
    report = mishap.report
    ref = report.ref if isinstance(report, AttemptEnded | Progressed) else mishap.ref
    job = state.jobs.get(mishap.job_id or "")
    if job and (ref is None or attempts.running(state, ref)):
        fail(state, job, mishap.cause)
    match report:
        case AttemptEnded():
            state.effects.releases.append(report.ref)
            for name in attempts.end(state, report):
                worker_reports.retire_if_done(state, name)
        case Progressed():
            state.effects.confirmations.append(report.ref)
        case WorkerJoined():
            state.effects.farewells.append((report.worker_id, report.link, REDIAL))
        case WorkerSilent():
            worker_reports.await_again(state, report.worker_id)


def fail_blamed(state: State) -> None:
    """Fails the jobs that `state.blamed` names, except those that are yet to be submitted."""
    for job_id in [job_id for job_id in state.blamed if job_id in state.jobs]:
        fail(state, state.jobs[job_id], state.blamed.pop(job_id))


def fail(state: State, job: Job, cause: str) -> None:
    """Fails the job for good. A running one keeps its GPUs until its processes are gone."""
    attempt = job.running_attempt
    if attempt is None:
        attempts.finish(state, job, Status.FAILED, SYSTEM, cause)
        return
    state.effects.stops += live_refs(job, attempt)
    if not attempt.parts[0].error:
        attempt.parts[0].error = cause
        if attempt.stopping is not Outcome.CANCELLED:
            attempt.stopping, attempt.detail = Outcome.ERROR, cause
        state.update(job, "error", SYSTEM, cause)
