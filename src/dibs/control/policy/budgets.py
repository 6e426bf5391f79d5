"""Budgets: setting them, and refusing or delaying the jobs that they have no room for.

`screen` refuses a job when it is submitted, edited or approved, `screen_extension` refuses a longer
time limit, and `start_blocker` keeps a waiting job from starting.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.policy.redaction import Redactor
from dibs.control.state.bulk.steps import Steps, map_in_steps
from dibs.control.state.live import State
from dibs.control.state.spending import estimate, fits, least_seconds, rate
from dibs.control.state.view import StateView
from dibs.model.accounting import Budget, BudgetAction, BudgetScope, Period, Unit
from dibs.model.errors import Invalid, Malformed, NotFound, Rejected, WrongState
from dibs.model.job import JobRecord
from dibs.model.people import Level, User
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.text import listing
from dibs.model.units import format_duration

# Sums of times are not exact, and room for an hour must not become 59m.
_ROUNDING_MINUTES = 0.001


class BudgetForm(Struct, kw_only=True, forbid_unknown_fields=True):
    """A budget to set. Give one of `user` and `team`, and one of `usd` and `gpu_hours`."""

    user: str | None = None
    team: str | None = None
    usd: float | None = None
    gpu_hours: float | None = None
    per: Period = Period.MONTH
    action: BudgetAction = BudgetAction.BLOCK
    id: int | None = None  # the budget to replace, even one of another holder, unit or period
    only_new: bool = False  # refuse to replace any budget but that of `id`


class Balance(Struct, frozen=True):
    """A budget, with how much of it is used and reserved in the present period."""

    budget: Budget
    used: float
    reserved: float  # by unfinished jobs, at their estimates
    period: tuple[float, float]
    replaces: str | None = None
    warnings: list[str] = []


def balances(state: StateView, caller: User) -> list[Balance]:
    """Returns the budgets' balances. A caller below lead gets only those that bind them."""
    own = {(BudgetScope.USER, caller.name), (BudgetScope.TEAM, caller.team)}
    budgets = sorted(state.spending.budgets.values(), key=lambda budget: budget.id)
    shown = (b for b in budgets if (b.scope, b.name) in own or caller.level.reaches(Level.LEAD))
    return [_balance(state, budget) for budget in shown]


def set_budget(state: State, caller: User, form: BudgetForm) -> Balance:
    """Stores a budget, in place of any that has the same holder, unit and period."""
    given_holders = zip(BudgetScope, (form.user, form.team), strict=True)
    holders = [(scope, name) for scope, name in given_holders if name is not None]
    given_limits = zip(Unit, (form.usd, form.gpu_hours), strict=True)
    limits = [(unit, limit) for unit, limit in given_limits if limit is not None]
    if len(holders) != 1 or len(limits) != 1:
        raise Malformed("give one of user and team, and one of usd and gpu_hours")
    (scope, name), (unit, limit) = holders[0], limits[0]
    if scope is BudgetScope.USER:  # either look-up refuses a name that it does not know
        state.directory.named(name)
    else:
        state.directory.team(name)
    if not 0 <= limit <= 1e12:
        raise Invalid(f"{unit} must be a number from 0 to 10^12, not {limit}")
    budgets, key = state.spending.budgets, (scope, name, unit, form.per)
    old = next((b for b in budgets.values() if (b.scope, b.name, b.unit, b.per) == key), None)
    edited = old if form.id is None else _find(state, form.id)
    if old and form.only_new and old.id != form.id:
        raise WrongState(f"this would replace {old.describe_with_action()}")
    was = (
        " and ".join(each.describe_with_action() for each in dict.fromkeys([edited, old]) if each)
        or None
    )
    if old and old != edited:
        budgets.remove(old.id)
    budget = Budget(
        id=edited.id if edited else state.next_id("budget"),
        scope=scope,
        name=name,
        unit=unit,
        limit=limit,
        per=form.per,
        action=form.action,
    )
    budgets.put(budget.id, budget)
    state.spending.recount()
    change = " -> ".join(filter(None, [was, budget.describe_with_action()]))
    state.audit(caller, "budget.set", f"budget {budget.id}", change)
    warnings = _warn_of_unlimited(state, budget)
    return replace(_balance(state, budget), replaces=was, warnings=warnings)


def delete_budget(state: State, caller: User, budget_id: int) -> None:
    budget = _find(state, budget_id)
    state.spending.budgets.remove(budget_id)
    state.spending.recount()
    state.audit(caller, "budget.delete", f"budget {budget_id}", budget.describe())


class BudgetScreening(Struct):
    """What the budgets say of some jobs."""

    needs: list[str | None]  # why each needs approval, if it does
    warnings: list[str] = []
    estimates: list[list[tuple[Budget, float]]] = []  # of each job, if there are budgets
    freed: dict[Budget, float] = {}  # what the jobs that they replace count for


def screen(
    state: StateView, jobs: Sequence[JobRecord], replaced: Sequence[JobRecord] = ()
) -> Steps[BudgetScreening]:
    """Refuses jobs that a blocking budget has no room for, once those `replaced` no longer count.

    If turns pass between the steps, another submission may take the room. `lacks_room` tells.
    """
    if not state.spending.budgets:
        return BudgetScreening([None] * len(jobs))
    freed = yield from _sum_by_budget(
        (yield from map_in_steps(replaced, state.spending.estimates_of))
    )
    estimates = yield from map_in_steps(
        jobs, lambda job: [(b, estimate(job, b)) for b in state.spending.covering(job)]
    )
    totals = yield from _sum_by_budget(estimates)
    at_first = {budget: state.spending.left(budget) + freed.get(budget, 0.0) for budget in totals}
    left, warnings = dict(at_first), dict[Budget, str]()

    def need_of(nth: int) -> str | None:
        job, need = jobs[nth], None
        for budget, needed in estimates[nth]:
            left[budget] = (room := left[budget]) - needed
            if job.spec.unlimited and budget.action is BudgetAction.APPROVE:
                need = _without_limit(budget)
            elif fits(needed, room):
                continue
            elif budget.action is BudgetAction.BLOCK and nth:
                total, room = totals[budget], at_first[budget]
                raise Rejected(_shortfall_of_all(len(jobs), total, budget, room, nth))
            elif budget.action is BudgetAction.BLOCK:
                shortfall = _shortfall(job, budget, room) + _name_fixed_holders(state, job, budget)
                raise Rejected(f"{shortfall}; {_remedy(job, budget, room)}")
            elif budget.action is BudgetAction.APPROVE:
                need = _shortfall(job, budget, room)
            elif budget not in warnings:
                warnings[budget] = _shortfall(job, budget, room)
        return need

    needs = yield from map_in_steps(range(len(jobs)), need_of)
    of_limits = yield from _warn_of_limits(state, jobs, left)
    return BudgetScreening(needs, [*warnings.values(), *of_limits], estimates, freed)


def added_by(screening: BudgetScreening, needs: Sequence[object]) -> Steps[dict[int, float]]:
    """Returns what the screened jobs that need no approval add to each budget, by its id."""
    passed = [own for own, need in zip(screening.estimates, needs, strict=False) if not need]
    totals = yield from _sum_by_budget(passed)
    added = {
        budget.id: total - screening.freed.get(budget, 0.0) for budget, total in totals.items()
    }
    return {budget_id: amount for budget_id, amount in added.items() if amount > 0}


def lacks_room(state: StateView, added: Mapping[int, float]) -> bool:
    """Whether a budget that does more than warn has too little left for these amounts."""
    return any(
        budget.action is not BudgetAction.WARN and not fits(amount, state.spending.left(budget))
        for budget_id, amount in added.items()
        if (budget := state.spending.budgets.get(str(budget_id)))
    )


def _sum_by_budget(amounts: Sequence[list[tuple[Budget, float]]]) -> Steps[dict[Budget, float]]:
    totals: dict[Budget, float] = {}

    def add(own: list[tuple[Budget, float]]) -> None:
        for budget, amount in own:
            totals[budget] = totals.get(budget, 0.0) + amount

    yield from map_in_steps(amounts, add)
    return totals


def screen_extension(
    state: StateView, job: JobRecord, longer: JobRecord
) -> tuple[str | None, list[str]]:
    """Refuses a longer time limit for a running job, if a blocking budget has no room for it.

    Returns why the extension needs approval, if it does, and warnings.
    """
    need, warnings = None, []
    for budget in state.spending.covering(job):
        if longer.spec.time_limit is None and budget.action is not BudgetAction.WARN:
            need = _without_limit(budget)
            if budget.action is BudgetAction.BLOCK:
                raise Rejected(f"{need}; give it a longer one instead")
            continue
        more = state.spending.counted(longer, budget) - state.spending.counted(job, budget)
        if more > 0 and not fits(more, room := state.spending.left(budget)):
            needed, left = budget.unit.describe(more), budget.unit.describe(max(room, 0.0))
            shortfall = f"that takes {needed} more, and {budget.describe()} has {left} left"
            if budget.action is BudgetAction.BLOCK:
                raise Rejected(shortfall)
            if budget.action is BudgetAction.APPROVE:
                need = shortfall
            else:
                warnings.append(shortfall)
        if more > 0 and budget.action is BudgetAction.BLOCK:
            seconds = state.spending.seconds_left(longer)
            if reason := _blocker_for_sharers(state, job, budget, seconds, more):
                redactor = Redactor(state, state.directory.user(job.user_id))
                raise Rejected(redactor.text(reason.message))
    return need, warnings


def start_blocker(state: StateView, job: JobRecord) -> Reason | None:
    """Returns why a blocking budget keeps the job from starting now, if one does.

    Since the job was admitted, a budget may have been lowered, or other jobs may have overrun.
    """
    spending = state.spending
    for budget in spending.blocking(job):
        room = spending.spare(budget)
        if not fits(needed := estimate(job, budget), room):
            numbers = {"needed": round(needed, 4), "left": round(max(room, 0.0), 4)}
            remedy = f"an admin can raise the budget; it starts afresh each {budget.per} (UTC)"
            message = _shortfall(job, budget, room) + _name_fixed_holders(state, job, budget)
            return Reason(ReasonCode.BUDGET, message, numbers, remedy=remedy)
        limit = job.spec.own_time_limit
        if limit and (reason := _blocker_for_sharers(state, job, budget, limit, needed)):
            return reason
    return None


def _blocker_for_sharers(
    state: StateView, job: JobRecord, budget: Budget, seconds: float, needed: float
) -> Reason | None:
    """Returns a reason if taking `needed`, to run `seconds` more, would cut another job short.

    The other job, whose limit comes from this budget, would lose its work for room that this job
    may never use.
    """
    spending = state.spending
    sharers = [each for each in spending.sharers(budget) if each.id != job.id]
    pace = sum(rate(each, budget.unit) for each in sharers)
    kept = theirs = 0.0
    for each in sharers:
        kept += rate(each, budget.unit) * (least := spending.seconds_kept(each, budget))
        theirs += rate(each, budget.unit) * max(least, min(seconds, spending.seconds_left(each)))
    if not sharers or fits(needed + theirs, room := spending.spare(budget) + kept):
        return None
    ids = tuple(each.id for each in sharers)
    message = (
        f"{'job' if len(ids) == 1 else 'jobs'} {listing(ids)}, with no time limit, would be "
        f"stopped early to leave it that much of {budget.describe()}"
    )
    minutes = math.floor(room / (needed / seconds + pace) / 60 + _ROUNDING_MINUTES)
    remedy = f"a --time-limit of {format_duration(minutes * 60)} would fit" if minutes else None
    return Reason(ReasonCode.BUDGET, message, blockers=ids, remedy=remedy)


def _find(state: StateView, budget_id: int) -> Budget:
    if (budget := state.spending.budgets.get(str(budget_id))) is None:
        raise NotFound(f"there is no budget {budget_id}; `dibs budget list` shows their numbers")
    return budget


def _warn_of_unlimited(state: StateView, budget: Budget) -> list[str]:
    """Warns an admin of the running jobs that a new blocking budget will not stop."""
    if budget.action is not BudgetAction.BLOCK or budget.unit is not Unit.GPU_HOURS:
        return []
    running = state.spending.running_unlimited(budget)
    if not (ids := [job.id for job in running if job.spec.time_limit is None]):
        return []
    return [
        f"it does not stop what already runs without a time limit ({listing(ids)}); "
        "`dibs edit JOB --time-limit` gives one"
    ]


def _warn_of_limits(
    state: StateView, jobs: Sequence[JobRecord], left: dict[Budget, float]
) -> Steps[list[str]]:
    """Tells the owner what limit their jobs that have none will get, with `left` to share."""
    lacks_limit = yield from map_in_steps(
        jobs, lambda job: job.spec.gpus and not job.spec.own_time_limit
    )
    if not (unlimited := list(compress(jobs, lacks_limit))):
        return []
    spending, first, seconds = state.spending, unlimited[0], {}
    for budget in filter(left.__contains__, spending.blocking(first)):
        sharers = [*unlimited, *spending.sharers(budget)]
        pace = sum((yield from map_in_steps(sharers, partial(rate, unit=budget.unit))))
        share = max(0.0, left[budget]) / pace
        seconds[budget] = least_seconds(first, budget) + share
    if not seconds:
        return []
    tightest = min(seconds, key=seconds.__getitem__)
    subject = "it has no time limit, so it" if len(jobs) == 1 else "with no time limit, each job"
    return [
        f"{subject} gets the time limit that {tightest.describe()} has room for, now about "
        f"{format_duration(round(seconds[tightest]))}. Other jobs under that budget can shorten "
        "this; a --time-limit is kept whole"
    ]


def _name_fixed_holders(state: StateView, job: JobRecord, budget: Budget) -> str:
    """Names the jobs that keep a part of the budget, having got it as a limit that cannot move."""
    spending = state.spending
    under = (each for each in spending.limited.values() if budget in spending.blocking(each))
    if not (ids := [each.id for each in under if not spending.can_move_limit(each)]):
        return ""
    holders = f"{'job' if len(ids) == 1 else 'jobs'} {listing(ids)}"
    holders = Redactor(state, state.directory.user(job.user_id)).text(holders)
    return f" ({holders} got its room as a time limit, and holds that until it ends)"


def _balance(state: StateView, budget: Budget) -> Balance:
    spending = state.spending
    reserved = spending.running(budget) + spending.pending(budget)
    return Balance(budget, spending.used(budget), reserved, budget.per.around(state.clock.wall()))


def _without_limit(budget: Budget) -> str:
    return f"without a time limit it could pass {budget.describe()}"


def _shortfall(job: JobRecord, budget: Budget, room: float) -> str:
    unit, left = budget.unit, math.floor(max(room + 1e-6, 0.0) * 100) / 100
    return (
        f"its estimate is {unit.describe(estimate(job, budget))}, and {budget.describe()} has "
        f"{unit.describe(left)} left, counting unfinished jobs at theirs"
    )


def _shortfall_of_all(count: int, total: float, budget: Budget, room: float, fitting: int) -> str:
    unit, left = budget.unit, math.floor((room + 1e-6) * 100) / 100
    return (
        f"these {count:,} jobs are estimated at {unit.describe(total)}, and {budget.describe()} "
        f"has {unit.describe(max(left, 0.0))} left, counting unfinished jobs at theirs; the first "
        f"{fitting:,} would fit, and more with a shorter --time-limit"
    )


def _remedy(job: JobRecord, budget: Budget, room: float) -> str:
    counted_seconds = job.spec.own_time_limit or least_seconds(job, budget)
    if minutes := math.floor(counted_seconds * max(room, 0.0) / estimate(job, budget) / 60):
        return f"a --time-limit of {format_duration(minutes * 60)} would fit"
    return f"an admin can raise it, and it starts afresh each {budget.per} (UTC)"
