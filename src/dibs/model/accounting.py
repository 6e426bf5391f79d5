"""Usage records, budgets and the audit trail."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum

from msgspec import Struct

from dibs.model.cloud import CloudProfile


class Usage(Struct, frozen=True, kw_only=True):
    """One attempt's use. It outlives its job, so that deleting a job frees no budget."""

    job_id: str
    user_id: int
    user: str
    team: str | None
    queue: str
    provider: str
    gpus: float  # on all its nodes; a part of a card counts as that part
    started_at: float
    ended_at: float
    usd: float = 0.0
    waited: float | None = None  # from submission to start; a job's first attempt alone has it
    idle_gpu_seconds: float = 0.0

    def part_within(self, since: float, until: float) -> float:
        """Returns the fraction of the attempt that falls between `since` and `until`."""
        if self.ended_at <= self.started_at:
            return float(since <= self.started_at < until)
        overlap = min(self.ended_at, until) - max(self.started_at, since)
        return max(0.0, overlap) / (self.ended_at - self.started_at)

    @property
    def gpu_hours(self) -> float:
        return self.gpus * (self.ended_at - self.started_at) / 3600


class StrayPrediction(Struct, frozen=True):
    """A cloud prediction that may exist though its job failed. It is sought, to be stopped."""

    usage: Usage  # whom to charge for it
    machine: CloudProfile
    seconds: float = 0.0  # the running time that budgets set aside for it meanwhile


class BudgetScope(StrEnum):
    USER = "user"
    TEAM = "team"


class Unit(StrEnum):
    USD = "usd"
    GPU_HOURS = "gpu_hours"

    def describe(self, amount: float) -> str:
        if self is Unit.USD:
            return f"${amount:,.2f}"
        hours = f"{amount:,.2f}".rstrip("0").removesuffix(".")
        return "1 GPU-hour" if hours == "1" else f"{hours} GPU-hours"


class Period(StrEnum):
    """A budget's calendar period, in UTC. A week begins on Monday."""

    DAY = "day"
    WEEK = "week"
    MONTH = "month"

    def around(self, moment: float) -> tuple[float, float]:
        day = datetime.fromtimestamp(moment, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        if self is Period.MONTH:
            start = day.replace(day=1)
            end = (start + timedelta(days=32)).replace(day=1)
        else:
            start = day - timedelta(days=day.weekday() if self is Period.WEEK else 0)
            end = start + timedelta(days=7 if self is Period.WEEK else 1)
        return start.timestamp(), end.timestamp()


class BudgetAction(StrEnum):
    WARN = "warn"
    APPROVE = "approve"
    BLOCK = "block"


class Budget(Struct, frozen=True, kw_only=True):
    id: int
    scope: BudgetScope
    name: str  # of the user or the team
    unit: Unit
    limit: float
    per: Period
    action: BudgetAction

    def describe(self) -> str:
        whose = self.name if self.scope is BudgetScope.USER else f"team {self.name}"
        return f"{whose}'s budget of {self.unit.describe(self.limit)} a {self.per}"

    def describe_with_action(self) -> str:
        return f"{self.describe()} ({self.action})"


class AuditEntry(Struct, frozen=True):
    at: float
    actor: str
    action: str  # such as `user.add`
    target: str
    detail: str = ""
