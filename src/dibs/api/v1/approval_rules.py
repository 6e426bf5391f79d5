"""The rules that make a job wait for approval."""

from datetime import datetime
from typing import Any

from litestar.params import FromPath
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.views.jobs import moment
from dibs.control.policy import approval_rules
from dibs.control.policy.approval_rules import RuleForm
from dibs.model.approvals import Rule, RuleCondition
from dibs.model.people import Level

_RULES = "/api/v1/approval-rules"
_RULE = _RULES + "/{rule_id:int}"

routes = Routes("approvals")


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


class RuleAdded(RuleWritten, kw_only=True):
    is_new: bool


class Rules(Struct):
    rules: list[RuleView]


@routes.get(_RULES, "The rules, strictest first", Level.LEAD)
async def list_rules(request: Call) -> Rules:
    return Rules([RuleView(**_fields(rule)) for rule in request.ask(approval_rules.list_rules)])


@routes.post(_RULES, "Add a rule, unless an equal one is there", Level.ADMIN)
async def add_rule(request: Call, data: RuleForm) -> RuleAdded:
    before = request.ask(approval_rules.list_rules)
    rule = await request.do(approval_rules.add_rule, data)
    return RuleAdded(**_fields(rule), is_new=rule not in before)


@routes.get(_RULE, "A rule", Level.LEAD)
async def get_rule(request: Call, rule_id: FromPath[int]) -> RuleView:
    return RuleView(**_fields(request.ask(approval_rules.find_rule, rule_id)))


@routes.patch(_RULE, "Change a rule", Level.ADMIN)
async def change_rule(request: Call, rule_id: FromPath[int], data: RuleForm) -> RuleWritten:
    return RuleWritten(**_fields(await request.do(approval_rules.change_rule, rule_id, data)))


@routes.delete(_RULE, "Delete a rule; its open requests stay", Level.ADMIN)
async def delete_rule(request: Call, rule_id: FromPath[int]) -> RuleWritten:
    return RuleWritten(**_fields(await request.do(approval_rules.delete_rule, rule_id)))


def _fields(rule: Rule) -> dict[str, Any]:
    synonyms = {"type": rule.condition, "enabled": rule.is_active}
    return structs.asdict(rule) | synonyms | {"created_at": moment(rule.created_at)}
