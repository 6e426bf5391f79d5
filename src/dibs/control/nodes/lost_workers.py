"""What becomes of the jobs of a worker that is lost or removed, and of the worker itself.

If a lost worker comes back, `worker_reports` adopts what can go on.
"""

import logging
from collections.abc import Iterator

from dibs.control.execution import attempts, silence
from dibs.control.state.effects import DisconnectWorker
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.model.job import JobRecord, live_refs
from dibs.model.node import Place
from dibs.model.units import format_duration
from dibs.model.worker_protocol import Dismissed
from dibs.model.workers import Worker

log = logging.getLogger(__name__)

REMOVED = "this worker was removed"


def handle_silence(state: State, worker: Worker, seconds: float) -> None:
    """Deals with the jobs of a worker that has been silent for the timeout.

    Fenced replicas are dead by now, so they end as lost. The others may still run, and are only
    marked, unless the worker has been removed.
    """
    cause = f"{worker.name} was silent for {format_duration(seconds)}"
    log.warning("%s, and is offline", cause)
    give_up(state, worker, cause, fenced=True)
    if worker.removed:
        give_up(state, worker, cause, fenced=False)
    for job, _ in list(replicas_on(state, worker)):
        with blaming(job.id):
            silence.mark(state, job, worker.name, cause)
            for name in job.attempts[-1].nodes:
                retire_if_done(state, name)


def give_up(state: State, worker: Worker, cause: str, fenced: bool) -> None:
    """Ends as lost the worker's fenced replicas or, without `fenced`, its unfenced ones."""
    for job, ref in list(replicas_on(state, worker)):
        replica = job.attempts[-1].parts[ref.rank]
        if bool(replica.lease) == fenced:
            with blaming(job.id):
                replica.cut_off = True
                lost = AttemptEnded(ref=ref, ending=Ending.LOST, detail=cause)
                for name in attempts.end(state, lost):
                    retire_if_done(state, name)


def await_again(state: State, worker_id: str) -> None:
    """Has a worker's silence reported again after another timeout."""
    if worker := state.workers.get(worker_id):
        for job, ref in replicas_on(state, worker):
            lease = job.attempts[-1].parts[ref.rank].lease
            state.backends.workers.await_return(worker_id, ref.handle, lease)


def retire_if_done(state: State, name: str) -> None:
    """Dismisses and forgets an ephemeral or a removed worker, once it runs nothing."""
    worker = state.fleet.worker_named(name)
    if worker and (worker.spent or worker.removed) and not state.scheduler.jobs_on(name):
        connected = state.backends.workers.presence(worker.id).connected
        # An ephemeral worker stays for as long as it has files that somebody may want.
        lines = {tree.line for tree in state.trees.kept_on(worker.id)}
        state.trees.unsettled |= lines  # a job may await those files, and so this worker
        if worker.removed or (connected and not lines):
            state.fleet.forget(worker, tombstone=bool(worker.node) and not connected)
            why = "its job is done, and it is not --persistent"
            dismissal = Dismissed(REMOVED if worker.removed else why)
            state.effects.append(DisconnectWorker(worker.id, None, dismissal))


def replicas_on(state: StateView, worker: Worker) -> Iterator[tuple[JobRecord, AttemptRef]]:
    """Yields the replicas on the worker that have not ended, each with its job."""
    for job in (state.jobs[job_id] for job_id in state.scheduler.jobs_on(worker.name)):
        for ref in live_refs(job, job.attempts[-1]):
            if (ref.place, ref.node) == (Place.WORKER, worker.name):
                yield job, ref
