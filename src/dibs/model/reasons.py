"""Why a job waits."""

from enum import StrEnum

from msgspec import Struct


class ReasonCode(StrEnum):
    HELD = "held"
    APPROVAL = "approval"
    DEPENDENCY = "dependency"
    NOT_BEFORE = "not_before"
    WINDOW = "window"
    MAX_PARALLEL = "max_parallel"
    BUDGET = "budget"
    OWNER_DISABLED = "owner_disabled"
    NO_ACCOUNT = "no_account"
    UNTRUSTED = "untrusted"
    NO_PROVIDER = "no_provider"
    DISK_FULL = "disk_full"
    CANCEL_SETTLE = "cancel_settle"
    QUEUE_CLOSED = "queue_closed"
    NO_WORKER = "no_worker"
    FILES_ELSEWHERE = "files_elsewhere"
    NODES_CLOSED = "nodes_closed"
    MAINTENANCE = "maintenance"
    BOOKED = "booked"
    NO_NODE_FITS = "no_node_fits"
    AFFINITY = "affinity"
    CAPABILITY = "capability"
    GUARANTEE = "guarantee"
    NO_PREEMPT = "no_preempt"
    GPUS_BUSY = "gpus_busy"
    GPUS_UNAVAILABLE = "gpus_unavailable"
    RESOURCES_BUSY = "resources_busy"
    LOCAL_JOB_LIMIT = "local_job_limit"
    LOCAL_GPU_LIMIT = "local_gpu_limit"
    CPU_JOB_LIMIT = "cpu_job_limit"
    USER_GPU_LIMIT = "user_gpu_limit"
    CLOUD_LIMIT = "cloud_limit"
    USER_CLOUD_LIMIT = "user_cloud_limit"
    TEAM_CLOUD_LIMIT = "team_cloud_limit"
    RESERVED = "reserved"
    NEXT_STEP = "next_step"
    MAKING_ROOM = "making_room"
    CHANGING = "changing"
    STARTING = "starting"


class Reason(Struct, frozen=True):
    """What holds a job back: the kind, a sentence, its numbers, the jobs in the way, a way out."""

    code: ReasonCode
    message: str
    numbers: dict[str, float] = {}
    blockers: tuple[str, ...] = ()
    remedy: str | None = None


class Basis(StrEnum):
    """What a forecast rests on."""

    TIME_LIMITS = "time_limits"
    HISTORY = "history"  # the past durations of like jobs
    BOTH = "time_limits_and_history"
    CLOCK = "clock"  # its --not-before or its window; it may well start later
    CLOSURE = "closure"  # the end of a maintenance window, a drain or a booking
    NOTHING = "nothing"  # no job has to end first


class Forecast(Struct, frozen=True):
    starts_at: float  # on the steady clock
    basis: Basis
    after: str | None = None  # the job whose end lets it start
    after_limit: bool = False  # whether that end is a time limit
