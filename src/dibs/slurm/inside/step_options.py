"""What the options of `srun`, and the variables that stand for them, ask of a step."""

import os
import re
import resource
from collections.abc import Mapping
from typing import NamedTuple

from dibs.client.surroundings import surroundings
from dibs.model.options import RLIMITS
from dibs.model.text import quote
from dibs.slurm.exports import entries_of
from dibs.slurm.fitting import hosts_in
from dibs.slurm.inside.layout import StepShape
from dibs.slurm.parser import BadValue, Given
from dibs.slurm.request import JobRequest, read_request

# The variables of a job that are the defaults of its steps. Of two for one option, the later wins.
# `SLURM_GPUS` and `SLURM_GPUS_PER_NODE` would only ask for all, which a step gets anyway.
_OF_VALUES = {
    "SLURM_NPROCS": "ntasks",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NNODES": "nodes",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_WAIT": "wait",
    "SLURM_MPI_TYPE": "mpi",
    "SRUN_OUTPUT": "output",
    "SRUN_ERROR": "error",
    "SRUN_INPUT": "input",
}
_OF_SWITCHES = {
    "SLURM_LABELIO": "label",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_OVERLAP": "overlap",
    "SLURM_EXACT": "exact",
    "SLURM_OVERCOMMIT": "overcommit",
}
_COUNTING_GPUS = {"gpus", "gpus-per-node", "gres", "tres-per-task", "gpus-per-task"}
_GPU_BINDING = (
    r"(?:verbose,)?(none|closest|(?:per_task|single):[1-9]\d{0,8}|map_gpu:\d{1,9}(?:,\d{1,9})*)"
)
# Slurm passes on its own variables whatever --export says, and dibs's tell a job what it has.
_ALWAYS_KEPT = ("SLURM", "DIBS_", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "TMPDIR")


class StepLimits(NamedTuple):
    """When `srun` gives up on its step. Times are seconds."""

    kills_on_failure: bool
    after_first_exit: float | None
    time_limit: float | None
    most_wait: float | None  # for room


def step_request(given: Given, env: Mapping[str, str]) -> JobRequest:
    """Returns what a step asks for: its options, over the variables of the job that it is in."""
    stated = {name for name, _ in given}
    defaults = {option: env[name] for name, option in _OF_VALUES.items() if env.get(name)}
    defaults |= {option: "" for name, option in _OF_SWITCHES.items() if env.get(name, "0") != "0"}
    if stated & _COUNTING_GPUS:
        defaults.pop("gpus-per-task", None)
    if "cpus-per-gpu" in stated:
        defaults.pop("cpus-per-task", None)
    if stated & {"exclude", "relative"}:  # it cannot have all of the job's nodes
        defaults.pop("nodes", None)
    return read_request("srun", list(defaults.items()), given)


def shape_of(request: JobRequest, env: Mapping[str, str], is_nested: bool) -> StepShape:
    """Returns a step's shape. One that a task starts overlaps, or it would wait for that task."""
    per_gpu = env.get("SLURM_CPUS_PER_GPU", "")
    has_no_gpus = request.stated.get("gres", "").lower() == "none"
    per_node = request.gpus_per_node.number if request.gpus_per_node else None
    binding = re.fullmatch(_GPU_BINDING, request.stated.get("gpu-bind", ""), re.ASCII)
    is_exact = request.has("exact") or request.has("exclusive") or request.cpus_per_task is not None
    return StepShape(
        tasks=request.ntasks,
        nodes=request.nodes,
        tasks_per_node=request.ntasks_per_node,
        tasks_per_gpu=request.ntasks_per_gpu,
        cpus_per_task=request.cpus_per_task,
        cpus_per_gpu=request.cpus_per_gpu or (int(per_gpu) if per_gpu.isdecimal() else None),
        gpus=request.gpus.number if request.gpus else None,
        gpus_per_node=0 if has_no_gpus else per_node,
        gpus_per_task=request.gpus_per_task.number if request.gpus_per_task else None,
        gpu_bind=binding[1] if binding else "",
        required=hosts_in(request, "nodelist") + hosts_in(request, "nodefile"),
        excluded=hosts_in(request, "exclude"),
        relative=_number(request, "relative") or 0,
        is_cyclic=_distribution(request) == "cyclic",
        is_exact=is_exact and not request.has("whole"),
        overlaps=request.has("overlap") or is_nested,
        overcommits=request.has("overcommit"),
    )


def limits_of(request: JobRequest) -> StepLimits:
    return StepLimits(
        kills_on_failure=bool(_number(request, "kill-on-bad-exit", bare=1)),
        after_first_exit=_number(request, "wait") or None,
        time_limit=request.time_limit or None,
        most_wait=most_wait(request),
    )


def most_wait(request: JobRequest) -> int | None:
    """Returns the seconds for which `--immediate` waits for room."""
    return _number(request, "immediate", bare=1)


def ignored_in(request: JobRequest) -> dict[str, str]:
    """Returns the options whose values a step cannot honour, each with the reason."""
    ignored, stated = {}, request.stated
    if stated.get("mpi", "none") != "none":
        ignored["--mpi"] = "dibs has no PMI server, so an MPI program needs mpirun"
    if "gpu-bind" in stated and not re.fullmatch(_GPU_BINDING, stated["gpu-bind"], re.ASCII):
        ignored["--gpu-bind"] = "dibs binds by none, per_task:N, single:N and map_gpu:N,..."
    if _distribution(request) not in ("block", "cyclic", "*"):
        ignored["--distribution"] = "dibs lays tasks out as block or cyclic"
    return ignored


def exported_to_tasks(request: JobRequest, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables of `srun` that its tasks get, by `--export`."""
    entries = entries_of(request.stated.get("export", "ALL")) or ["ALL"]
    kept = {name: value for name, value in env.items() if name.startswith(_ALWAYS_KEPT)}
    if any(entry.upper() == "ALL" for entry in entries):
        kept = dict(env)
    for name, equals, value in (entry.partition("=") for entry in entries):
        if name and (equals or name in env):
            kept[name] = value if equals else env[name]
    if request.name:
        kept["SLURM_JOB_NAME"] = request.name
    if request.cpus_per_task:
        kept["SLURM_CPUS_PER_TASK"] = str(request.cpus_per_task)
    if request.ntasks_per_node:
        kept["SLURM_NTASKS_PER_NODE"] = str(request.ntasks_per_node)
    return kept


def process_setting(request: JobRequest) -> tuple[int, dict[str, int]]:
    """Returns the umask and the soft limits that tasks take from `srun`."""
    names = request.stated.get("propagate", "").lower().split(",")
    chosen = [name for name in RLIMITS if name in names or names in ([""], ["all"])]
    limits = {name.upper(): resource.getrlimit(RLIMITS[name])[0] for name in chosen}
    return surroundings()["umask"], limits


def directory_of(request: JobRequest) -> str:
    return os.path.abspath(request.stated.get("chdir") or os.curdir)


def _distribution(request: JobRequest) -> str:
    """Returns the part of `--distribution` that is about nodes."""
    return re.split("[:,]", request.stated.get("distribution") or "block")[0].lower()


def _number(request: JobRequest, option: str, bare: int | None = None) -> int | None:
    """Returns an option's whole number, or `bare` if it is given without one."""
    if (text := request.stated.get(option)) is None:
        return None
    if not text and bare is not None:
        return bare
    if not re.fullmatch("[0-9]{1,9}", text):
        raise BadValue(f"Invalid --{option} specification {quote(text)}: write a whole number")
    return int(text)
