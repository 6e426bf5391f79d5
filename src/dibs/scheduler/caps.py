"""The limits on how many jobs and GPUs one machine takes."""

from typing import NamedTuple

from dibs.model.node import Node
from dibs.model.reasons import ReasonCode
from dibs.model.resources import Request
from dibs.model.settings import CORES, Settings
from dibs.scheduler.machine import Machine


class Cap(NamedTuple):
    code: ReasonCode
    setting: str
    limit: int
    used: int
    jobs: dict[str, None]  # those that count toward it


def plain_job_limit(settings: Settings, node: Node) -> int | None:
    limit = settings.cpu_job_max_concurrent
    return node.cores if limit == CORES else limit


def cap_in_the_way(settings: Settings, machine: Machine, request: Request) -> Cap | None:
    if request.gpus and machine.node.local:
        jobs, held = machine.gpu_jobs, len(machine.holders)
        limit = settings.local_job_max_concurrent
        if limit is not None and len(jobs) >= limit:
            code = ReasonCode.LOCAL_JOB_LIMIT
            return Cap(code, "local_job_max_concurrent", limit, len(jobs), jobs)
        limit = settings.local_gpu_max_concurrent
        if limit is not None and held + request.gpus > limit:
            return Cap(ReasonCode.LOCAL_GPU_LIMIT, "local_gpu_max_concurrent", limit, held, jobs)
    elif request.is_plain:
        jobs, limit = machine.plain_jobs, plain_job_limit(settings, machine.node)
        if limit is not None and len(jobs) >= limit:
            return Cap(ReasonCode.CPU_JOB_LIMIT, "cpu_job_max_concurrent", limit, len(jobs), jobs)
    return None
