"""Lets drafts into the queue."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.attempts import dispatch
from dibs.control.queues import closed_by
from dibs.control.specs import Draft
from dibs.control.state import State, ticket_for
from dibs.model.errors import Invalid, NotFound, Rejected
from dibs.model.job import Job, JobSpec
from dibs.model.people import PRIORITY_OF, Caller
from dibs.model.queue import Queue, lineage
from dibs.model.queue_rules import require_queue
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import Target
from dibs.model.settings import Settings
from dibs.model.text import listing, quote
from dibs.model.units import format_duration
from dibs.scheduler.changes import Enqueue, SetPaused
from dibs.scheduler.core import Scheduler

# Trying a job out copies the scheduler, with this much of its backlog.
_TRIAL_BACKLOG = 5000


class Idempotency(Struct, frozen=True):
    """A key that the client chose, and a digest of the request that it came with."""

    key: str
    digest: str


class Preview(Struct, frozen=True):
    """What would become of a job that was submitted now."""

    gpus: tuple[int, ...]
    position: int | None
    reason: Reason | None


def admit(
    state: State, caller: Caller, drafts: Sequence[Draft], once: Idempotency | None
) -> list[Job]:
    """All of them, or none."""
    if once and (earlier := find_repeated(state, caller, once, len(drafts))):
        return earlier
    for draft in {(d.spec.queue, d.spec.request): d for d in drafts}.values():
        _refuse_if_hopeless(state, caller, draft)
    drafts = [replace(draft, spec=_with_time_limit(state, draft.spec)) for draft in drafts]
    if drafts[0].no_wait:
        preview(state, caller, drafts[0])
    if _lifts_settling(state, caller):
        state.settling.lift(caller.id)
    jobs: list[Job] = []
    for draft in drafts:
        job = _new_job(state, caller, draft)
        if once and not jobs:
            job.idempotency_key, job.request_digest = once.key, once.digest
        state.changes.payloads[draft.payload_digest] = draft.payload
        cause = (
            f"as a retry of {draft.retry_of}" if draft.retry_of else f"to queue {job.spec.queue}"
        )
        state.add(job, caller.name, cause)
        jobs.append(job)
    if drafts[0].no_wait:
        dispatch(state)  # before a later submission in this turn can pass it
    return jobs


def preview(state: State, caller: Caller, draft: Draft) -> Preview:
    """Tries the job on a copy of the scheduler. Refuses it where a submission would be refused."""
    _refuse_if_hopeless(state, caller, draft)
    draft = replace(draft, spec=_with_time_limit(state, draft.spec))
    ticket = ticket_for(_new_job(state, caller, draft))
    paused = caller.id in state.settling.until and not _lifts_settling(state, caller)
    history = state.scheduler.history(_TRIAL_BACKLOG)
    trial = Scheduler.rebuilt_from([*history, SetPaused(caller.id, paused), Enqueue(ticket)])
    plan = trial.decide(state.now())
    for start in plan.starts:
        if start.job_id == ticket.id:
            index_of = {device.uuid: device.index for device in state.node.devices}
            return Preview(tuple(index_of[uuid] for uuid in start.placement[0].gpus), None, None)
    reason = trial.explain(ticket.id)
    if victims := [eviction.job_id for eviction in plan.evictions if eviction.for_job == ticket.id]:
        message = f"{listing(victims)} would have to be evicted first, and be given time to stop"
        reason = replace(reason, message=message)
    if draft.no_wait:
        raise Rejected(f"it cannot start now: {_with_remedy(reason)}")
    return Preview((), trial.backlog.position(ticket.id), reason)


def find_repeated(state: State, caller: Caller, once: Idempotency, count: int) -> list[Job]:
    """The jobs that the same request made before. The first of them carries the key."""
    uncommitted = (
        job
        for job in state.changes.new_jobs.values()
        if job.idempotency_key == once.key and job.user_id == caller.id
    )
    first = next(uncommitted, None)
    if first is None:
        with state.store.read() as reader:
            first_id = reader.submitted_with(caller.id, once.key)
        first = state.find(first_id) if first_id else None
    if first is None:
        return []
    if first.request_digest != once.digest:
        raise Invalid(f"this Idempotency-Key was used for a different request, job {first.id}")
    jobs = (state.find(state.job_id_for(first.number + nth)) for nth in range(count))
    return [job for job in jobs if job]


def _lifts_settling(state: State, caller: Caller) -> bool:
    """The wait after a cancel is there to protect jobs that were queued before it."""
    if caller.id not in state.settling.until or state.settings.cancel_settle_seconds is None:
        return True
    return not state.scheduler.backlog.has_jobs_of(caller.id)


def _refuse_if_hopeless(state: State, caller: Caller, draft: Draft) -> None:
    name = draft.spec.queue
    try:
        require_queue(state.queues, name)
    except NotFound as error:
        raise Rejected(str(error)) from None
    if children := state.scheduler.children_of(name):
        raise Rejected(
            f"only leaves hold jobs, and queue {quote(name)} is the parent of {listing(children)}"
        )
    if closed := closed_by(state.queues, name):
        raise Rejected(
            f"queue {quote(closed.name)} is closed; `dibs queue open {closed.name}` opens it"
        )
    reason = state.scheduler.why_never(ticket_for(_new_job(state, caller, draft)))
    # A worker may yet join.
    may_change = draft.spec.request.target is Target.WORKER
    if reason and (reason.code is ReasonCode.CAPABILITY or not may_change):
        raise Rejected(f"it can never run here: {_with_remedy(reason)}")


def _with_time_limit(state: State, spec: JobSpec) -> JobSpec:
    """The nearest queue that states a limit decides, and else the settings."""
    sources: list[Queue | Settings] = [*lineage(state.queues, spec.queue), state.settings]
    default = next(filter(None, (source.default_time_limit for source in sources)), None)
    most = next(filter(None, (source.max_time_limit for source in sources)), None)
    if spec.time_limit and most and spec.time_limit > most:
        raise Rejected(
            f"the time limit of {format_duration(spec.time_limit)} is above the max_time_limit of "
            f"queue {quote(spec.queue)}, {format_duration(most)}"
        )
    if spec.time_limit or not (default or most):
        return spec
    return replace(spec, time_limit=min(filter(None, (default, most))))


def _with_remedy(reason: Reason) -> str:
    return f"{reason.message}; to start it: {reason.remedy}" if reason.remedy else reason.message


def _new_job(state: State, caller: Caller, draft: Draft) -> Job:
    number = state.last_number + 1
    return Job(
        number=number,
        id=state.job_id_for(number),
        user_id=caller.id,
        user=caller.name,
        spec=draft.spec,
        payload_digest=draft.payload_digest,
        queued_at=state.clock.wall(),
        priority=PRIORITY_OF[caller.level],
        priority_override=draft.priority_override,
        max_attempts=state.settings.max_attempts,
        waiting_since=state.now(),
        retry_of=draft.retry_of,
    )
