"""Requests for approval, and the rules that call for one."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.demand import Demand
from dibs.model.people import Level

EXPIRY_SECONDS = 24 * 3600.0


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


class ApprovalReason(Struct, frozen=True):
    """A reason for approval that lies in how a job was submitted, and not in its options."""

    reason: str
    rule_id: int | None = None


class ApprovalChange(Struct, frozen=True):
    """What an edit, or a retry within a sweep, changed before a request was made."""

    was: Demand | None  # before the first of the edits
    edits: tuple[str, ...]

    def describe(self) -> str:
        edits = "; ".join(self.edits)
        return f"{edits}; before, the job asked for {self.was.describe()}" if self.was else edits


class Approval(Struct, frozen=True, kw_only=True, omit_defaults=True):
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
