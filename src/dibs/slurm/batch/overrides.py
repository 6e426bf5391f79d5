"""Lets the flags of `dibs submit` win over a script's directives."""

import math
from collections.abc import Sequence
from typing import Any

from dibs.client.connection import Connection
from dibs.model.errors import Invalid
from dibs.model.options import DEPENDENCY_OPTIONS, split_gpus
from dibs.model.text import wire_to_os
from dibs.model.units import UNIT, parse_quantity, parse_size
from dibs.slurm import values
from dibs.slurm.batch.job import batch_job, request_of
from dibs.slurm.batch.script import read_script
from dibs.slurm.request import JobRequest, describe_ignored
from dibs.slurm.size import size_of

_GPUS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
# The options of sbatch that each of dibs's displaces, so that they are neither checked nor named.
_DISPLACES = {
    "cpus": ("exclusive", "mincpus"),
    "queue": ("partition",),
    "node": ("nodelist", "nodefile", "constraint"),
    "exclude_node": ("exclude",),
    "at": ("begin",),
    **dict.fromkeys(("retries", "no_preempt"), ("no-requeue",)),
    **dict.fromkeys(("gpus", "gpu_share", "devices"), (*_GPUS, "exclusive")),
    **dict.fromkeys(DEPENDENCY_OPTIONS, ("dependency",)),
}
_ONLY_FOR_SBATCH = ("wait", "parsable")


def submission_of(
    connection: Connection,
    path: str,
    text: str,
    arguments: Sequence[str],
    own: dict[str, Any],
    portable: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Returns a script's submission, and remarks. `own` has the fields of dibs's own flags."""
    script = read_script(text)
    displaced = {name for field in own for name in _DISPLACES.get(field, ())}
    request = _overridden(request_of(script, [], without=displaced), own)
    job = batch_job(connection, script, request, path, arguments, portable)
    fields = job.fields | own
    if job.size.cpus < (request.min_cpus or 0):  # the remarks say that it gets fewer
        fields["cpus"] = job.size.cpus
    fields["annotations"] = [*map("=".join, job.fields["annotations"].items())]
    fields["annotations"] += own.get("annotations", [])
    if "array" in own and "%" in own["array"] and "max_parallel" not in own:
        fields.pop("max_parallel", None)
    if own.keys() & {"gpu_share", "devices"} and "gpus" not in own:
        del fields["gpus"]
    unused = {f"--{name}": "only sbatch takes it" for name in _ONLY_FOR_SBATCH if request.has(name)}
    return fields, job.remarks + describe_ignored(unused)


def _overridden(request: JobRequest, own: dict[str, Any]) -> JobRequest:
    """Returns the request with what the flags state, so that the job's variables are true."""
    if "name" in own:
        request = request._replace(name=wire_to_os(own["name"]))
    if "queue" in own:
        request = request._replace(partition=own["queue"])
    if "nodes" in own:
        tasks = request.ntasks and max(request.ntasks, own["nodes"])
        request = request._replace(nodes=own["nodes"], max_nodes=own["nodes"], ntasks=tasks)
    if "array" in own:
        request = request._replace(array=_array(own["array"]))
    if own.keys() & {"gpus", "gpu_share", "devices"}:
        model, amount = split_gpus(own.get("gpus", own.get("devices", "").count(",") + 1))
        others = {k: v for k, v in request.other_gres.items() if k not in ("mps", "shard")}
        request = request._replace(
            gpus_per_node=values.GpuCount(math.ceil(amount / UNIT), model),
            gpus_per_task=None,
            other_gres=others,
        )
    if "cpus" in own:
        cpus = math.ceil(parse_quantity(own["cpus"]) / UNIT)
        each = max(1, cpus // size_of(request).tasks_on_nodes[0])
        request = request._replace(cpus_per_task=each, cpus_per_gpu=None, min_cpus=cpus)
    if "memory" in own:
        mebibytes = math.ceil(parse_size(own["memory"]) / 2**20)
        request = request._replace(mem=mebibytes or None, mem_per_cpu=None, mem_per_gpu=None)
    return request


def _array(text: str) -> values.JobArray:
    try:
        return values.job_array(text)
    except ValueError as error:
        raise Invalid(f"array: {error}") from None
