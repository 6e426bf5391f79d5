"""Works out what a request needs on each node. dibs gives every node of a job the same."""

from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.slurm.request import JobRequest

_MOST_NODES = 4096


class JobSize(NamedTuple):
    """A job's nodes and tasks, with Slurm's defaults, and what each node gives it."""

    nodes: int
    tasks: int
    cpus: int
    gpus: int
    gpu_model: str | None
    memory_mib: int | None  # None if unstated, and 0 for all of the node's

    @property
    def tasks_on_nodes(self) -> list[int]:
        """The number of tasks on each node. The first nodes get those that are left over."""
        each, over = divmod(self.tasks, self.nodes)
        return [each + (nth < over) for nth in range(self.nodes)]


def size_of(request: JobRequest, least_nodes: int = 1) -> JobSize:
    """Returns the size of a job. It has `least_nodes` at least, as far as --nodes allows."""
    per_task = request.gpus_per_task.number if request.gpus_per_task else 0
    in_all = request.gpus.number if request.gpus else 0
    per_node = request.gpus_per_node.number if request.gpus_per_node else 0
    tasks = request.ntasks
    if not tasks and not request.ntasks_per_node and in_all and per_task:
        tasks = _shared_out(in_all, per_task)

    nodes = max(
        request.nodes or 1,
        least_nodes,
        _shared_out(tasks, request.ntasks_per_node) if tasks and request.ntasks_per_node else 1,
        _shared_out(in_all, per_node) if per_node else 1,
    )
    nodes = min(nodes, request.max_nodes or nodes, tasks or nodes)
    if nodes > _MOST_NODES:
        raise Invalid(f"a job may have {_MOST_NODES} nodes, not {nodes}")
    gpus = per_node or _shared_out(in_all, nodes)
    if not tasks and request.ntasks_per_gpu and gpus:
        tasks = request.ntasks_per_gpu * (in_all or gpus * nodes)
    tasks = tasks or nodes * (request.ntasks_per_node or 1)
    tasks_here = _shared_out(tasks, nodes)
    gpus = max(gpus, per_task * tasks_here)
    if not gpus and request.ntasks_per_gpu:
        gpus = _shared_out(tasks_here, request.ntasks_per_gpu)

    if request.cpus_per_gpu and gpus:
        cpus = max(request.cpus_per_gpu * gpus, tasks_here)
    else:
        cpus = (request.cpus_per_task or 1) * (1 if request.has("overcommit") else tasks_here)
    cpus = max(cpus, request.min_cpus or 1)
    memory = _memory_mib(request, cpus, gpus)
    return JobSize(nodes, tasks, cpus, gpus, _gpu_model(request) if gpus else None, memory)


def _memory_mib(request: JobRequest, cpus: int, gpus: int) -> int | None:
    if request.mem_per_cpu is not None:
        return request.mem_per_cpu * cpus
    if request.mem_per_gpu is not None and gpus:
        return request.mem_per_gpu * gpus
    return request.mem


def _gpu_model(request: JobRequest) -> str | None:
    counts = (request.gpus_per_node, request.gpus, request.gpus_per_task)
    return next((each.model for each in counts if each and each.model), None)


def _shared_out(total: int, among: int) -> int:
    """Returns the quotient, rounded up."""
    return -(-total // among)
