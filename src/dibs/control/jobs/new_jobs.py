"""Makes the jobs of a submission from its drafts, and checks them, before any is queued."""

from collections.abc import Sequence

from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import dependencies
from dibs.control.execution.dependencies import Awaited
from dibs.control.jobs import admission_checks, approvals
from dibs.control.jobs.admission_checks import Screening
from dibs.control.jobs.approvals import ASKED_FOR, NOT_APPROVED_BEFORE
from dibs.control.permissions import require_submitter
from dibs.control.policy import approval_rules
from dibs.control.state.bulk.steps import (
    Steps,
    map_in_steps,
    pause_if_large,
    slices_of,
)
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalReason
from dibs.model.bulk_changes import AdmitEach, ScreenedJob
from dibs.model.errors import Outdated, WrongState
from dibs.model.job import GROUP_PREFIX, JobFilter, JobRecord
from dibs.model.people import PRIORITY_OF, User
from dibs.store import history


def screen_drafts(
    state: StateView, owner: User, drafts: Sequence[JobDraft], number: int
) -> Steps[tuple[list[JobRecord], Screening]]:
    """Checks the drafts. Returns their jobs, which are numbered from `number` on."""
    require_submitter(owner, state.settings)
    if drafts[0].retry_of:
        yield from _refuse_second_retry(state, drafts)
    action, every = admission_of(state, owner, owner, drafts[0], number), range(len(drafts))
    jobs = yield from map_in_steps(every, lambda nth: new_job(state, action, nth, drafts[nth]))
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


def set_awaits(
    state: StateView, jobs: Sequence[JobRecord], drafts: Sequence[JobDraft]
) -> Steps[list[str | None]]:
    """Sets what each job awaits. Returns for each why it can never start, if it cannot."""
    # A sweep's drafts hold the same tuples, which are long to hash once for each job.
    by_identity: dict[tuple[int, int], Awaited] = {}
    by_value: dict[object, Awaited] = {}

    def set_one(nth: int) -> str | None:
        after, unmet = stated = drafts[nth].spec.after, drafts[nth].unmet
        if (awaited := by_identity.get(case := (id(after), id(unmet)))) is None:
            awaited = by_value.get(stated) or dependencies.evaluate(state, after, unmet)
            by_identity[case] = by_value[stated] = awaited
        jobs[nth].awaits = awaited.awaits
        return awaited.why_never

    return map_in_steps(range(len(jobs)), set_one)


def unused_number(count: int) -> int:
    """Returns where to number jobs from while they are checked, so that none has another's id."""
    return -count - 2


def admission_of(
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


def new_job(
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


def lifts_cancel_pause(state: StateView, caller: User) -> bool:
    """Whether a submission ends its owner's pause, which only protects jobs queued before it."""
    if not state.is_paused(caller.id) or state.settings.cancel_settle_seconds is None:
        return True
    return not state.scheduler.has_waiting_jobs_of(caller.id)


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
