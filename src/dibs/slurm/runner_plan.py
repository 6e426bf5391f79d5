"""Makes a submission a job of Slurm's kind, by giving it the runner and what that must know."""

import json
import os
from typing import Any, TypedDict

from dibs.slurm.exports import entries_of
from dibs.slurm.request import JobRequest, read_request
from dibs.slurm.size import JobSize, size_of

_RUNNER = "dibs.slurm.inside.runner"
# The options that a variable repeats, as they were written.
_AS_WRITTEN = {
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "distribution": "SLURM_DISTRIBUTION",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "gpu-bind": "SLURM_GPU_BIND",
}


class RunnerPlan(TypedDict):
    """What a submission tells its runner."""

    submitted_by: str
    tasks: int
    is_short_of_cpus: bool  # no node has as many as it asked for
    warns_batch: bool
    runs_once: bool  # --no-requeue
    variables: dict[str, str]


def runner_fields(request: JobRequest, size: JobSize, submit_dir: str | None) -> dict[str, Any]:
    """Returns the fields to add to a submission, whose `command` or `script` stays as it is.

    That command then runs once, on the first node, with the `SLURM_*` variables and with Slurm's
    commands on its PATH. The fields include those for `--signal`. Without `submit_dir`, the job's
    own directory counts as that.
    """
    warning = request.signal
    asked = size_of(read_request(request.command, list(request.stated.items())), size.nodes)
    plan: RunnerPlan = {
        "submitted_by": request.command,
        "tasks": size.tasks,
        "is_short_of_cpus": size.cpus < asked.cpus,
        "warns_batch": bool(warning and warning.batch_only),
        "runs_once": request.has("no-requeue"),
        "variables": _stated_variables(request, size) | _origin(submit_dir),
    }
    fields: dict[str, Any] = {"runner": [_RUNNER, json.dumps(plan, separators=(",", ":"))]}
    if warning:
        fields |= {"warn_signal": warning.signal, "warn_before": f"{warning.seconds}s"}
    return fields


def _stated_variables(request: JobRequest, size: JobSize) -> dict[str, str]:
    """Returns the variables that Slurm sets only in a job that stated their option."""
    counts_tasks = request.ntasks or request.ntasks_per_node or request.ntasks_per_gpu
    tasks = size.tasks if counts_tasks or size.tasks != size.nodes else None
    values: dict[str, object] = {
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_NTASKS_PER_NODE": request.ntasks_per_node,
        "SLURM_NTASKS_PER_GPU": request.ntasks_per_gpu,
        "SLURM_CPUS_PER_TASK": request.cpus_per_task,
        "SLURM_CPUS_PER_GPU": request.cpus_per_gpu,
        "SLURM_MEM_PER_NODE": request.mem or None,
        "SLURM_MEM_PER_CPU": request.mem_per_cpu,
        "SLURM_MEM_PER_GPU": request.mem_per_gpu,
        "SLURM_OVERCOMMIT": 1 if request.has("overcommit") else None,
        "SLURM_OPEN_MODE": None if request.append is None else "a" if request.append else "t",
    }
    values |= {name: request.stated.get(option) for option, name in _AS_WRITTEN.items()}
    if request.command == "sbatch" and (exported := request.stated.get("export")):
        # Only the names, since a value may be a secret and these are shown with the job.
        values["SLURM_EXPORT_ENV"] = ",".join(e.partition("=")[0] for e in entries_of(exported))
    if array := request.array:
        values |= {
            "SLURM_ARRAY_TASK_COUNT": len(array.indices),
            "SLURM_ARRAY_TASK_MIN": array.indices[0],
            "SLURM_ARRAY_TASK_MAX": array.indices[-1],
            "SLURM_ARRAY_TASK_STEP": array.step,
        }
    return {name: str(value) for name, value in values.items() if value is not None}


def _origin(submit_dir: str | None) -> dict[str, str]:
    host = {"SLURM_SUBMIT_HOST": os.uname().nodename}
    return host | {"SLURM_SUBMIT_DIR": submit_dir} if submit_dir else host
