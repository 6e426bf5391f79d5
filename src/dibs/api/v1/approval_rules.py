"""The rules that make a job wait for approval."""

from datetime import datetime
from typing import Any

from litestar import delete, get, patch, post
from litestar.params import FromPath
from msgspec import Struct, structs

from dibs.api.call import Call, Routes
from dibs.api.views.jobs import moment
from dibs.control.policy import approval_rules
from dibs.control.policy.approval_rules import RuleForm
from dibs.model.approvals import Rule, RuleCondition
from dibs.model.people import Level

_RULES = "/api/v1/approval-rules"
_RULE = _RULES + "/{rule_id:int}"
_TAGS = ["approvals"]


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


@get(_RULES, summary="The rules, strictest first", tags=_TAGS)
async def list_rules(request: Call) -> Rules:
    return Rules([RuleView(**_fields(rule)) for rule in request.ask(approval_rules.list_rules)])


@post(_RULES, summary="Add a rule", tags=_TAGS)
async def add_rule(request: Call, data: RuleForm) -> RuleWritten:
    return RuleWritten(**_fields(await request.do(approval_rules.add_rule, data)))


@get(_RULE, summary="A rule", tags=_TAGS)
async def get_rule(request: Call, rule_id: FromPath[int]) -> RuleView:
    return RuleView(**_fields(request.ask(approval_rules.find_rule, rule_id)))


@patch(_RULE, summary="Change a rule", tags=_TAGS)
async def change_rule(request: Call, rule_id: FromPath[int], data: RuleForm) -> RuleWritten:
    return RuleWritten(**_fields(await request.do(approval_rules.change_rule, rule_id, data)))


@delete(_RULE, summary="Delete a rule; its open requests stay", status_code=200, tags=_TAGS)
async def delete_rule(request: Call, rule_id: FromPath[int]) -> RuleWritten:
    return RuleWritten(**_fields(await request.do(approval_rules.delete_rule, rule_id)))


def _fields(rule: Rule) -> dict[str, Any]:
    synonyms = {"type": rule.condition, "enabled": rule.is_active}
    return structs.asdict(rule) | synonyms | {"created_at": moment(rule.created_at)}


ROUTES: Routes = {
    Level.LEAD: [list_rules, get_rule],
    Level.ADMIN: [add_rule, change_rule, delete_rule],
}
