"""Lets drafts into the queue."""

from collections.abc import Sequence

from msgspec import Struct

from dibs.control.attempts import dispatch
from dibs.control.specs import Draft
from dibs.control.state import State, ticket_for
from dibs.model.errors import Invalid, Rejected
from dibs.model.job import Job
from dibs.model.people import PRIORITY_OF, Caller
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import Request, Target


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
    for request in dict.fromkeys(draft.spec.request for draft in drafts):
        _refuse_if_hopeless(state, request)
    # The wait after a cancel protects jobs that were queued before it.
    if _lifts_settling(state, caller):
        state.settling.lift(caller.id)
    if any(draft.no_wait for draft in drafts):
        dispatch(state)  # so that it takes nothing which an earlier job is about to get
        if reason := state.scheduler.explain(ticket_for(_new_job(state, caller, drafts[0]))):
            raise Rejected(f"it cannot start now: {_with_remedy(reason)}")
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
    _refuse_if_hopeless(state, draft.spec.request)
    ticket = ticket_for(_new_job(state, caller, draft))
    reason = state.scheduler.explain(ticket)
    if reason and reason.code is ReasonCode.CANCEL_SETTLE and _lifts_settling(state, caller):
        reason = None
    if reason is None:
        placement = state.scheduler.place(ticket.request)
        index_of = {device.uuid: device.index for device in state.node.devices}
        return Preview(tuple(index_of[u] for u in placement.gpus) if placement else (), None, None)
    if draft.no_wait:
        raise Rejected(f"it cannot start now: {_with_remedy(reason)}")
    return Preview((), state.scheduler.backlog.position_of_newcomer(ticket), reason)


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
    if state.settings.cancel_settle_seconds is None:
        return True
    return not state.scheduler.backlog.has_jobs_of(caller.id)


def _refuse_if_hopeless(state: State, request: Request) -> None:
    if request.target is not Target.WORKER and (reason := state.scheduler.why_never(request)):
        raise Rejected(f"it can never run here: {_with_remedy(reason)}")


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
