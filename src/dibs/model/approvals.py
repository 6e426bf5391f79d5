"""Requests for approval, the most that each lets its job use, and the rules that call for one."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from dibs.model.accounting import Unit
from dibs.model.job import JobSpec
from dibs.model.people import Level
from dibs.model.text import plural
from dibs.model.units import format_duration

EXPIRY_SECONDS = 24 * 3600.0


class Demand(Struct, frozen=True, omit_defaults=True, gc=False):
    """The most that one job can use, which an approver says yes to. `gpus` covers all nodes."""

    gpus: int | float
    time_limit: float | None = None
    retries: int = 0
    nodes: int = 1
    cloud_profile: str | None = None
    usd: float = 0.0

    @staticmethod
    def of(spec: JobSpec) -> "Demand":
        profile = spec.cloud.profile if spec.cloud else None
        limit = spec.own_time_limit
        return _shared(spec.gpus, limit, spec.retries, spec.replicas, profile, spec.estimated_cost)

    @property
    def gpu_hours(self) -> float:
        """The GPU-hours if every try takes all of its time; infinite without a time limit."""
        return self.gpus * self._seconds / 3600 if self.gpus else 0.0

    @property
    def _seconds(self) -> float:
        return (self.time_limit or math.inf) * (1 + self.retries)

    def exceeds(self, other: "Demand") -> bool:
        """Whether this demand is larger than the other in any respect."""
        return self.gpus > other.gpus or self._seconds > other._seconds or self.usd > other.usd

    def options(self) -> str:
        """Says what it asks for, such as `2 GPUs, up to 1h, 3 retries`."""
        where = self.cloud_profile or plural(self.gpus, "GPU")
        parts = [
            f"{where} on {self.nodes} nodes" if self.nodes > 1 else where,
            f"up to {format_duration(self.time_limit)}" if self.time_limit else "no time limit",
        ]
        if self.retries:
            parts.append("1 retry" if self.retries == 1 else f"{self.retries:,} retries")
        return ", ".join(parts)

    def describe(self) -> str:
        return describe_demands([self])


# The jobs of a sweep get one object, which is quick to compare with itself.
_shared = lru_cache(maxsize=16, typed=True)(Demand)


def total_of(demands: Sequence[Demand]) -> tuple[float, float]:
    """Returns the GPU-hours and the dollars of all the demands. A sweep's are mostly equal."""
    first = demands[0]
    counts = [(first, len(demands))] if _are_equal(demands) else list(Counter(demands).items())
    return sum(d.gpu_hours * n for d, n in counts), sum(d.usd * n for d, n in counts)


def describe_demands(demands: Sequence[Demand]) -> str:
    """Says what one job or several ask for, and the GPU-hours and dollars that this comes to."""
    hours, usd = total_of(demands)
    total = describe_gpu_hours(hours)
    if usd:
        total += f", {Unit.USD.describe(usd)}"
    first, count = demands[0], len(demands)
    if count == 1:
        return f"{first.options()} ({total})"
    if not _are_equal(demands):
        return f"{count:,} jobs of different sizes ({total} in all)"
    return f"{count:,} jobs, each with {first.options()} ({total} in all)"


def _are_equal(demands: Sequence[Demand]) -> bool:
    return demands.count(demands[0]) == len(demands)


def describe_gpu_hours(hours: float) -> str:
    return "unbounded GPU-hours" if math.isinf(hours) else Unit.GPU_HOURS.describe(hours)


class RuleCondition(StrEnum):
    COST_EXCEEDS = "cost_exceeds"
    GPU_HOURS_EXCEED = "gpu_hours_exceed"
    HARDWARE_TYPE = "hardware_type"
    PROVIDER = "provider"
    USER_LEVEL = "user_level"
    DAILY_JOBS_EXCEED = "daily_jobs_exceed"
    FIRST_JOB = "first_job"
    CONFIG_PATTERN = "config_pattern"


class Rule(Struct, frozen=True, kw_only=True):
    id: int
    name: str
    condition: RuleCondition
    threshold: str = ""
    description: str = ""
    is_active: bool = True
    priority: int = 0
    applies_to_provider: str | None = None
    applies_to_level: Level | None = None
    exempt_levels: tuple[Level, ...] = ()
    required_approver_level: Level = Level.LEAD
    created_at: float
    created_by: int


class ApprovalStatus(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


class ApprovalReason(Struct, frozen=True, gc=False):
    """A reason for approval that lies in how a job was submitted, and not in its options."""

    reason: str
    rule_id: int | None = None


class ApprovalNeed(Struct, frozen=True, gc=False):
    """Why a job must be approved."""

    reason: str
    rule: Rule | None = None
    grounds: tuple[ApprovalReason, ...] = ()

    @property
    def approver_level(self) -> Level:
        return self.rule.required_approver_level if self.rule else Level.LEAD


class ApprovalChange(Struct, frozen=True, gc=False):
    """What an edit, or a retry within a sweep, changed before a request was made."""

    was: Demand | None  # before the first of the edits
    edits: tuple[str, ...]

    def describe(self) -> str:
        edits = "; ".join(self.edits)
        return f"{edits}; before, the job asked for {self.was.describe()}" if self.was else edits


class Approval(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: int
    job_id: str
    user_id: int
    user: str
    reason: str
    rule_id: int | None
    approver_level: Level
    provider: str
    config_name: str | None
    estimated_cost: float
    hardware_type: str | None
    created_at: float
    expires_steady: float  # on the steady clock
    summary: str = ""  # of the job
    demand: Demand | None = None  # None in a request that the release of schema 0006 stored
    change: ApprovalChange | None = None  # if set, it cannot be approved by its job's or sweep's id
    group_id: str | None = None
    grounds: tuple[ApprovalReason, ...] = ()  # carried over to the job's next request
    status: ApprovalStatus = ApprovalStatus.PENDING
    reviewed_by: int | None = None
    reviewer: str | None = None
    reviewed_at: float | None = None
    review_notes: str | None = None
