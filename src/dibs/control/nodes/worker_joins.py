"""A worker connects: whether it is accepted, and which of its replicas go on or are stopped."""

import logging

from msgspec.structs import replace

from dibs.backends.protocol import Greeting
from dibs.control.execution import silence
from dibs.control.nodes.lost_workers import REMOVED, replicas_on, retire_if_done
from dibs.control.policy.redaction import find_even_deleted
from dibs.control.state.effects import DisconnectWorker, WelcomeWorker
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import Invalid
from dibs.model.job import SYSTEM, JobRecord, ref_to
from dibs.model.node import Place
from dibs.model.people import check_handle
from dibs.model.states import Outcome, Status
from dibs.model.text import listing
from dibs.model.worker_protocol import Dismissed, Known, Refused
from dibs.model.workers import Worker, WorkerJoined
from dibs.scheduler.messages import Slot

log = logging.getLogger(__name__)


def join(state: State, worker: Worker | None, report: WorkerJoined) -> None:
    """Accepts a worker that has connected and reconciles its replicas, or disconnects it."""

    def disconnect(why: Dismissed | Refused) -> None:
        state.effects.append(DisconnectWorker(report.worker_id, report.link, why))

    if worker is None or (worker.removed and worker.node is None):
        if worker:
            state.workers.remove(worker.id)
        return disconnect(Dismissed(REMOVED))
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
    return retire_if_done(state, name)


def _name_for(state: StateView, worker: Worker, wanted: str | None, busy: bool) -> str:
    """Returns a joining worker's name. A busy one keeps its old name, since attempts use it."""
    if wanted in (None, worker.name) or busy:
        return worker.name
    if state.fleet.is_taken(name := check_handle("the worker's name", str(wanted))):
        raise Invalid(f"there is another node named {name}; choose another --name")
    return name


def _reconcile(state: State, worker: Worker, report: WorkerJoined) -> Greeting:
    """Returns the answer to a joining worker: which replicas to keep, stop or leave alone."""
    given_up = report.handles - {ref.handle for _, ref in replicas_on(state, worker)}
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
    for job, ref in replicas_on(state, worker):
        with blaming(job.id):
            silence.unmark(state, job, worker.name)
        attempt = job.attempts[-1]
        replica, stop = attempt.parts[ref.rank], bool(attempt.stopping)
        known = Known(ref.handle, replica.gpu_uuids, stop, time_limit=job.spec.keeper_limit)
        expected.append((ref, known))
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
    # A fenced replica may have finished in time. If the fence stopped it, its keeper will say so.
    if not (untouched and replica.cut_off and holders.keys().isdisjoint(replica.gpu_uuids)):
        return False
    # Other jobs may have been let into the quota that it left.
    slot = Slot(ref.node, replica.gpu_uuids)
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
    attempt.ended_at = attempt.outcome = attempt.detail = None
    job.move_to(Status.RUNNING)
    state.stop_waiting(job)
    cause = f"{attempt.nodes[0]} is back with attempt {attempt.number}"
    state.update(job, "adopted", SYSTEM, cause)
