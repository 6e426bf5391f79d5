"""Requests for approval: opening one, and the three ways in which it is answered."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control import budgets, rules
from dibs.control.attempts import finish
from dibs.control.job_errors import blaming
from dibs.control.permissions import require_role
from dibs.control.state import State
from dibs.model.approvals import EXPIRY_SECONDS, Approval, ApprovalStatus, Ground, Rule
from dibs.model.errors import Forbidden, NotFound, Rejected, WrongState
from dibs.model.group import GroupRef
from dibs.model.job import SYSTEM, Job
from dibs.model.people import Level, User
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import listing, plural
from dibs.model.units import format_duration

ASKED_FOR = Ground("its submitter asked")
NOT_APPROVED_BEFORE = Ground("a job that it retries was not approved")

_LONGEST_NOTE = 2000
_LONGEST_COMMAND = 80


class Need(Struct, frozen=True):
    """Why a job must be approved."""

    reason: str
    rule: Rule | None = None
    grounds: tuple[Ground, ...] = ()

    @property
    def approver_level(self) -> Level:
        return self.rule.required_approver_level if self.rule else Level.LEAD


def with_grounds(state: State, need: Need | None, grounds: Iterable[Ground]) -> Need | None:
    """Where several rules apply, the one that is tried first says who may approve."""
    if not (grounds := tuple(dict.fromkeys(grounds))):
        return need
    needs = [Need(each.reason, state.rules.get(str(each.rule_id))) for each in grounds]
    needs = [need, *needs] if need else needs
    rule = min((each.rule for each in needs if each.rule), key=rules.trying_order, default=None)
    reason = next(each.reason for each in needs if each.rule == rule)
    if need and need.reason != reason:  # a budget's shortfall, say
        reason += f"; {need.reason}"
    return Need(reason, rule, grounds)


def grounds_of(state: State, job: Job) -> list[Ground]:
    """No edit meets these. One lapses when its rule is deleted or turned off."""
    if job.approval_id is None:
        return []
    in_force = {None, *(rule.id for rule in state.rules.values() if rule.is_active)}
    return [each for each in find(state, job.approval_id).grounds if each.rule_id in in_force]


def open_request(state: State, job: Job, need: Need) -> None:
    """For a job that is about to be added, or has been withdrawn for an edit."""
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
        group_id=job.group_id,
        grounds=need.grounds,
        created_at=state.clock.wall(),
        expires_steady=state.now() + EXPIRY_SECONDS,
    )
    state.note_approval(approval)
    job.status, job.approval_id, job.waiting_since = Status.BLOCKED, approval.id, None


def why_blocked(reason: str, level: Level, reference: int | str | None) -> Reason:
    who = "an admin" if level is Level.ADMIN else "a lead"
    remedy = f"{who} can run: dibs approval approve {reference}" if reference else None
    return Reason(ReasonCode.APPROVAL, f"it needs the approval of {who} ({reason})", remedy=remedy)


def find(state: State, approval_id: int) -> Approval:
    found = state.approvals.get(approval_id) or state.changes.approvals.get(approval_id)
    if found is None and 0 < approval_id < 2**62:
        with state.store.read() as reader:
            found = reader.approval(approval_id)
    if found is None:
        raise NotFound(f"there is no request {approval_id}; `dibs approval list` shows them")
    return found


def request_of(job: Job) -> int:
    if job.status is not Status.BLOCKED or job.approval_id is None:
        raise WrongState(f"job {job.id} is {job.status}, and awaits no approval")
    return job.approval_id


def approve(state: State, caller: User, approval_id: int, notes: str | None) -> Approval:
    approval, job = _answerable(state, caller, approval_id)
    _check_approvable(state, caller, [job], f"job {job.id}")
    approval = _answer(state, caller, approval, ApprovalStatus.APPROVED, notes)
    job.move_to(Status.PENDING)
    state.vet(job)
    state.update(job, "approved", caller.name, approval.review_notes or f"request {approval.id}")
    return approval


def reject(state: State, caller: User, approval_id: int, notes: str | None) -> Approval:
    approval, job = _answerable(state, caller, approval_id)
    approval = _answer(state, caller, approval, ApprovalStatus.REJECTED, notes)
    cause = ": ".join(filter(None, [f"rejected by {caller.name}", approval.review_notes]))
    finish(state, job, Status.FAILED, caller.name, cause)
    return approval


def answer_group(
    state: State, caller: User, group: GroupRef, yes: bool, notes: str | None
) -> list[Job]:
    """Every request of its jobs, or none. Returns those jobs."""
    jobs = state.unfinished_in(group.id)
    if not (blocked := [job for job in jobs if job.status is Status.BLOCKED]):
        raise WrongState(f"no job of {group.id} awaits approval")
    requests = [_answerable(state, caller, request_of(job))[0] for job in blocked]
    if yes:
        _refuse_if_unlike(group, blocked)
        _check_approvable(state, caller, blocked, group.id)
    for each in requests:
        (approve if yes else reject)(state, caller, each.id, notes)
    return blocked


def is_impartial(caller: User, job: Job) -> bool:
    return job.user_id != caller.id or caller.level is Level.ADMIN


def _refuse_if_unlike(group: GroupRef, jobs: Sequence[Job]) -> None:
    """Lists show one job for its whole group, so an edited one must not pass behind it."""
    kinds: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        spec = job.spec
        size = spec.request, spec.replicas, spec.cloud, spec.time_limit, spec.retries
        kinds[size, spec.queue, spec.preemptible, spec.cwd, spec.image].append(job)
    most, *fewer = sorted(kinds.values(), key=len, reverse=True)
    if odd := [f"{job.id} ({demand_of(job)})" for kind in fewer for job in kind]:
        raise WrongState(
            f"the jobs of {group.id} differ; first answer for {listing(odd)}, and then for the "
            f"other {len(most):,} ({demand_of(most[0])})"
        )


def _check_approvable(state: State, caller: User, jobs: Sequence[Job], subject: str) -> None:
    if not is_impartial(caller, jobs[0]):
        raise Forbidden("nobody but an admin approves their own job; ask another lead")
    try:
        budgets.screen(state, jobs)  # a blocked job has had no room kept for it
    except Rejected as refusal:
        raise WrongState(f"{subject} cannot be approved now: {refusal}") from None


def expire(state: State) -> None:
    while state.approvals and (oldest := next(iter(state.approvals.values()))):
        if oldest.expires_steady > state.now():
            return
        state.note_approval(replace(oldest, status=ApprovalStatus.EXPIRED))
        cause = "cancelled, since nobody approved it within 24 hours"
        with blaming(oldest.job_id):
            finish(state, state.jobs[oldest.job_id], Status.CANCELLED, SYSTEM, cause)


def _summary(job: Job) -> str:
    spec = job.spec
    what = spec.name or (
        spec.config.name if spec.config else shlex.join(spec.command)[:_LONGEST_COMMAND]
    )
    return f"{what}, {demand_of(job)}"


def demand_of(job: Job) -> str:
    spec = job.spec
    where = spec.cloud.profile if spec.cloud else plural(spec.gpus, "GPU")
    time = f"up to {format_duration(spec.time_limit)}" if spec.time_limit else "no time limit"
    return f"{where}, {time}"


def _answerable(state: State, caller: User, approval_id: int) -> tuple[Approval, Job]:
    approval = find(state, approval_id)
    require_role(caller, approval.approver_level, f"answering request {approval_id}")
    if approval.status is not ApprovalStatus.PENDING:
        by = f" by {approval.reviewer}" if approval.reviewer else ""
        raise WrongState(f"request {approval_id} is no longer pending: it is {approval.status}{by}")
    return approval, state.jobs[approval.job_id]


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
    detail = "; ".join(filter(None, [f"request {approval.id} of {approval.user}", notes]))
    state.audit(caller, f"approval.{verb}", f"job {approval.job_id}", detail)
    return answered
