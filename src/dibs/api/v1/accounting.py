"""Budgets, usage and the audit trail."""

from datetime import datetime

from litestar.params import FromPath, FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.v1.people import Done
from dibs.api.views.jobs import moment
from dibs.control.policy import budgets
from dibs.control.policy.budgets import Balance, BudgetForm
from dibs.control.state.usage import Grouping, Total
from dibs.model.accounting import BudgetAction, BudgetScope, Period, Unit
from dibs.model.people import Level
from dibs.model.units import round_down

_BUDGETS = "/api/v1/budgets"

routes = Routes("accounting")


class BudgetView(Struct, kw_only=True):
    """A budget. `used` counts ended attempts, and `reserved` the estimates of unfinished jobs."""

    id: int
    scope: BudgetScope
    name: str
    unit: Unit
    limit: float
    per: Period
    action: BudgetAction
    used: float
    reserved: float
    left: float
    period_start: datetime
    period_end: datetime
    replaces: str | None
    warnings: list[str]


class Budgets(Struct):
    budgets: list[BudgetView]


class UsageReport(Struct):
    by: Grouping
    usage: list[Total]
    only_user: str | None  # whose jobs alone are counted, if not everyone's


class AuditView(Struct):
    at: datetime
    actor: str
    action: str
    target: str
    detail: str


class Audit(Struct):
    entries: list[AuditView]


@routes.get(_BUDGETS, "Budgets, with what is left; below lead, those that bind the caller")
async def list_budgets(request: Call) -> Budgets:
    return Budgets([_view(balance) for balance in request.ask(budgets.balances)])


@routes.action(_BUDGETS, "Set a budget", Level.ADMIN)
async def set_budget(request: Call, data: BudgetForm) -> BudgetView:
    return _view(await request.do(budgets.set_budget, data))


@routes.delete(_BUDGETS + "/{budget_id:int}", "Delete a budget", Level.ADMIN)
async def delete_budget(request: Call, budget_id: FromPath[int]) -> Done:
    await request.do(budgets.delete_budget, budget_id)
    return Done()


@routes.get("/api/v1/usage", "GPU-hours, waits and dollars; below lead, the caller's")
async def usage(
    request: Call,
    by: FromQuery[Grouping] = Grouping.USER,
    since: FromQuery[str | None] = None,
    until: FromQuery[str | None] = None,
) -> UsageReport:
    totals = await request.service.history.usage(request.user, by, since, until)
    return UsageReport(
        by, totals, None if request.user.level.reaches(Level.LEAD) else request.user.name
    )


@routes.get("/api/v1/audit", "Who changed what, newest first", Level.ADMIN)
async def audit(
    request: Call,
    actor: FromQuery[str | None] = None,
    action: FromQuery[str | None] = None,
    since: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> Audit:
    entries = await request.service.history.audit(actor, action, since, limit, offset)
    return Audit([AuditView(moment(e.at), e.actor, e.action, e.target, e.detail) for e in entries])


def _view(balance: Balance) -> BudgetView:
    return BudgetView(
        **structs.asdict(balance.budget),
        used=round(balance.used, 4),
        reserved=round(balance.reserved, 4),
        left=round_down(max(0.0, balance.budget.limit - balance.used - balance.reserved), 4),
        period_start=moment(balance.period[0]),
        period_end=moment(balance.period[1]),
        replaces=balance.replaces,
        warnings=balance.warnings,
    )
