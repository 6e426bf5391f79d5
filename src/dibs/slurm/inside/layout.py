"""Decides which nodes, CPUs and GPUs of a job the tasks of a step get, by the rules of `srun`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.text import plural

_UNABLE = "Unable to create step for job {job}: "
_NO_SUCH_NODES = _UNABLE + "Requested node configuration is not available"
_TOO_FEW_CPUS = _UNABLE + "More processors requested than permitted"
_TOO_FEW_GPUS = _UNABLE + "Insufficient GRES available in allocation"
# Slurm's default. With --overcommit, no count of CPUs keeps a mistyped number from being started.
_MOST_TASKS_PER_NODE = 512


class StepShape(NamedTuple):
    """What a step asks for, by its options or by the variables that stand for them."""

    tasks: int | None = None
    nodes: int | None = None
    tasks_per_node: int | None = None
    tasks_per_gpu: int | None = None
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    gpu_bind: str = ""
    required: Sequence[str] = ()
    excluded: Sequence[str] = ()
    relative: int = 0
    is_cyclic: bool = False
    is_exact: bool = False  # it takes only the CPUs that its tasks need, and not all of a node's
    overlaps: bool = False
    overcommits: bool = False


class Room(NamedTuple):
    """What a job has on one node, or what its steps have left of that."""

    names: Sequence[str]
    cpus: int
    gpus: Sequence[int]  # by their places among the job's on that node


class Share(NamedTuple):
    """What a step gets on one node."""

    node: int  # its rank in the job
    ranks: Sequence[int]
    cpus: int
    gpus: Sequence[int]
    gpus_of_tasks: Sequence[Sequence[int]]


class Layout:
    """A step's size, checked against its job. Making one raises if the job could never hold it."""

    def __init__(
        self, shape: StepShape, whole: Sequence[Room], job: str, warn: Callable[[str], None]
    ) -> None:
        self._shape, self._whole = shape, whole
        ranks = {name: n for n, room in reversed(list(enumerate(whole))) for name in room.names}
        if not set(shape.required) <= ranks.keys():
            raise Invalid(_NO_SUCH_NODES.format(job=job))
        self._required = list(dict.fromkeys(ranks[name] for name in shape.required))
        left_out = {*range(shape.relative), *(ranks.get(name) for name in shape.excluded)}
        others = (n for n in range(len(whole)) if n not in left_out and n not in self._required)
        self._candidates = [*self._required, *others]
        if (shape.nodes or 0) > len(whole):
            raise Invalid(f"Only allocated {len(whole)} nodes asked for {shape.nodes}")
        if max(shape.nodes or 1, 1) > len(self._candidates):
            raise Invalid(_NO_SUCH_NODES.format(job=job))
        self._counts = self._count_tasks(warn)
        self.tasks = sum(self._counts)
        if shape.overcommits and self._counts[0] > max(_MOST_TASKS_PER_NODE, whole[0].cpus):
            raise Invalid(
                f"{_UNABLE.format(job=job)}a node runs {_MOST_TASKS_PER_NODE} tasks of a step, or "
                f"one for each CPU, and not {self._counts[0]}"
            )
        if self.place(whole) is None:
            lacks_gpus = any(self._gpus_needed(0, room) > len(room.gpus) for room in whole)
            raise Invalid((_TOO_FEW_GPUS if lacks_gpus else _TOO_FEW_CPUS).format(job=job))

    def place(self, free: Sequence[Room]) -> list[Share] | None:
        """Returns the step's share of each of its nodes, or None if it has to wait."""
        rooms = self._whole if self._shape.overlaps else free
        chosen = [n for n in self._candidates if self._fits(n, rooms[n], len(self._counts) - 1)]
        chosen = chosen[: len(self._counts)]
        needed = self._required[: len(self._counts)]
        if len(chosen) < len(self._counts) or not set(needed) <= set(chosen):
            return None
        shares = []
        for nth, (node, ranks) in enumerate(zip(sorted(chosen), self._ranks(), strict=True)):
            if not self._fits(node, rooms[node], nth):
                return None
            gpus = rooms[node].gpus[: self._gpus_needed(nth, self._whole[node])]
            cpus = self._cpus_needed(nth, self._whole[node])
            shares.append(Share(node, ranks, cpus, gpus, self._bound(gpus, len(ranks))))
        return shares

    def _count_tasks(self, warn: Callable[[str], None]) -> list[int]:
        """Returns the number of tasks on each node of the step."""
        shape, per_node = self._shape, self._shape.tasks_per_node
        nodes, tasks = shape.nodes or len(self._candidates), shape.tasks
        if not tasks and shape.tasks_per_gpu:
            each = shape.gpus_per_node or len(self._whole[0].gpus)
            tasks = shape.tasks_per_gpu * (shape.gpus or each * nodes)
        if not tasks and shape.gpus and shape.gpus_per_task and not per_node:
            tasks = shape.gpus // shape.gpus_per_task
        tasks = tasks or nodes * (per_node or 1)
        if tasks < nodes:
            warn(f"with fewer tasks than nodes, the step uses {tasks} of its {nodes} nodes")
            nodes = tasks
        if per_node and tasks > per_node * nodes:
            warn(
                f"--ntasks-per-node={per_node} has no effect, since it leaves no room for {tasks} "
                f"tasks on {plural(nodes, 'node')}"
            )
        return _spread(tasks, nodes)

    def _ranks(self) -> list[Sequence[int]]:
        counts = self._counts
        if self._shape.is_cyclic:
            return [list(range(nth, self.tasks, len(counts))) for nth in range(len(counts))]
        starts = [sum(counts[:nth]) for nth in range(len(counts))]
        return [list(range(start, start + n)) for start, n in zip(starts, counts, strict=True)]

    def _fits(self, node: int, room: Room, nth: int) -> bool:
        whole = self._whole[node]
        has_cpus = self._cpus_needed(nth, whole) <= room.cpus
        return has_cpus and self._gpus_needed(nth, whole) <= len(room.gpus)

    def _cpus_needed(self, nth: int, whole: Room) -> int:
        shape, tasks = self._shape, self._counts[nth]
        least = tasks * (shape.cpus_per_task or 1)
        if shape.overcommits:
            least = min(least, whole.cpus)
        if not shape.is_exact:
            return max(least, whole.cpus)
        if shape.cpus_per_task:
            return least
        by_gpus = (shape.cpus_per_gpu or 0) * self._gpus_needed(nth, whole)
        return max(least, min(by_gpus, whole.cpus))

    def _gpus_needed(self, nth: int, whole: Room) -> int:
        shape, tasks = self._shape, self._counts[nth]
        by_tasks = (shape.gpus_per_task or 0) * tasks
        if shape.gpus_per_node is not None:
            return max(shape.gpus_per_node, by_tasks)
        if shape.gpus is not None:
            return max(_spread(shape.gpus, len(self._counts))[nth], by_tasks)
        if shape.gpus_per_task is not None:
            return by_tasks
        if shape.tasks_per_gpu:
            return min(-(-tasks // shape.tasks_per_gpu), len(whole.gpus))
        return len(whole.gpus)

    def _bound(self, gpus: Sequence[int], tasks: int) -> list[Sequence[int]]:
        """Returns the GPUs that each task on a node sees, of those that the step has there."""
        shape = self._shape
        kind, _, value = shape.gpu_bind.partition(":")
        if not kind and shape.gpus_per_task:
            kind, value = "per_task", str(shape.gpus_per_task)
        elif not kind and shape.tasks_per_gpu:
            kind, value = "single", str(shape.tasks_per_gpu)
        if not gpus or kind not in ("per_task", "single", "map_gpu"):
            return [gpus] * tasks
        numbers = [int(each) for each in value.split(",")]
        if kind == "map_gpu":
            places = [[numbers[task % len(numbers)]] for task in range(tasks)]
        elif kind == "single":
            places = [[task // numbers[0]] for task in range(tasks)]
        else:
            each = min(numbers[0], len(gpus))
            places = [list(range(n * each, (n + 1) * each)) for n in range(tasks)]
        return [list(dict.fromkeys(gpus[place % len(gpus)] for place in own)) for own in places]


def _spread(total: int, among: int) -> list[int]:
    each, over = divmod(total, among)
    return [each + (nth < over) for nth in range(among)]
