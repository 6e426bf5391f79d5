"""Requests for approval: opening them, and approving, rejecting or expiring them."""

import shlex
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.execution.attempts import finish
from dibs.control.jobs.actions import require
from dibs.control.permissions import require_role
from dibs.control.policy import approval_rules, budgets
from dibs.control.state.bulk import steps
from dibs.control.state.bulk.steps import Steps, at_once
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.approvals import (
    EXPIRY_SECONDS,
    Approval,
    ApprovalChange,
    ApprovalNeed,
    ApprovalReason,
    ApprovalStatus,
    Demand,
    RuleCondition,
    describe_demands,
    total_of,
)
from dibs.model.errors import Forbidden, Invalid, NotFound, Rejected, WrongState
from dibs.model.job import SYSTEM, JobRecord, JobSpec
from dibs.model.job_numbers import EXACT, read_number
from dibs.model.people import Level, User
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import quote

ASKED_FOR = ApprovalReason("its submitter asked")
NOT_APPROVED_BEFORE = ApprovalReason("a job that it retries was not approved")
_OUTGROWN = "it asks for more than was approved"

_LONGEST_NOTE = 2000
_LONGEST_COMMAND = 80
_MOST_EDITS_NAMED = 8


class Question(Struct, frozen=True):
    """What an approver is asked: one job's open request, or all those of a sweep."""

    newest_id: int
    reference: str  # what `dibs approval approve` takes, to approve this and nothing newer
    jobs: int
    gpu_hours: float  # infinite if one has no time limit
    usd: float
    summary: str
    change: ApprovalChange | None


def with_grounds(
    state: StateView, need: ApprovalNeed | None, grounds: Iterable[ApprovalReason]
) -> ApprovalNeed | None:
    """Returns `need` with these grounds added. The strictest rule decides who may approve."""
    if not (grounds := tuple(dict.fromkeys(grounds))):
        return need
    needs = [ApprovalNeed(each.reason, state.rules.get(str(each.rule_id))) for each in grounds]
    needs = [need, *needs] if need else needs
    rules = (each.rule for each in needs if each.rule)
    rule = min(rules, key=approval_rules.trying_order, default=None)
    reason = next(each.reason for each in needs if each.rule == rule)
    if need and need.reason != reason:  # a budget's shortfall, say
        reason += f"; {need.reason}"
    return ApprovalNeed(reason, rule, grounds)


def grounds_of(state: StateView, job: JobRecord) -> list[ApprovalReason]:
    """Returns the grounds of the job's request that still hold, which no edit can remove.

    A ground lapses only when its rule is deleted or turned off.
    """
    if job.approval_id is None:
        return []
    in_force = {None, *(rule.id for rule in state.rules.values() if rule.is_active)}
    return [each for each in find(state, job.approval_id).grounds if each.rule_id in in_force]


def grounds_if_outgrown(
    state: StateView, approval_id: int | None, spec: JobSpec
) -> list[ApprovalReason]:
    """Returns a reason for approval if `spec` is larger than the job's request approved.

    This covers the two approvals that nothing else would ask for again: that of a job whose
    submitter asked for one, and that of its owner's first job.
    """
    request = find(state, approval_id) if approval_id else None
    if request is None or request.status is not ApprovalStatus.APPROVED:
        return []
    if request.demand and not Demand.of(spec).exceeds(request.demand):
        return []
    rule = state.rules.get(str(request.rule_id))
    if rule and rule.is_active and rule.condition is RuleCondition.FIRST_JOB:
        return [ApprovalReason(_OUTGROWN, rule.id)]
    return [ApprovalReason(_OUTGROWN)] if any(g.rule_id is None for g in request.grounds) else []


def change_by_edit(state: StateView, job: JobRecord, edit: str) -> ApprovalChange:
    """Describes an edit that the job is about to get, with any others that await approval."""
    request = state.approvals.get(job.approval_id or 0)
    before = (request and request.change) or ApprovalChange(Demand.of(job.spec), ())
    return ApprovalChange(before.was, (*before.edits, f"edited: {edit}")[-_MOST_EDITS_NAMED:])


def change_by_retry(job: JobRecord) -> ApprovalChange | None:
    """Describes how a retry changes its sweep, which an approver may have read already."""
    if job.group_id and job.retry_of:
        return ApprovalChange(None, (f"job {job.retry_of} was retried as {job.id}",))
    return None


def open_request(
    state: State, job: JobRecord, need: ApprovalNeed, change: ApprovalChange | None
) -> None:
    """Blocks a job behind a new request for approval.

    The job must be about to be added, or have been withdrawn for an edit.
    """
    spec = job.spec
    approval = Approval(
        id=state.next_id("approval"),
        job_id=job.id,
        user_id=job.user_id,
        user=job.user,
        reason=need.reason,
        rule_id=need.rule.id if need.rule else None,
        approver_level=need.approver_level,
        provider=spec.provider,
        config_name=spec.config.name if spec.config else None,
        estimated_cost=spec.estimated_cost,
        hardware_type=spec.cloud.profile if spec.cloud else spec.request.gpu_model,
        summary=_summary(job),
        demand=Demand.of(spec),
        change=change,
        group_id=job.group_id,
        grounds=need.grounds,
        created_at=state.clock.wall(),
        expires_steady=state.now() + EXPIRY_SECONDS,
    )
    state.note_approval(approval)
    job.status, job.approval_id, job.waiting_since = Status.BLOCKED, approval.id, None


def question_about(state: StateView, job: JobRecord) -> Question | None:
    """Returns what is asked for this job or, if it is in a sweep, for all that sweep's jobs."""
    if not (requests := _open_requests(state, job)):
        return None
    newest = requests[-1]
    reference = job.group_id or str(newest.id)
    change = next(filter(None, map(attrgetter("change"), reversed(requests))), None)
    if change and job.group_id:
        reference += f"@{newest.id}"
    demands = [request.demand or Demand.of(state.jobs[request.job_id].spec) for request in requests]
    hours, usd = total_of(demands)
    summary = describe_demands(demands)
    if job.group_id and (more := state.bulk.still_to_add(job.group_id)):
        summary += f", and {more:,} more still being added"  # an approval will take those too
    return Question(newest.id, reference, len(demands), hours, usd, summary, change)


def _open_requests(state: StateView, job: JobRecord) -> list[Approval]:
    """Returns the open requests of a job or of its whole group, oldest first."""
    if (group := job.group_id) and 4 * len(state.unfinished_ids(group)) > len(state.approvals):
        # Going through all requests is four times as quick as looking up each job's.
        return [request for request in state.approvals.values() if request.group_id == group]
    jobs = state.unfinished_in(group) if group else [state.jobs.get(job.id, job)]
    ids = sorted(job.approval_id for job in jobs if job.approval_id)
    return list(filter(None, map(state.approvals.get, ids)))


def why_blocked(reason: str, level: Level, asked: str, reference: str | None) -> Reason:
    who = "an admin" if level is Level.ADMIN else "a lead"
    remedy = f"{who} can run: dibs approval approve {reference}" if reference else None
    message = f"it needs the approval of {who} ({reason}) for {asked}"
    return Reason(ReasonCode.APPROVAL, message, remedy=remedy)


def find(state: StateView, approval_id: int) -> Approval:
    found = state.approvals.get(approval_id) or state.changes.approvals.get(approval_id)
    if found is None and 0 < approval_id < 2**62:
        with state.store.read() as reader:
            found = reader.approval(approval_id)
    if found is None:
        raise NotFound(f"there is no request {approval_id}; `dibs approval list` shows them")
    return found


def job_awaiting(state: StateView, _: User, approval_id: int) -> JobRecord | None:
    """Returns the job of a request, if that is still open."""
    request = state.approvals.get(approval_id)
    return state.jobs[request.job_id] if request else None


def request_of(job: JobRecord) -> int:
    """Returns the id of a blocked job's open request."""
    if job.status is not Status.BLOCKED or job.approval_id is None:
        raise WrongState(f"job {job.id} is {job.status}, and awaits no approval")
    return job.approval_id


def approve(state: State, caller: User, approval_id: int, notes: str | None) -> Approval:
    approval = pending_request(state, caller, approval_id)
    job = state.jobs[approval.job_id]
    state.bulk.require_settled([job.id])
    at_once(check_approvable(state, caller, [job], f"job {job.id}"))
    return grant(state, caller, approval, notes)


def reject(state: State, caller: User, approval_id: int, notes: str | None) -> Approval:
    return refuse(state, caller, pending_request(state, caller, approval_id), notes)


def grant(state: State, caller: User, approval: Approval, notes: str | None) -> Approval:
    """Approves a request, and queues its job. It checks nothing."""
    job = state.jobs[approval.job_id]
    approval = _answer(state, caller, approval, ApprovalStatus.APPROVED, notes)
    job.move_to(Status.PENDING)
    state.note_admitted(job)
    state.update(job, "approved", caller.name, approval.review_notes or f"request {approval.id}")
    return approval


def refuse(state: State, caller: User, approval: Approval, notes: str | None) -> Approval:
    """Rejects a request, and fails its job. It checks nothing."""
    approval = _answer(state, caller, approval, ApprovalStatus.REJECTED, notes)
    cause = ": ".join(filter(None, [f"rejected by {caller.name}", approval.review_notes]))
    finish(state, state.jobs[approval.job_id], Status.FAILED, caller.name, cause)
    return approval


def approve_job(state: State, caller: User, job_id: str, notes: str | None) -> Approval:
    """Approves a job's open request, unless an edit has replaced the one that was read."""
    job = require(state, job_id)
    request = pending_request(state, caller, request_of(job))
    if request.change:
        raise WrongState(f"job {job.id} {_what_changed(job, request)}")
    return approve(state, caller, request.id, notes)


def refuse_name(given: str, found_id: str) -> None:
    """Refuses to approve by name, since a rename or a retry can pass a name to an unread job."""
    if not (found_id.startswith(given) or (given.startswith(EXACT) and read_number(given))):
        raise Invalid(
            f"{quote(given)} is a name, which can pass to another job; approve by the ID that "
            "`dibs approval pending` shows"
        )


def is_impartial(caller: User, job: JobRecord) -> bool:
    """Whether the caller may approve this owner's job: only admins approve their own."""
    return job.user_id != caller.id or caller.level is Level.ADMIN


def _what_changed(job: JobRecord, request: Approval) -> str:
    assert request.change is not None
    return (
        f"has changed ({request.change.describe()}), and now asks for {demand_of(job)}; to "
        f"approve that: dibs approval approve {request.id}"
    )


def check_approvable(
    state: StateView, caller: User, jobs: Sequence[JobRecord], subject: str
) -> Steps[dict[int, float]]:
    """Returns what the jobs would add to each budget."""
    if not is_impartial(caller, jobs[0]):
        raise Forbidden("nobody but an admin approves their own job; ask another lead")
    try:
        # No budget has reserved anything for a blocked job.
        screening = yield from budgets.screen(state, jobs)
    except Rejected as refusal:
        raise WrongState(f"{subject} cannot be approved now: {refusal}") from None
    return (yield from budgets.added_by(screening, [None] * len(jobs)))


def expire(state: State) -> None:
    """Cancels the jobs whose requests have gone unanswered for 24 hours, a slice in each turn."""
    for _ in range(steps.SLICE_JOBS):
        oldest = next(iter(state.approvals.values()), None)
        if oldest is None or oldest.expires_steady > state.now():
            return
        if state.bulk.due_to(oldest.job_id):  # its slice may answer the request, or replace it
            return
        state.note_approval(replace(oldest, status=ApprovalStatus.EXPIRED))
        cause = "cancelled, since nobody approved it within 24 hours"
        with blaming(oldest.job_id):
            finish(state, state.jobs[oldest.job_id], Status.CANCELLED, SYSTEM, cause)


def complete_older_requests(state: State) -> None:
    """Fills in `demand` and `change` of the open requests that schema 0006 stored without them."""
    oldest = next(iter(state.approvals.values()), None)
    if oldest is None or oldest.demand:
        return
    with state.store.read() as reader:
        for request in [each for each in state.approvals.values() if each.demand is None]:
            job = state.jobs[request.job_id]
            edits = [f"edited: {e.cause}" for e in reader.events(job) if e.kind == "edited"]
            change = ApprovalChange(None, tuple(edits[-_MOST_EDITS_NAMED:])) if edits else None
            known = {"summary": _summary(job), "demand": Demand.of(job.spec)}
            state.note_approval(replace(request, **known, change=change or change_by_retry(job)))


def _summary(job: JobRecord) -> str:
    spec = job.spec
    program = spec.config.name if spec.config else shlex.join(spec.command)[:_LONGEST_COMMAND]
    return f"{spec.name or program}, {demand_of(job)}"


def demand_of(job: JobRecord) -> str:
    return Demand.of(job.spec).describe()


def pending_request(state: StateView, caller: User, approval_id: int) -> Approval:
    """Returns a request, or refuses if the caller cannot answer it now."""
    approval = find(state, approval_id)
    require_role(caller, approval.approver_level, f"answering request {approval_id}")
    if approval.status is not ApprovalStatus.PENDING:
        by = f" by {approval.reviewer}" if approval.reviewer else ""
        refusal = f"request {approval_id} is no longer pending: it is {approval.status}{by}"
        job = state.jobs.get(approval.job_id)
        if job and (newer := state.approvals.get(job.approval_id or 0)) and newer.change:
            refusal += f". Job {job.id} {_what_changed(job, newer)}"
        raise WrongState(refusal)
    return approval


def _answer(
    state: State, caller: User, approval: Approval, status: ApprovalStatus, notes: str | None
) -> Approval:
    notes = (notes or "").replace("\0", "").strip()[:_LONGEST_NOTE] or None
    answered = replace(
        approval,
        status=status,
        reviewed_by=caller.id,
        reviewer=caller.name,
        reviewed_at=state.clock.wall(),
        review_notes=notes,
    )
    state.note_approval(answered)
    verb = "approve" if status is ApprovalStatus.APPROVED else "reject"
    what = f"request {approval.id} of {approval.user}: {demand_of(state.jobs[approval.job_id])}"
    detail = "; ".join(filter(None, [what, notes]))
    state.audit(caller, f"approval.{verb}", f"job {approval.job_id}", detail)
    return answered
