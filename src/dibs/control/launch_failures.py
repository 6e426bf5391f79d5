"""A worker on which job after job cannot start is drained, before it eats the backlog.

Jobs of one kind may fail for one mistake of their owner's, which must not close a healthy node to
everyone. So it is drained of just those kinds, until there are too many to be chance.
"""

import logging

from msgspec.structs import replace

from dibs.control.fleet import kind_of
from dibs.control.state import State
from dibs.model.launch import AttemptEnded
from dibs.model.text import printable
from dibs.model.workers import Worker

log = logging.getLogger(__name__)


def after_failure(state: State, worker: Worker, report: AttemptEnded) -> Worker:
    job, most = state.find(report.ref.job_id), state.settings.drain_after_launch_failures
    if not (job and most) or worker.fully_drained or kind_of(job) in worker.drained_of:
        return worker
    failed = worker.failed_launches | {job.id: kind_of(job)}
    if len(failed) < most:
        return replace(worker, failed_launches=failed)
    # Everyone can read this, so it names the job and leaves the cause to its readers.
    why = f"{len(failed)} jobs in a row could not start; the last was {job.id}"
    log.warning("draining %s: %s: %s", worker.name, why, printable(report.detail or ""))
    kinds = set(failed.values())
    drained_of = () if len(kinds) >= most else tuple(sorted(kinds.union(worker.drained_of)))
    return replace(worker, failed_launches=failed, draining=why, drained_of=drained_of)


def after_success(state: State, worker: Worker) -> Worker:
    """It works, so it takes each kind again once none of that kind is left to protect."""
    kinds = tuple(kind for kind in worker.drained_of if state.fleet.has_job_of(kind))
    why = worker.draining if kinds or worker.fully_drained else None
    return replace(worker, failed_launches={}, draining=why, drained_of=kinds)
