"""Takes in what workers report, and drains a worker on which jobs keep failing to start."""

import logging

from msgspec.structs import replace

from dibs.control.nodes import lost_workers, worker_joins
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import kind_of
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.text import printable
from dibs.model.workers import Worker, WorkerChanged, WorkerJoined, WorkerReport

log = logging.getLogger(__name__)


def take(state: State, report: WorkerReport) -> None:
    """Handles the report that a worker has joined, has changed or has fallen silent."""
    worker = state.workers.get(report.worker_id)
    if isinstance(report, WorkerJoined):
        worker_joins.join(state, worker, report)
    elif worker is None or worker.node is None:
        return
    elif isinstance(report, WorkerChanged):
        state.fleet.store(replace(worker, node=report.node or worker.node))
    else:
        lost_workers.handle_silence(state, worker, report.seconds)


def replica_ended(state: State, report: AttemptEnded) -> None:
    """Updates a worker after the end of one of its replicas. Call it after `attempts.end`."""
    worker = state.fleet.worker_named(report.ref.node)
    if worker is None:
        return
    if report.ending is Ending.UNSTARTED:
        worker = replace(worker, spent=worker.spent and bool(state.scheduler.jobs_on(worker.name)))
    elif report.ending is Ending.LAUNCH_FAILED:
        worker = _after_launch_failure(state, worker, report)
    elif report.ending is Ending.EXITED:
        worker = _after_clean_launch(state, worker)
    state.fleet.store(worker)


def _after_launch_failure(state: StateView, worker: Worker, report: AttemptEnded) -> Worker:
    """Returns the worker with the failure counted, and drained if too many came in a row.

    If the failed jobs are of only a few kinds, it is drained of only those kinds.
    """
    job, most = state.find(report.ref.job_id), state.settings.drain_after_launch_failures
    if not (job and most) or worker.fully_drained or kind_of(job) in worker.drained_of:
        return worker
    failed = worker.failed_launches | {job.id: kind_of(job)}
    if len(failed) < most:
        return replace(worker, failed_launches=failed)
    # Everyone can read this text, so it names the job but not why the job failed.
    why = f"{len(failed)} jobs in a row could not start; the last was {job.id}"
    log.warning("draining %s: %s: %s", worker.name, why, printable(report.detail or ""))
    kinds = set(failed.values())
    drained_of = () if len(kinds) >= most else tuple(sorted(kinds.union(worker.drained_of)))
    return replace(worker, failed_launches=failed, draining=why, drained_of=drained_of)


def _after_clean_launch(state: State, worker: Worker) -> Worker:
    """Returns the worker with its failures cleared, and open to kinds that have no job left."""
    kinds = tuple(kind for kind in worker.drained_of if state.fleet.has_job_of(kind))
    why = worker.draining if kinds or worker.fully_drained else None
    return replace(worker, failed_launches={}, draining=why, drained_of=kinds)
