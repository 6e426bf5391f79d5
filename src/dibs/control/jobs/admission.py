"""Admission: turns drafts into queued jobs, or previews what would become of them."""

from collections.abc import Sequence
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting import bookings
from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import advance_bookings, dependencies
from dibs.control.execution.dispatch import dispatch
from dibs.control.jobs import admission_checks, approvals
from dibs.control.jobs.admission_checks import Screening
from dibs.control.jobs.approvals import ASKED_FOR, NOT_APPROVED_BEFORE
from dibs.control.jobs.staging import Overtaken, Prepared, SliceReader, SliceWriter
from dibs.control.permissions import require_submitter
from dibs.control.policy import approval_rules
from dibs.control.policy.redaction import Redactor
from dibs.control.state.bulk.changes import Underway
from dibs.control.state.bulk.steps import (
    Steps,
    at_once,
    is_large,
    map_in_steps,
    pause_if_large,
    slices_of,
)
from dibs.control.state.job_errors import blaming, plain_spec
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalNeed, ApprovalReason, Demand, describe_demands
from dibs.model.bulk_changes import AdmitEach, ScreenedJob, Slice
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

    def stored(self, count: int) -> tuple[str, str]:
        """Returns the `idempotency_key` and the `request_digest` of the first of so many jobs."""
        return self.key, f"{self.digest} {count}"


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
    more: range = range(0)  # the numbers of those past the first slice, which `with_all` fetches


def admit(
    state: State,
    caller: User,
    drafts: Sequence[JobDraft],
    idempotency: Idempotency | None,
    owner_id: int | None = None,
) -> Admitted:
    """Queues a job for each draft in this turn, or refuses them all.

    The jobs are the caller's, unless an admin retries someone else's and gives `owner_id`.
    """
    owner = state.directory.user(owner_id or caller.id)
    if idempotency and (earlier := find_repeated(state, owner, idempotency)):
        return earlier
    jobs, screening = at_once(_screen(state, owner, drafts, state.last_number + 1))
    whys_never = _set_awaits(state, jobs, drafts)
    booked, warnings = advance_bookings.plan(state, jobs), screening.warnings
    if drafts[0].no_wait:
        at_once(preview(state, owner, drafts))
    dependencies.share_awaits(state, jobs)
    _note_submission(state, caller, owner, jobs[0], len(jobs))
    if idempotency:
        jobs[0].idempotency_key, jobs[0].request_digest = idempotency.stored(len(jobs))
    for job, draft, need, why_never in zip(jobs, drafts, screening.needs, whys_never, strict=True):
        state.changes.payloads[draft.payload_digest] = draft.payload
        _add(state, caller.name, job, need, why_never)
        if job.id in booked:
            warnings += advance_bookings.keep(state, job, booked[job.id])
    if drafts[0].no_wait:
        dispatch(state)  # before a later submission in this turn can pass it
    return Admitted(jobs, warnings)


def fits_one_turn(drafts: Sequence[JobDraft]) -> bool:
    """Whether the drafts are for `admit`. A booking's cards must be taken as they are found."""
    return not is_large(len(drafts)) or any(draft.spec.booking for draft in drafts)


def prepare(
    state: StateView,
    caller: User,
    drafts: Sequence[JobDraft],
    idempotency: Idempotency | None,
    owner_id: int | None = None,
) -> Steps[Prepared[Admitted]]:
    """Does what `admit` does, as a bulk change."""
    owner, count = state.directory.user(owner_id or caller.id), len(drafts)
    if idempotency and (earlier := find_repeated(state, owner, idempotency)):
        return Prepared(lambda *_: earlier)
    within_limits = approval_rules.within_daily_limits(state, owner, count)
    jobs, screening = yield from _screen(state, owner, drafts, _unused_number(count))
    slice_writer = SliceWriter(drafts)

    def commit(state: State, change_id: int) -> Admitted:
        if idempotency and (earlier := find_repeated(state, owner, idempotency)):
            return earlier
        require_submitter(state.directory.user(owner.id), state.settings)
        admission_checks.confirm(state, owner.id, screening)
        if approval_rules.within_daily_limits(state, owner, count) < within_limits:
            raise Overtaken("the number of today's jobs")
        if drafts[0].no_wait:
            at_once(preview(state, owner, drafts))
        for stated in slice_writer.dependencies():
            awaits = dependencies.evaluate(state, *stated).awaits
            dependencies.refuse_circle(state, jobs[:1] if drafts[0].group_id else [], awaits)
        action = _admission_of(state, caller, owner, drafts[0], state.last_number + 1)
        if idempotency:
            key, digest = idempotency.stored(count)
            action = replace(action, idempotency_key=key, request_digest=digest)
        numbers = range(action.first_number, action.first_number + count)
        state.last_number = state.remember("last_job_number", numbers[-1])
        change = slice_writer.change(action, action.group_id, screening.added)
        underway = state.bulk.begin(change_id, change, ())
        if rejoined := drafts[0].group_id:
            state.bulk.resizes[rejoined] += 1
        elif action.group_id:
            state.census.tallies.start(action.group_id)
        _note_submission(state, caller, owner, _new_job(state, action, 0, drafts[0]), count)
        with state.bulk.next_slice(underway) as part:
            added = add_slice(state, underway, action, part)
        state.bulk.withhold_newcomers(underway, [job.id for job in added])
        if drafts[0].no_wait:
            dispatch(state)
        return Admitted(added, screening.warnings, numbers[len(added) :])

    return Prepared(commit, slice_writer.slices(jobs, screening.needs, are_new=True))


def add_slice(state: State, underway: Underway, action: AdmitEach, part: Slice) -> list[JobRecord]:
    slice_reader, added = SliceReader(state, underway, part), []
    for nth, screened in enumerate(part.screened, part.offset):
        added.append(job := _new_job(state, action, nth, screened))
        if job.id in state.blamed:  # it is added only to be failed
            job.spec, job.payload_digest = plain_spec(job), ""
            _add(state, action.actor, job, None, None)
            continue
        with blaming(job.id, "submit"):
            job.spec, outlook = slice_reader.spec(screened), slice_reader.outlook(screened)
            job.awaits, job.awaits_list = outlook.awaits, outlook.awaits_list
            _add(state, action.actor, job, screened.need, outlook.why_never)
    return added


def with_all(state: StateView, admitted: Admitted) -> Steps[Admitted]:
    """Fetches the rest of a large submission's jobs, which must all have been added."""
    jobs = list(admitted.jobs)
    for numbers in slices_of(admitted.more):
        yield
        jobs += _numbered(state, numbers)
    return Admitted(jobs, admitted.warnings)


def _add(
    state: State, actor: str, job: JobRecord, need: ApprovalNeed | None, why_never: str | None
) -> None:
    if need:
        approvals.open_request(state, job, need, approvals.change_by_retry(job))
    cause = f"as a retry of {job.retry_of}" if job.retry_of else f"to queue {job.spec.queue}"
    state.add(job, actor, f"{cause}, held" if job.held else cause)
    if need:
        state.record(job, "blocked", SYSTEM, need.reason)
    else:
        state.note_admitted(job)
    if why_never:
        dependencies.give_up(state, job, why_never)


def _note_submission(state: State, caller: User, owner: User, first: JobRecord, count: int) -> None:
    if _lifts_cancel_pause(state, owner):
        state.cancel_pause.lift(owner.id)
    state.changes.submissions.append((owner.id, state.clock.wall(), count))
    if owner.id != caller.id:
        state.audit(caller, "job.retry", f"job {first.retry_of}", f"as {first.id}, of {owner.name}")


def preview(state: StateView, owner: User, drafts: Sequence[JobDraft]) -> Steps[Preview]:
    """Tries the first draft on a copy of the scheduler. Refuses what `admit` would refuse."""
    draft = drafts[0]
    jobs, screening = yield from _screen(state, owner, drafts, _unused_number(len(drafts)))
    needy = list(compress(jobs, screening.needs))
    demands = yield from map_in_steps(needy, lambda job: Demand.of(job.spec))
    action = _admission_of(state, owner, owner, draft, state.last_number + 1)
    job, need = _new_job(state, action, 0, replace(draft, spec=jobs[0].spec)), screening.needs[0]
    if why_never := _set_awaits(state, [job], [draft])[0]:
        raise Rejected(f"it would be cancelled, since {why_never}")
    advance_bookings.plan(state, [job])
    if need:
        asked = describe_demands(demands)
        found = Preview(
            (), None, approvals.why_blocked(need.reason, need.approver_level, asked, None)
        )
    elif blocker := state.prerequisites.blocker(job):
        found = Preview((), None, blocker)
    else:
        found = _trial_decision(state, owner, state.fleet.restrict(job, sched_job_of(job)))
    reason = bookings.reworded(job.spec, found.reason)
    found = replace(found, reason=Redactor(state, owner).reason(reason))
    if draft.no_wait and found.reason:
        raise Rejected(f"it cannot start now: {admission_checks.with_remedy(found.reason)}")
    cost = sum(job.spec.estimated_cost for job in jobs)
    return replace(found, estimated_cost=cost, warnings=tuple(screening.warnings), count=len(jobs))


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
    history = state.scheduler.short_history(_TRIAL_BACKLOG)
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
    return Preview((), state.scheduler.position_for(sched_job), reason)


def _screen(
    state: StateView, owner: User, drafts: Sequence[JobDraft], number: int
) -> Steps[tuple[list[JobRecord], Screening]]:
    """Checks the drafts. Returns their jobs, which are numbered from `number` on."""
    require_submitter(owner, state.settings)
    if drafts[0].retry_of:
        yield from _refuse_second_retry(state, drafts)
    action, every = _admission_of(state, owner, owner, drafts[0], number), range(len(drafts))
    jobs = yield from map_in_steps(every, lambda nth: _new_job(state, action, nth, drafts[nth]))
    daily = yield from approval_rules.daily_limit_grounds(state, owner, jobs, new=len(jobs))

    def grounds_of(nth: int) -> tuple[ApprovalReason, ...]:
        draft, own = drafts[nth], daily[nth]
        if draft.earlier_request:
            spec = admission_checks.with_time_limit(state, draft.spec)
            own += tuple(approvals.grounds_if_outgrown(state, draft.earlier_request, spec))
        if draft.wants_approval:
            own += (NOT_APPROVED_BEFORE if draft.retry_of else ASKED_FOR,)
        return own

    grounds = yield from map_in_steps(every, grounds_of)
    return jobs, (yield from admission_checks.screen(state, owner, jobs, grounds))


def _unused_number(count: int) -> int:
    """Returns where to number jobs from while they are checked, so that none has another's id."""
    return -count - 2


def _refuse_second_retry(state: StateView, drafts: Sequence[JobDraft]) -> Steps[None]:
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
    if drafts[0].group_id:
        for part in slices_of(drafts):
            ids = [str(draft.retry_of) for draft in part]
            with state.store.read() as reader:
                retries = history.retries_of(reader, ids)
            retries |= {str(job.retry_of): job.id for job in state.changes.new_jobs.values()}
            if old := next((each for each in ids if each in retries), None):
                raise WrongState(f"job {old} has been retried already, as {retries[old]}")
            yield from pause_if_large(len(drafts))


def find_repeated(state: StateView, caller: User, idempotency: Idempotency) -> Admitted | None:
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
        return None
    digest, _, count = (first.request_digest or "").partition(" ")
    if digest != idempotency.digest:
        raise Invalid(f"this Idempotency-Key was used for a different request, job {first.id}")
    numbers = range(first.number, first.number + int(count or 1))
    head = next(slices_of(numbers))
    return Admitted(_numbered(state, head), more=numbers[len(head) :])


def _numbered(state: StateView, numbers: Sequence[int]) -> list[JobRecord | JobSummary]:
    """Returns the jobs that have these consecutive numbers, kept or deleted."""
    known = (state.jobs.get(state.job_id_for(n)) or state.changes.new_jobs.get(n) for n in numbers)
    found: dict[int, JobRecord | JobSummary] = {job.number: job for job in known if job}
    if missing := [number for number in numbers if number not in found]:
        with state.store.read() as reader:
            found |= {job.number: job for job in reader.numbered(missing)}
            found |= {job.number: job for job in history.deleted_among(reader, numbers)}
    return [found[number] for number in numbers if number in found]


def _lifts_cancel_pause(state: StateView, caller: User) -> bool:
    """Whether a submission ends its owner's pause, which only protects jobs queued before it."""
    if not state.is_paused(caller.id) or state.settings.cancel_settle_seconds is None:
        return True
    return not state.scheduler.has_waiting_jobs_of(caller.id)


def _admission_of(
    state: StateView, caller: User, owner: User, first: JobDraft, number: int
) -> AdmitEach:
    """Returns what a submission's jobs share. A new group takes `number`, and its jobs the next."""
    group_id, group_number = first.group_id, None
    if group_id:
        with state.store.read() as reader:
            member = history.group_member(reader, group_id, JobFilter())
        group_number = member.group_number if member else None
    elif first.spec.point:
        group_number, number = number, number + 1
        group_id = GROUP_PREFIX + state.job_id_for(number)
    return AdmitEach(
        actor=caller.name,
        user_id=owner.id,
        user=owner.name,
        team=owner.team,
        priority=PRIORITY_OF[owner.level],
        max_attempts=state.settings.max_attempts,
        queued_at=state.clock.wall(),  # one time for all, which shows that they came together
        first_number=number,
        group_id=group_id,
        group_number=group_number,
    )


def _new_job(
    state: StateView, admission: AdmitEach, nth: int, draft: JobDraft | ScreenedJob
) -> JobRecord:
    number, point = admission.first_number + nth, draft.spec.point
    return JobRecord(
        number=number,
        id=state.job_id_for(number),
        user_id=admission.user_id,
        user=admission.user,
        team=admission.team,
        spec=draft.spec,
        payload_digest=draft.payload_digest,
        queued_at=admission.queued_at,
        priority=admission.priority,
        priority_override=draft.priority_override,
        # A lost booking is not run again, since nobody would know which GPUs it then held.
        max_attempts=1 if draft.spec.booking else admission.max_attempts,
        waiting_since=state.now(),
        held=draft.hold,
        retry_of=draft.retry_of,
        idempotency_key=None if nth else admission.idempotency_key,
        request_digest=None if nth else admission.request_digest,
        group_id=admission.group_id,
        group_number=admission.group_number,
        array_index=point.array_index if point and admission.group_number else None,
    )
