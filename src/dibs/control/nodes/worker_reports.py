"""Takes in what workers report: that they have joined, with which replicas, and how those end."""

import logging

from msgspec.structs import replace

from dibs.backends.protocol import Greeting
from dibs.control.execution import silence
from dibs.control.nodes import lost_workers
from dibs.control.policy.redaction import find_even_deleted
from dibs.control.state.effects import DisconnectWorker, WelcomeWorker
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import kind_of, sched_job_of
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.model.errors import Invalid
from dibs.model.job import SYSTEM, JobRecord, holding_of, ref_to
from dibs.model.node import Place
from dibs.model.people import check_handle
from dibs.model.states import Outcome, Status
from dibs.model.text import listing, printable
from dibs.model.units import UNIT
from dibs.model.worker_protocol import Dismissed, Known, Refused
from dibs.model.workers import Worker, WorkerChanged, WorkerJoined, WorkerReport
from dibs.scheduler.messages import Slot

log = logging.getLogger(__name__)


def take(state: State, report: WorkerReport) -> None:
    """Handles the report that a worker has joined, has changed or has fallen silent."""
    worker = state.workers.get(report.worker_id)
    if isinstance(report, WorkerJoined):
        _join(state, worker, report)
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


def _join(state: State, worker: Worker | None, report: WorkerJoined) -> None:
    """Accepts a worker that has connected and reconciles its replicas, or disconnects it."""

    def disconnect(why: Dismissed | Refused) -> None:
        state.effects.append(DisconnectWorker(report.worker_id, report.link, why))

    if worker is None or (worker.removed and worker.node is None):
        if worker:
            state.workers.remove(worker.id)
        return disconnect(Dismissed(lost_workers.REMOVED))
    facts, busy = report.facts, bool(state.scheduler.jobs_on(worker.name))
    if busy and worker.facts and worker.facts.instance != facts.instance:
        reason = (
            "jobs may still run on the machine that had this token; if they do not, give each up "
            "with `dibs requeue JOB --force`"
        )
        return disconnect(Refused(reason, final=False))
    try:
        name = _name_for(state, worker, facts.name, busy)
    except Invalid as error:
        return disconnect(Refused(str(error)))
    joined = worker.joined or state.next_id("join")
    changed = {"node": report.node, "facts": facts, "persistent": facts.persistent}
    worker = replace(worker, name=name, joined=joined, **changed)
    worker = state.fleet.store(replace(worker, spent=worker.spent and not worker.persistent))
    log.info("%s has joined, with %d GPUs", name, len(report.node.devices))
    state.effects.append(WelcomeWorker(_reconcile(state, worker, report)))
    return lost_workers.retire_if_done(state, name)


def _name_for(state: StateView, worker: Worker, wanted: str | None, busy: bool) -> str:
    """Returns a joining worker's name. A busy one keeps its old name, since attempts use it."""
    if wanted in (None, worker.name) or busy:
        return worker.name
    if state.fleet.is_taken(name := check_handle("the worker's name", str(wanted))):
        raise Invalid(f"there is another node named {name}; choose another --name")
    return name


def _reconcile(state: State, worker: Worker, report: WorkerJoined) -> Greeting:
    """Returns the answer to a joining worker: which replicas to keep, stop or leave alone."""
    given_up = report.handles - {ref.handle for _, ref in lost_workers.replicas_on(state, worker)}
    expected: list[tuple[AttemptRef, Known]] = []
    unknown: dict[str, str] = {}  # by handle, the jobs that are newer than a restored database
    for handle in sorted(given_up):
        job_id = handle.rpartition("-")[2]  # a worker's handle ends in its job's id
        if not (job_id.isalnum() and job_id.isascii()):
            continue
        job = find_even_deleted(state, job_id)
        if job is None:
            unknown[handle] = job_id
        elif isinstance(job, JobRecord) and (ref := _replica_with(job, worker, handle)):
            with blaming(job.id):
                if _can_adopt_back(state, job, ref):
                    _adopt_back(state, job)
                else:
                    _forbid_adoption(state, job, ref)
                    expected.append((ref, Known(handle, stop=True, stale=True)))
    if unknown:
        jobs = listing(list(unknown.values()))
        log.warning("%s has jobs that this database lacks (%s); they run on", worker.name, jobs)
    fenced = set()
    for job, ref in lost_workers.replicas_on(state, worker):
        with blaming(job.id):
            silence.unmark(state, job, worker.name)
        attempt = job.attempts[-1]
        replica, stop = attempt.parts[ref.rank], bool(attempt.stopping)
        known = Known(ref.handle, holding_of(job, replica), stop, time_limit=job.keeper_limit)
        expected.append((ref, known))
        state.gpu_findings.forget(ref.handle)  # its end may have been lost with the connection
        if replica.lease:
            fenced.add(ref.handle)
    return Greeting(
        worker.id, report.link, worker.name, expected, frozenset(fenced), tuple(unknown)
    )


def _replica_with(job: JobRecord, worker: Worker, handle: str) -> AttemptRef | None:
    """Returns the replica that has this handle on the worker, in any attempt of the job."""
    for attempt in job.attempts:
        for rank, replica in enumerate(attempt.parts):
            if (replica.handle, replica.place, replica.node) == (handle, Place.WORKER, worker.name):
                return ref_to(job, attempt, rank)
    return None


def _can_adopt_back(state: State, job: JobRecord, ref: AttemptRef) -> bool:
    """Whether the replica was given up for its worker's silence, and its job is untouched since."""
    attempt = job.attempts[-1]
    if job.status is not Status.PENDING or job.held or job.awaits or attempt.number != ref.number:
        return False
    replica, holders = attempt.parts[0], state.scheduler.gpu_holders(ref.node)
    untouched = attempt.outcome is Outcome.LOST and not attempt.stopping and len(attempt.parts) == 1
    taken = max((sum(holders.get(uuid, {}).values()) for uuid in replica.gpu_uuids), default=0)
    # A fenced replica may have finished in time. If the fence stopped it, its keeper will say so.
    if not (untouched and replica.cut_off and taken + replica.gpu_amount <= UNIT):
        return False
    # Other jobs may have been let into the quota that it left.
    slot = Slot(ref.node, replica.gpu_uuids, replica.gpu_amount)
    within_caps = state.scheduler.within_caps(sched_job_of(job), (slot,))
    return within_caps and state.prerequisites.groups.has_room_for(job)


def _forbid_adoption(state: State, job: JobRecord, ref: AttemptRef) -> None:
    """Rules out adopting a replica that is told to stop, since its exit code means nothing."""
    replica = job.attempts[ref.number - 1].parts[ref.rank]
    if replica.cut_off and not job.ended:
        replica.cut_off = False
        state.changes.changed_jobs[job.number] = job


def _adopt_back(state: State, job: JobRecord) -> None:
    """Makes the job's lost attempt its running one again."""
    attempt = job.attempts[-1]
    attempt.parts[0].counted_until, attempt.parts[0].cut_off = attempt.ended_at, False
    attempt.parts[0].idle_counted = attempt.parts[0].idle_gpu_seconds
    attempt.ended_at = attempt.outcome = attempt.detail = None
    job.move_to(Status.RUNNING)
    state.stop_waiting(job)
    cause = f"{attempt.nodes[0]} is back with attempt {attempt.number}"
    state.update(job, "adopted", SYSTEM, cause)
