"""Errors that an effect or a report raised, which a later turn makes up for."""

from msgspec import Struct

from dibs.backends.protocol import REDIAL
from dibs.control.execution import attempts, containment
from dibs.control.nodes import lost_workers
from dibs.control.state.effects import ConfirmProgress, DisconnectWorker, ReleaseReplica
from dibs.control.state.live import State
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Progressed, Report, TreeChecked
from dibs.model.workers import WorkerJoined, WorkerSilent


class DeferredError(Struct, frozen=True):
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


def take(state: State, deferred: DeferredError) -> None:
    """Fails the job, and does the least that keeps the report's sender from waiting for ever."""
    report = deferred.report
    ref = report.ref if isinstance(report, AttemptEnded | Progressed) else deferred.ref
    job = state.jobs.get(deferred.job_id or "")
    if job and (ref is None or attempts.running(state, ref)):
        containment.fail(state, job, deferred.cause)
    match report:
        case AttemptEnded():
            state.effects.append(ReleaseReplica(report.ref))
            for name in attempts.end(state, report):
                lost_workers.retire_if_done(state, name)
        case Progressed():
            state.effects.append(ConfirmProgress(report.ref))
        case WorkerJoined():
            state.effects.append(DisconnectWorker(report.worker_id, report.link, REDIAL))
        case WorkerSilent():
            lost_workers.await_again(state, report.worker_id)
