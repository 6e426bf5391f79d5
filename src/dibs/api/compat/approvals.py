"""`/api/approvals`: the native handlers, with SimpleTuner's paths, bodies and pages."""

from litestar import get
from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes, action
from dibs.api.compat.translation import alias
from dibs.api.v1 import approval_rules, approvals
from dibs.api.v1.approvals import ApprovalAnswer, ApprovalView, RequestAnswered
from dibs.model.people import Level

_APPROVALS = "/api/approvals"
_BOTH = [_APPROVALS, _APPROVALS + "/requests"]
_OWN = _APPROVALS + "/me"
_RULES = _APPROVALS + "/rules"
_RULE = _RULES + "/{rule_id:int}"
_TAGS = ["SimpleTuner: approvals"]


class Approvals(Struct):
    approvals: list[ApprovalView]
    requests: list[ApprovalView]
    pending_count: int


class Review(Struct):
    reason: str | None = None
    notes: str | None = None


@get(_BOTH, summary="Requests for approval, newest first", tags=_TAGS)
async def list_approvals(
    request: Call,
    status: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> Approvals:
    mine = request.scope["path_template"] == _OWN
    page = await approvals.list_approvals.fn(request, status, mine, limit, offset)
    return Approvals(page.approvals, page.approvals, page.pending_count)


@action([path + "/{request_id:int}/approve" for path in _BOTH], summary="Approve", tags=_TAGS)
async def approve(
    request: Call, request_id: FromPath[int], data: Review | None = None
) -> RequestAnswered:
    return await approvals.answer_request(request, request_id, True, _answer(data))


@action([path + "/{request_id:int}/reject" for path in _BOTH], summary="Reject", tags=_TAGS)
async def reject(
    request: Call, request_id: FromPath[int], data: Review | None = None
) -> RequestAnswered:
    return await approvals.answer_request(request, request_id, False, _answer(data))


def _answer(review: Review | None) -> ApprovalAnswer | None:
    if review is None:
        return None
    return ApprovalAnswer("; ".join(filter(None, (review.reason, review.notes))))


ROUTES: Routes = {
    Level.VIEWER: [alias(_OWN, list_approvals, _TAGS, "The caller's own requests")],
    Level.LEAD: [
        list_approvals,
        approve,
        reject,
        alias(_RULES, approval_rules.list_rules, _TAGS),
        alias(_RULE, approval_rules.get_rule, _TAGS),
    ],
    Level.ADMIN: [
        alias(_RULES, approval_rules.add_rule, _TAGS),
        alias(_RULE, approval_rules.change_rule, _TAGS),
        alias(_RULE, approval_rules.delete_rule, _TAGS),
    ],
}
