"""What follows when a worker joins, changes, falls silent or has finished a replica."""

import logging
from collections.abc import Iterator

from msgspec.structs import replace

from dibs.backends import Greeting
from dibs.control.execution import attempts, silence
from dibs.control.nodes import worker_reports
from dibs.control.state.fleet import kind_of
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State, live_refs, ref_to, sched_job_of
from dibs.model import worker_protocol
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.model.errors import Invalid
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.node import Place
from dibs.model.people import check_handle
from dibs.model.states import Outcome, Status
from dibs.model.text import listing, printable
from dibs.model.units import format_duration
from dibs.model.workers import Worker, WorkerChanged, WorkerJoined, WorkerReport
from dibs.scheduler.messages import Slot
from dibs.store import history

log = logging.getLogger(__name__)


def take(state: State, report: WorkerReport) -> None:
    worker = state.workers.get(report.worker_id)
    if isinstance(report, WorkerJoined):
        _join(state, worker, report)
    elif worker is None or worker.node is None:
        return
    elif isinstance(report, WorkerChanged):
        state.fleet.store(replace(worker, node=report.node or worker.node))
    else:
        _follow_silence(state, worker, report.seconds)


def _follow_silence(state: State, worker: Worker, seconds: float) -> None:
    """Gives up the fenced replicas, which are dead by now, and marks those that may still run."""
    cause = f"{worker.name} was silent for {format_duration(seconds)}"
    log.warning("%s, and is offline", cause)
    give_up(state, worker, cause, fenced=True)
    if worker.removed:
        give_up(state, worker, cause, fenced=False)
    for job, _ in list(_replicas_on(state, worker)):
        with blaming(job.id):
            silence.mark(state, job, worker.name, cause)
            for name in job.attempts[-1].nodes:
                retire_if_done(state, name)


def give_up(state: State, worker: Worker, cause: str, fenced: bool) -> None:
    """Ends the worker's fenced replicas as lost, or else its unfenced ones."""
    for job, ref in list(_replicas_on(state, worker)):
        part = job.attempts[-1].parts[ref.rank]
        if bool(part.lease) == fenced:
            with blaming(job.id):
                part.cut_off = True
                lost = AttemptEnded(ref=ref, ending=Ending.LOST, detail=cause)
                for name in attempts.end(state, lost):
                    retire_if_done(state, name)


def await_again(state: State, worker_id: str) -> None:
    """Has a worker's silence reported again after another timeout."""
    if worker := state.workers.get(worker_id):
        for job, ref in _replicas_on(state, worker):
            lease = job.attempts[-1].parts[ref.rank].lease
            state.backends.workers.await_return(worker_id, ref.handle, lease)


def replica_ended(state: State, report: AttemptEnded) -> None:
    """Call once its end has been taken in."""
    worker = state.fleet.worker_named(report.ref.node)
    if worker is None:
        return
    if report.ending is Ending.UNSTARTED:
        worker = replace(worker, spent=worker.spent and bool(state.fleet.jobs_on(worker.name)))
    elif report.ending is Ending.LAUNCH_FAILED:
        worker = worker_reports.after_failure(state, worker, report)
    elif report.ending is Ending.EXITED:
        worker = worker_reports.after_success(state, worker)
    state.fleet.store(worker)


def retire_if_done(state: State, name: str) -> None:
    """An ephemeral or a removed worker goes once it runs nothing."""
    worker = state.fleet.worker_named(name)
    if worker and (worker.spent or worker.removed) and not state.fleet.jobs_on(name):
        connected = state.backends.workers.presence(worker.id).connected
        if connected or worker.removed:
            state.fleet.forget(worker, tombstone=bool(worker.node) and not connected)
            state.effects.disconnects.append((worker.id, None, _dismissal(worker)))


def _join(state: State, worker: Worker | None, report: WorkerJoined) -> None:
    def turn_away(why: worker_protocol.Dismissed | worker_protocol.Refused) -> None:
        state.effects.disconnects.append((report.worker_id, report.link, why))

    if worker is None or (worker.removed and worker.node is None):
        if worker:
            state.workers.remove(worker.id)
        return turn_away(worker_protocol.Dismissed("this worker was removed"))
    facts, busy = report.facts, bool(state.fleet.jobs_on(worker.name))
    if busy and worker.facts and worker.facts.instance != facts.instance:
        reason = (
            "jobs may still run on the machine that had this token; if they do not, give each up "
            "with `dibs requeue JOB --force`"
        )
        return turn_away(worker_protocol.Refused(reason, final=False))
    try:
        name = _name_for(state, worker, facts.name, busy)
    except Invalid as error:
        return turn_away(worker_protocol.Refused(str(error)))
    joined = worker.joined or state.next_id("join")
    changed = {"node": report.node, "facts": facts, "persistent": facts.persistent}
    worker = replace(worker, name=name, joined=joined, **changed)
    worker = state.fleet.store(replace(worker, spent=worker.spent and not worker.persistent))
    log.info("%s has joined, with %d GPUs", name, len(report.node.devices))
    state.effects.welcomes.append(_greeting(state, worker, report))
    return retire_if_done(state, name)


def _greeting(state: State, worker: Worker, report: WorkerJoined) -> Greeting:
    given_up = report.handles - {ref.handle for _, ref in _replicas_on(state, worker)}
    expected: list[tuple[AttemptRef, worker_protocol.Known]] = []
    for job, ref in filter(None, (_owner_of(state, worker, handle) for handle in sorted(given_up))):
        with blaming(job.id):
            if _can_go_on(state, job, ref):
                _adopt_back(state, job)
            else:
                _disown(state, job, ref)
                expected.append((ref, worker_protocol.Known(ref.handle, stop=True, stale=True)))
    fenced = set()
    for job, ref in _replicas_on(state, worker):
        with blaming(job.id):
            silence.unmark(state, job, worker.name)
        attempt = job.attempts[-1]
        part, stop = attempt.parts[ref.rank], bool(attempt.stopping)
        known = worker_protocol.Known(
            ref.handle, part.gpu_uuids, stop, time_limit=job.spec.keeper_limit
        )
        expected.append((ref, known))
        if part.lease:
            fenced.add(ref.handle)
    left_alone = _never_heard_of(state, worker, given_up)
    return Greeting(worker.id, report.link, worker.name, expected, frozenset(fenced), left_alone)


def _never_heard_of(state: State, worker: Worker, handles: frozenset[str]) -> tuple[str, ...]:
    """Returns the handles whose jobs were submitted after this copy of the database was made."""
    ids = {handle: handle.rpartition("-")[2] for handle in sorted(handles)}
    ids = {
        handle: job_id for handle, job_id in ids.items() if job_id.isalnum() and job_id.isascii()
    }
    if not (ids := {handle: job_id for handle, job_id in ids.items() if not state.find(job_id)}):
        return ()
    with state.store.read() as reader:
        unknown = {h: job_id for h, job_id in ids.items() if not history.job(reader, job_id)}
    if unknown:
        jobs = listing(list(unknown.values()))
        log.warning("%s has jobs that this database lacks (%s); they run on", worker.name, jobs)
    return tuple(unknown)


def _owner_of(state: State, worker: Worker, handle: str) -> tuple[JobRecord, AttemptRef] | None:
    """A worker's handle ends in its job's id."""
    job_id = handle.rpartition("-")[2]
    job = state.find(job_id) if job_id.isalnum() and job_id.isascii() else None
    for attempt in job.attempts if job else ():
        for rank, part in enumerate(attempt.parts):
            if job and (part.handle, part.place, part.node) == (handle, Place.WORKER, worker.name):
                return job, ref_to(job, attempt, rank)
    return None


def _can_go_on(state: State, job: JobRecord, ref: AttemptRef) -> bool:
    """It was given up for its worker's silence, and nothing has happened to its job since."""
    attempt = job.attempts[-1]
    if job.status is not Status.PENDING or job.held or job.awaits or attempt.number != ref.number:
        return False
    part, holders = attempt.parts[0], state.scheduler.machines[ref.node].holders
    untouched = attempt.outcome is Outcome.LOST and not attempt.stopping and len(attempt.parts) == 1
    # It was fenced, but may have finished in time. If it was stopped, its keeper says so.
    if not (untouched and part.cut_off and holders.keys().isdisjoint(part.gpu_uuids)):
        return False
    # Other jobs may have been let into the quota that it left.
    slot = Slot(ref.node, part.gpu_uuids)
    within_caps = state.scheduler.within_caps(sched_job_of(job), (slot,))
    return within_caps and state.prerequisites.groups.has_room_for(job)


def _disown(state: State, job: JobRecord, ref: AttemptRef) -> None:
    """Once it is told to stop, its exit code says nothing, so no later return may adopt it."""
    part = job.attempts[ref.number - 1].parts[ref.rank]
    if part.cut_off and not job.ended:
        part.cut_off = False
        state.changes.changed_jobs[job.number] = job


def _adopt_back(state: State, job: JobRecord) -> None:
    attempt = job.attempts[-1]
    attempt.parts[0].counted_until, attempt.parts[0].cut_off = attempt.ended_at, False
    attempt.ended_at = attempt.outcome = attempt.detail = None
    job.move_to(Status.RUNNING)
    state.stop_waiting(job)
    cause = f"{attempt.nodes[0]} is back with attempt {attempt.number}"
    state.update(job, "adopted", SYSTEM, cause)


def _replicas_on(state: State, worker: Worker) -> Iterator[tuple[JobRecord, AttemptRef]]:
    for job in (state.jobs[job_id] for job_id in state.fleet.jobs_on(worker.name)):
        refs = live_refs(job, job.attempts[-1])
        yield from (
            (job, ref) for ref in refs if (ref.place, ref.node) == (Place.WORKER, worker.name)
        )


def _name_for(state: State, worker: Worker, wanted: str | None, busy: bool) -> str:
    """Attempts name their node, so it keeps its name while it has any."""
    if wanted in (None, worker.name) or busy:
        return worker.name
    if state.fleet.is_taken(name := check_handle("the worker's name", str(wanted))):
        raise Invalid(f"there is another node named {name}; choose another --name")
    return name


def _dismissal(worker: Worker) -> worker_protocol.Dismissed:
    why = (
        "this worker was removed"
        if worker.removed
        else "its job is done, and it is not --persistent"
    )
    return worker_protocol.Dismissed(why)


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
