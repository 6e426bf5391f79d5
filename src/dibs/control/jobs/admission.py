"""Admission: turns drafts into queued jobs, or previews what would become of them."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting import bookings
from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import advance_bookings, dependencies
from dibs.control.execution.dispatch import dispatch
from dibs.control.jobs import admission_checks, approvals
from dibs.control.jobs.approvals import ASKED_FOR, NOT_APPROVED_BEFORE, ApprovalNeed
from dibs.control.permissions import require_submitter
from dibs.control.policy import approval_rules
from dibs.control.policy.redaction import Redactor
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.approvals import Demand, describe_demands
from dibs.model.errors import Invalid, Outdated, Rejected, WrongState
from dibs.model.job import GROUP_PREFIX, SYSTEM, JobFilter, JobRecord
from dibs.model.people import PRIORITY_OF, User
from dibs.model.reasons import Reason
from dibs.model.summary import JobSummary
from dibs.model.text import listing
from dibs.model.units import as_number
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Enqueue, SchedJob, SetPaused
from dibs.store import history

# A preview copies the scheduler, with at most this many of its waiting jobs.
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
    estimated_cost: float = 0.0
    warnings: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    count: int = 1
    gpu_fraction: float | None = None


class Admitted(Struct, frozen=True):
    """The jobs that a submission made, and warnings for the submitter."""

    jobs: Sequence[JobRecord | JobSummary]  # a repeated request's jobs may have been deleted
    warnings: list[str] = []


def admit(
    state: State,
    caller: User,
    drafts: Sequence[JobDraft],
    idempotency: Idempotency | None,
    owner_id: int | None = None,
) -> Admitted:
    """Queues a job for each draft, or refuses them all.

    The jobs are the caller's, unless an admin retries someone else's and gives `owner_id`.
    """
    owner = state.directory.user(owner_id or caller.id)
    if idempotency and (earlier := find_repeated(state, owner, idempotency)):
        return Admitted(earlier)
    jobs, needs, warnings = _screen(state, owner, drafts)
    whys_never = _set_awaits(state, jobs, drafts)
    booked = advance_bookings.plan(state, jobs)
    if drafts[0].no_wait:
        preview(state, owner, drafts)
    dependencies.share_awaits(state, jobs)
    if _lifts_cancel_pause(state, owner):
        state.cancel_pause.lift(owner.id)
    if idempotency:
        jobs[0].idempotency_key = idempotency.key
        jobs[0].request_digest = f"{idempotency.digest} {len(jobs)}"
    for job, draft, need, why_never in zip(jobs, drafts, needs, whys_never, strict=True):
        state.changes.payloads[draft.payload_digest] = draft.payload
        if need:
            approvals.open_request(state, job, need, approvals.change_by_retry(job))
        cause = f"as a retry of {job.retry_of}" if job.retry_of else f"to queue {job.spec.queue}"
        state.add(job, caller.name, f"{cause}, held" if job.held else cause)
        if need:
            state.record(job, "blocked", SYSTEM, need.reason)
        else:
            state.note_admitted(job)
        if why_never:
            dependencies.give_up(state, job, why_never)
        if job.id in booked:
            warnings += advance_bookings.keep(state, job, booked[job.id])
    state.changes.submissions.append((owner.id, state.clock.wall(), len(jobs)))
    if owner.id != caller.id:
        detail = f"as {jobs[0].id}, of {owner.name}"
        state.audit(caller, "job.retry", f"job {jobs[0].retry_of}", detail)
    if drafts[0].no_wait:
        dispatch(state)  # before a later submission in this turn can pass it
    return Admitted(jobs, warnings)


def preview(state: StateView, owner: User, drafts: Sequence[JobDraft]) -> Preview:
    """Tries the first draft on a copy of the scheduler. Refuses what `admit` would refuse."""
    draft = drafts[0]
    jobs, needs, warnings = _screen(state, owner, drafts)
    job, need = jobs[0], needs[0]
    if why_never := _set_awaits(state, [job], [draft])[0]:
        raise Rejected(f"it would be cancelled, since {why_never}")
    advance_bookings.plan(state, [job])
    if need:
        needy = [Demand.of(each.spec) for each, own in zip(jobs, needs, strict=True) if own]
        why = approvals.why_blocked(need.reason, need.approver_level, describe_demands(needy), None)
        found = Preview((), None, why)
    elif blocker := state.prerequisites.blocker(job):
        found = Preview((), None, blocker)
    else:
        found = _trial_decision(state, owner, state.fleet.restrict(job, sched_job_of(job)))
    reason = bookings.reworded(job.spec, found.reason)
    found = replace(found, reason=Redactor(state, owner).reason(reason))
    if draft.no_wait and found.reason:
        raise Rejected(f"it cannot start now: {admission_checks.with_remedy(found.reason)}")
    cost = sum(job.spec.estimated_cost for job in jobs)
    return replace(found, estimated_cost=cost, warnings=tuple(warnings), count=len(jobs))


def _set_awaits(
    state: StateView, jobs: Sequence[JobRecord], drafts: Sequence[JobDraft]
) -> list[str | None]:
    """Sets what each job awaits. Returns for each why it can never start, if it cannot."""
    # A sweep's drafts hold the same tuples, which are long to hash once for each job.
    cases = [(id(draft.spec.after), id(draft.unmet)) for draft in drafts]
    stated = {case: (d.spec.after, d.unmet) for case, d in zip(cases, drafts, strict=True)}
    evaluated = {each: dependencies.evaluate(state, *each) for each in set(stated.values())}
    awaited = {case: evaluated[each] for case, each in stated.items()}
    if jobs[0].retry_of:
        for each in evaluated.values():
            dependencies.refuse_circle(state, jobs, each.awaits)
    for job, case in zip(jobs, cases, strict=True):
        job.awaits = awaited[case].awaits
    return [awaited[case].why_never for case in cases]


def _trial_decision(state: StateView, owner: User, sched_job: SchedJob) -> Preview:
    paused = state.is_paused(owner.id) and not _lifts_cancel_pause(state, owner)
    history = state.scheduler.history(_TRIAL_BACKLOG)
    trial = Scheduler.rebuilt_from([*history, SetPaused(owner.id, paused), Enqueue(sched_job)])
    plan = trial.decide(state.now())
    for start in plan.starts:
        if start.job_id == sched_job.id:
            index = {d.uuid: d.index for s in start.placement for d in trial.nodes[s.node].devices}
            gpus = tuple(index[uuid] for slot in start.placement for uuid in slot.gpus)
            nodes = tuple(slot.node for slot in start.placement)
            fraction = as_number(start.placement[0].amount) if gpus else None
            return Preview(gpus, None, None, nodes=nodes, gpu_fraction=fraction)
    reason = trial.explain(sched_job.id)
    if victims := [each.job_id for each in plan.evictions if each.for_job == sched_job.id]:
        message = f"{listing(victims)} would have to be evicted first, and be given time to stop"
        reason = replace(reason, message=message)
    return Preview((), trial.position(sched_job.id), reason)


def _screen(
    state: StateView, owner: User, drafts: Sequence[JobDraft]
) -> tuple[list[JobRecord], list[ApprovalNeed | None], list[str]]:
    """Checks the drafts. Returns their jobs, the approval that each needs, and warnings."""
    require_submitter(owner, state.settings)
    _refuse_second_retry(state, drafts)
    jobs = _new_jobs(state, owner, drafts)
    grounds = approval_rules.daily_limit_grounds(state, owner, jobs, new=len(jobs))
    for draft, own in zip(drafts, grounds, strict=True):
        if draft.earlier_request:
            spec = admission_checks.with_time_limit(state, draft.spec)
            own += approvals.grounds_if_outgrown(state, draft.earlier_request, spec)
        if draft.wants_approval:
            own.append(NOT_APPROVED_BEFORE if draft.retry_of else ASKED_FOR)
    return jobs, *admission_checks.screen(state, owner, jobs, grounds)


def _refuse_second_retry(state: StateView, drafts: Sequence[JobDraft]) -> None:
    """Refuses to retry a group's job twice, since a retry takes its job's place in the group.

    Any other job is refused only if the request asks for that.
    """
    if drafts[0].is_only_retry and (job_id := drafts[0].retry_of) and not drafts[0].group_id:
        with state.store.read() as reader:
            stored = history.newest_retry(reader, job_id)
        uncommitted = (job for job in state.changes.new_jobs.values() if job.retry_of == job_id)
        if earlier := next(uncommitted, stored):
            raise Outdated(
                f"job {job_id} has been retried already, as {earlier.id} ({earlier.status})"
            )
    if group_id := drafts[0].group_id:
        with state.store.read() as reader:
            retries = {old: new for new, (_, old) in reader.members(group_id).items()}
        retries |= {job.retry_of: job.id for job in state.changes.new_jobs.values()}
        if old := next((draft.retry_of for draft in drafts if draft.retry_of in retries), None):
            raise WrongState(f"job {old} has been retried already, as {retries[old]}")


def find_repeated(
    state: StateView, caller: User, idempotency: Idempotency
) -> list[JobRecord | JobSummary]:
    """Returns the jobs that an earlier request with this idempotency key made, if any.

    Only the first of them carries the key, with the request's digest and the number of jobs.
    """
    own = (job for job in state.changes.new_jobs.values() if job.user_id == caller.id)
    uncommitted = (job for job in own if job.idempotency_key == idempotency.key)
    first: JobRecord | JobSummary | None = next(uncommitted, None)
    if first is None and (first_id := state.store.submitted_with(caller.id, idempotency.key)):
        with state.store.read() as reader:
            first = history.job(reader, first_id)
    if first is None:
        return []
    digest, _, count = (first.request_digest or "").partition(" ")
    if digest != idempotency.digest:
        raise Invalid(f"this Idempotency-Key was used for a different request, job {first.id}")
    numbers = range(first.number, first.number + int(count or 1))
    with state.store.read() as reader:
        stored: list[JobRecord | JobSummary] = [
            *reader.jobs(JobFilter(number_below=numbers.stop), len(numbers)),
            *history.deleted_among(reader, numbers),
        ]
    found = {job.number: job for job in stored} | dict(state.changes.new_jobs)
    return [found[number] for number in numbers if number in found]


def _lifts_cancel_pause(state: StateView, caller: User) -> bool:
    """Whether a submission ends its owner's pause, which only protects jobs queued before it."""
    if not state.is_paused(caller.id) or state.settings.cancel_settle_seconds is None:
        return True
    return not state.scheduler.has_waiting_jobs_of(caller.id)


def _new_jobs(state: StateView, owner: User, drafts: Sequence[JobDraft]) -> list[JobRecord]:
    """Numbers the drafts. A new group takes the number before those of its jobs."""
    first, group_id, group_number = state.last_number + 1, drafts[0].group_id, None
    if group_id:
        with state.store.read() as reader:
            member = history.group_member(reader, group_id, JobFilter())
        group_number = member.group_number if member else None
    elif drafts[0].spec.point:
        group_number, first = first, first + 1
        group_id = GROUP_PREFIX + state.job_id_for(first)
    now = state.clock.wall()  # one time for all, which shows that they came together
    return [
        _new_job(state, owner, draft, number, group_id, group_number, now)
        for number, draft in enumerate(drafts, first)
    ]


def _new_job(
    state: StateView,
    owner: User,
    draft: JobDraft,
    number: int,
    group_id: str | None,
    group_number: int | None,
    now: float,
) -> JobRecord:
    point = draft.spec.point
    return JobRecord(
        number=number,
        id=state.job_id_for(number),
        user_id=owner.id,
        user=owner.name,
        team=owner.team,
        spec=draft.spec,
        payload_digest=draft.payload_digest,
        queued_at=now,
        priority=PRIORITY_OF[owner.level],
        priority_override=draft.priority_override,
        # A lost booking is not run again, since nobody would know which GPUs it then held.
        max_attempts=1 if draft.spec.booking else state.settings.max_attempts,
        waiting_since=state.now(),
        held=draft.hold,
        retry_of=draft.retry_of,
        group_id=group_id,
        group_number=group_number,
        array_index=point.array_index if point and group_number else None,
    )
