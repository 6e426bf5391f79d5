"""`/api/approvals`: the native handlers, with SimpleTuner's paths, bodies and pages."""

from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.v1 import approval_rules, approvals
from dibs.api.v1.approvals import ApprovalAnswer, ApprovalView, RequestAnswered
from dibs.model.people import Level

_APPROVALS = "/api/approvals"
_BOTH = [_APPROVALS, _APPROVALS + "/requests"]
_OWN = _APPROVALS + "/me"
_RULES = _APPROVALS + "/rules"
_RULE = _RULES + "/{rule_id:int}"

routes = Routes("SimpleTuner: approvals")


class Approvals(Struct):
    approvals: list[ApprovalView]
    requests: list[ApprovalView]
    pending_count: int


class Review(Struct):
    reason: str | None = None
    notes: str | None = None


@routes.get(_BOTH, "Requests for approval, newest first", Level.LEAD)
async def list_approvals(
    request: Call,
    status: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> Approvals:
    mine = request.scope["path_template"] == _OWN
    page = await approvals.list_approvals.fn(request, status, mine, limit, offset)
    return Approvals(page.approvals, page.approvals, page.pending_count)


@routes.action([path + "/{request_id:int}/approve" for path in _BOTH], "Approve", Level.LEAD)
async def approve(
    request: Call, request_id: FromPath[int], data: Review | None = None
) -> RequestAnswered:
    return await approvals.answer_request(request, request_id, True, _answer(data))


@routes.action([path + "/{request_id:int}/reject" for path in _BOTH], "Reject", Level.LEAD)
async def reject(
    request: Call, request_id: FromPath[int], data: Review | None = None
) -> RequestAnswered:
    return await approvals.answer_request(request, request_id, False, _answer(data))


def _answer(review: Review | None) -> ApprovalAnswer | None:
    if review is None:
        return None
    return ApprovalAnswer("; ".join(filter(None, (review.reason, review.notes))))


routes.alias(_OWN, list_approvals, summary="The caller's own requests")
routes.alias(_RULES, approval_rules.list_rules, Level.LEAD)
routes.alias(_RULE, approval_rules.get_rule, Level.LEAD)
routes.alias(_RULES, approval_rules.add_rule, Level.ADMIN)
routes.alias(_RULE, approval_rules.change_rule, Level.ADMIN)
routes.alias(_RULE, approval_rules.delete_rule, Level.ADMIN)
