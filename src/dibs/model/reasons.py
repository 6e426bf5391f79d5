"""Why a job waits."""

from enum import StrEnum

from msgspec import Struct


class ReasonCode(StrEnum):
    HELD = "held"
    CANCEL_SETTLE = "cancel_settle"
    NO_WORKER = "no_worker"
    NO_NODE_FITS = "no_node_fits"
    GPUS_BUSY = "gpus_busy"
    GPUS_UNAVAILABLE = "gpus_unavailable"
    RESOURCES_BUSY = "resources_busy"
    LOCAL_JOB_LIMIT = "local_job_limit"
    LOCAL_GPU_LIMIT = "local_gpu_limit"
    CPU_JOB_LIMIT = "cpu_job_limit"
    STARTING = "starting"


class Reason(Struct, frozen=True):
    """What holds a job back: the kind, a sentence, its numbers, the jobs in the way, a way out."""

    code: ReasonCode
    message: str
    numbers: dict[str, float] = {}
    blockers: tuple[str, ...] = ()
    remedy: str | None = None
