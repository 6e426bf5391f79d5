"""What a batch script asks for, as `dibs slurm explain` reports it. No server is asked."""

from typing import Any

from dibs.slurm import fitting
from dibs.slurm.batch.job import remarks_on, request_of
from dibs.slurm.batch.script import read_script
from dibs.slurm.batch.script_text import read_file, text_of
from dibs.slurm.request import describe_ignored, describe_refused
from dibs.slurm.size import size_of

_ONLY_IF = "it counts only where a node "


def explain(path: str | None) -> dict[str, Any]:
    """Returns the fields of the report. What the script does not state is None."""
    script = read_script(text_of(read_file(path)))
    request = request_of(script, [])
    size = size_of(request, len(fitting.hosts_in(request, "nodelist")) or 1)
    cpu_options = (request.ntasks, request.ntasks_per_node, request.ntasks_per_gpu)
    states_cpus = any((*cpu_options, request.cpus_per_task, request.cpus_per_gpu, request.min_cpus))
    gpu_options = (request.gpus, request.gpus_per_node, request.gpus_per_task)
    ignored = request.treated_as("harmless")
    ignored |= dict.fromkeys(fitting.site_resources(request), _ONLY_IF + "offers that resource")
    if request.stated.get("constraint"):
        ignored["--constraint"] = _ONLY_IF + "has such a label or GPU"
    unread = [f"line {number}: {line.strip()}" for number, line in script.unread.items()]
    return {
        "name": request.name,
        "nodes": size.nodes if request.nodes or size.nodes > 1 else None,
        "gpus_per_node": size.gpus if size.gpus or any(gpu_options) else None,
        "gpu_model": size.gpu_model,
        "cpus_per_node": size.cpus if states_cpus else None,
        "memory_mib_per_node": size.memory_mib,
        "time_limit_s": request.time_limit,
        "partition": request.partition,
        "array": list(request.array.indices) if request.array else None,
        "max_parallel": request.array.max_parallel if request.array else None,
        "ignored": [*ignored, *unread],
        "refused": describe_refused(request),
        "remarks": remarks_on(script, request) + describe_ignored(ignored),
    }
