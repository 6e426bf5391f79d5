"""`/api/approvals`."""

from datetime import datetime
from typing import Any

from litestar import delete, get, patch, post
from litestar.params import FromPath, FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call, Routes
from dibs.api.views.approvals import QuestionView, bounded, question_view
from dibs.api.views.jobs import moment, moment_if
from dibs.control.jobs import approvals
from dibs.control.policy import approval_rules
from dibs.control.policy.approval_rules import RuleForm
from dibs.model.approvals import EXPIRY_SECONDS, Approval, ApprovalStatus, Rule, RuleCondition
from dibs.model.people import Level

_APPROVALS = "/api/approvals"
_BOTH = (_APPROVALS, _APPROVALS + "/requests")
_RULES = _APPROVALS + "/rules"
_RULE = _RULES + "/{rule_id:int}"
_TAGS = ["SimpleTuner: approvals"]


class ApprovalView(Struct, kw_only=True):
    id: int
    job_id: str
    group_id: str | None
    user_id: int
    user: str
    rule_id: int | None
    status: ApprovalStatus
    reason: str  # with the job's size, since SimpleTuner's client shows nothing else
    cause: str  # without it
    summary: str
    gpu_hours: float | None  # null if they are unbounded, or were not recorded
    unbounded: bool
    changed: str | None  # by the edits that led to it
    sweep: QuestionView | None  # all the open requests of its sweep, while it is one of them
    approver_level: Level
    provider: str
    config_name: str | None
    estimated_cost: float
    hardware_type: str | None
    reviewed_by: int | None
    reviewer: str | None
    reviewed_at: datetime | None
    review_notes: str | None
    created_at: datetime
    requested_at: datetime
    expires_at: datetime


class Approvals(Struct):
    approvals: list[ApprovalView]
    requests: list[ApprovalView]
    pending_count: int


class Review(Struct):
    reason: str | None = None
    notes: str | None = None


class Reviewed(Struct):
    request_id: int
    job_id: str
    status: ApprovalStatus
    success: bool = True


class RuleView(Struct, kw_only=True):
    id: int
    name: str
    description: str
    condition: RuleCondition
    type: RuleCondition
    threshold: str
    is_active: bool
    enabled: bool
    priority: int
    applies_to_provider: str | None
    applies_to_level: Level | None
    exempt_levels: tuple[Level, ...]
    required_approver_level: Level
    created_at: datetime
    created_by: int


class RuleWritten(RuleView, kw_only=True):
    success: bool = True


class Rules(Struct):
    rules: list[RuleView]


@get(list(_BOTH), summary="Requests for approval, newest first", tags=_TAGS)
async def list_approvals(
    request: Call,
    status: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> Approvals:
    return _page(request, *await request.service.reports.approvals(status, None, limit, offset))


@get(_APPROVALS + "/me", summary="The caller's own requests", tags=_TAGS)
async def own_approvals(
    request: Call,
    status: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> Approvals:
    found = await request.service.reports.approvals(status, request.user.id, limit, offset)
    return _page(request, *found)


@post(
    [f"{path}/{{request_id:int}}/approve" for path in _BOTH],
    summary="Approve",
    status_code=200,
    tags=_TAGS,
)
async def approve(request: Call, request_id: FromPath[int], data: Review | None = None) -> Reviewed:
    answered = await request.do(approvals.approve, request_id, _notes(data))
    return Reviewed(answered.id, answered.job_id, answered.status)


@post(
    [f"{path}/{{request_id:int}}/reject" for path in _BOTH],
    summary="Reject",
    status_code=200,
    tags=_TAGS,
)
async def reject(request: Call, request_id: FromPath[int], data: Review | None = None) -> Reviewed:
    answered = await request.do(approvals.reject, request_id, _notes(data))
    return Reviewed(answered.id, answered.job_id, answered.status)


@get(_RULES, summary="The rules, strictest first", tags=_TAGS)
async def list_rules(request: Call) -> Rules:
    return Rules(
        [RuleView(**_rule_fields(rule)) for rule in request.ask(approval_rules.list_rules)]
    )


@post(_RULES, summary="Add a rule", status_code=200, tags=_TAGS)
async def add_rule(request: Call, data: RuleForm) -> RuleWritten:
    return RuleWritten(**_rule_fields(await request.do(approval_rules.add_rule, data)))


@get(_RULE, summary="A rule", tags=_TAGS)
async def get_rule(request: Call, rule_id: FromPath[int]) -> RuleView:
    return RuleView(**_rule_fields(request.ask(approval_rules.find_rule, rule_id)))


@patch(_RULE, summary="Change a rule", tags=_TAGS)
async def change_rule(request: Call, rule_id: FromPath[int], data: RuleForm) -> RuleWritten:
    return RuleWritten(**_rule_fields(await request.do(approval_rules.change_rule, rule_id, data)))


@delete(_RULE, summary="Delete a rule; its open requests stay", status_code=200, tags=_TAGS)
async def delete_rule(request: Call, rule_id: FromPath[int]) -> RuleWritten:
    return RuleWritten(**_rule_fields(await request.do(approval_rules.delete_rule, rule_id)))


def _notes(review: Review | None) -> str | None:
    return "; ".join(filter(None, (review.reason, review.notes))) if review else None


def _page(call: Call, found: list[Approval], pending: int) -> Approvals:
    views = [_view(call, approval) for approval in found]
    return Approvals(views, views, pending)


def _view(call: Call, approval: Approval) -> ApprovalView:
    fields = structs.asdict(approval)
    del fields["expires_steady"], fields["grounds"], fields["demand"], fields["change"]
    member = call.ask(approvals.job_awaiting, approval.id) if approval.group_id else None
    fields["sweep"] = member and question_view(call, member)
    fields["gpu_hours"] = bounded(approval.demand.gpu_hours) if approval.demand else None
    fields["unbounded"] = approval.demand is not None and fields["gpu_hours"] is None
    fields["cause"] = approval.reason
    if approval.demand:
        fields["reason"] += f"; it asks for {approval.demand.describe()}"
    fields["changed"] = approval.change and approval.change.describe()
    fields |= dict.fromkeys(("created_at", "requested_at"), moment(approval.created_at))
    fields["reviewed_at"] = moment_if(approval.reviewed_at)
    return ApprovalView(**fields, expires_at=moment(approval.created_at + EXPIRY_SECONDS))


def _rule_fields(rule: Rule) -> dict[str, Any]:
    twins = {"type": rule.condition, "enabled": rule.is_active}
    return structs.asdict(rule) | twins | {"created_at": moment(rule.created_at)}


ROUTES: Routes = {
    Level.VIEWER: [own_approvals],
    Level.LEAD: [list_approvals, approve, reject, list_rules, get_rule],
    Level.ADMIN: [add_rule, change_rule, delete_rule],
}
