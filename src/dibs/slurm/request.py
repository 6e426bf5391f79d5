"""What the options of `sbatch`, `srun` or `salloc` ask for, read and checked."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple, TypeVar

from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.slurm import values
from dibs.slurm.options import Treatment, options_of
from dibs.slurm.parser import BadValue, Given
from dibs.slurm.times import read_moment
from dibs.slurm.values import Condition, GpuCount, JobArray, TimeWarning

T = TypeVar("T")

# An option from a later source displaces its rivals from an earlier one.
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_CPUS = ("cpus-per-task", "cpus-per-gpu")
_MAY_BE_EMPTY = ("array", "gpus", "gpus-per-node", "gpus-per-task")  # which then lifts the option
_RIVALS = (_MEMORY, _CPUS, ("requeue", "no-requeue"), ("nodelist", "nodefile"))
# Values, by their start, that are treated otherwise than their option.
_BY_VALUE = {
    ("distribution", "arbitrary"): ("refused", "tasks are laid out in blocks"),
    ("distribution", "plane"): ("refused", "tasks are laid out in blocks"),
    ("exclusive", "user"): ("harmless", "only a plain --exclusive takes whole nodes"),
    ("exclusive", "mcs"): ("harmless", "only a plain --exclusive takes whole nodes"),
    ("kill-on-invalid-dep", "no"): ("harmless", "a job that can never start is cancelled"),
}
_REFUSED_CONDITIONS = {
    "after": "a job can wait for another's end, with afterany, but not for its start",
    "aftercorr": "wait for the whole array, with afterok, or for one task, as in afterok:123_4",
}


class JobRequest(NamedTuple):
    """The options of one command. None is unstated: Slurm's defaults are not filled in."""

    command: str  # sbatch, srun or salloc
    stated: Mapping[str, str]  # every option as written, by its long name; "" for a switch
    name: str | None = None
    partition: str | None = None
    nodes: int | None = None  # the least, of a range
    max_nodes: int | None = None
    ntasks: int | None = None
    ntasks_per_node: int | None = None
    ntasks_per_gpu: int | None = None
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    min_cpus: int | None = None
    gpus: GpuCount | None = None  # for the whole job
    gpus_per_node: GpuCount | None = None  # also from --gres
    gpus_per_task: GpuCount | None = None
    other_gres: Mapping[str, GpuCount] = {}
    mem: int | None = None  # MiB on each node, and 0 for all of it
    mem_per_cpu: int | None = None
    mem_per_gpu: int | None = None
    time_limit: int | None = None  # seconds, and 0 for no limit
    signal: TimeWarning | None = None
    array: JobArray | None = None
    dependency: tuple[Condition, ...] = ()
    append: bool | None = None  # from --open-mode
    begin: datetime | None = None

    def has(self, option: str) -> bool:
        return option in self.stated

    def treated_as(self, treatment: Treatment) -> dict[str, str]:
        """Returns the stated options that are harmless, or refused, each with the reason."""
        options = options_of(self.command)
        rows = (options[name] for name in self.stated)
        found = {f"--{row.flag.name}": row.why for row in rows if row.treatment == treatment}
        for (name, start), (kind, why) in _BY_VALUE.items():
            if kind == treatment and self.stated.get(name, "").lower().startswith(start):
                found[f"--{name}={start}"] = why
        return found


def read_request(command: str, *sources: Given) -> JobRequest:
    """Returns what the options ask for. A later source, and a later option in one, wins."""
    stated = _merged(sources)

    def read(name: str, reader: Callable[[str], T]) -> T | None:
        if name not in stated or (name in _MAY_BE_EMPTY and not stated[name]):
            return None
        try:
            return reader(stated[name])
        except ValueError as error:
            raise BadValue(
                f"Invalid --{name} specification {quote(stated[name])}: {error}"
            ) from None

    gres = read("gres", values.generic_resources) or {}
    per_task = read("tres-per-task", values.generic_resources) or {}
    gpus_per_node = read("gpus-per-node", values.gpu_count)
    if (in_gres := gres.pop("gpu", None)) and not gpus_per_node:
        gpus_per_node = in_gres
    if (per_socket := read("gpus-per-socket", values.gpu_count)) and not gpus_per_node:
        sockets = read("sockets-per-node", values.positive) or 1
        gpus_per_node = per_socket._replace(number=per_socket.number * sockets)
    cpus = per_task.pop("cpu", None)
    gpus_per_task = per_task.pop("gpu", None)
    nodes = read("nodes", values.node_range)
    read("exclusive", _check_exclusive)
    return JobRequest(
        command,
        stated,
        name=stated.get("job-name") or None,
        partition=stated.get("partition") or None,
        nodes=nodes[0] if nodes else None,
        max_nodes=nodes[1] if nodes else None,
        ntasks=read("ntasks", values.positive),
        ntasks_per_node=read("ntasks-per-node", values.count) or None,
        ntasks_per_gpu=read("ntasks-per-gpu", values.positive),
        cpus_per_task=read("cpus-per-task", values.positive) or (cpus.number if cpus else None),
        cpus_per_gpu=read("cpus-per-gpu", values.positive),
        min_cpus=read("mincpus", values.count) or None,
        gpus=read("gpus", values.gpu_count),
        gpus_per_node=gpus_per_node,
        gpus_per_task=read("gpus-per-task", values.gpu_count) or gpus_per_task,
        other_gres=per_task | gres,
        mem=read("mem", values.mebibytes),
        mem_per_cpu=read("mem-per-cpu", values.mebibytes),
        mem_per_gpu=read("mem-per-gpu", values.mebibytes),
        time_limit=read("time", values.time_limit),
        signal=read("signal", values.time_warning),
        array=read("array", values.job_array),
        dependency=read("dependency", values.conditions) or (),
        append=read("open-mode", _appends),
        begin=read("begin", read_moment),
    )


def refuse_unsupported(request: JobRequest) -> None:
    """Raises if the job would do something else without an option that dibs cannot honour."""
    if refused := describe_refused(request):
        raise Invalid("; ".join(refused))


def describe_refused(request: JobRequest) -> list[str]:
    refused = request.treated_as("refused")
    for kind, _ in request.dependency:
        if kind in _REFUSED_CONDITIONS:
            refused[f"--dependency={kind}"] = _REFUSED_CONDITIONS[kind]
    if "?" in request.stated.get("dependency", "") and request.dependency[1:]:
        refused["? in --dependency"] = "a job waits for all its conditions, with commas between"
    return list(_by_reason(refused, "is not supported", "are not supported"))


def describe_ignored(ignored: Mapping[str, str]) -> list[str]:
    """Returns remarks that name each of these options once, given the reason for each."""
    return list(_by_reason(ignored, "has no effect", "have no effect"))


def _by_reason(reasons: Mapping[str, str], singular: str, plural: str) -> Iterator[str]:
    for why in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == why]
        yield f"{', '.join(names)} {plural if names[1:] else singular}: {why}"


def _merged(sources: tuple[Given, ...]) -> dict[str, str]:
    stated: dict[str, str] = {}
    for source in sources:
        own = dict(source)
        for rivals in _RIVALS:
            named = [name for name, _ in source if name in rivals]
            if len(set(named)) > 1 and rivals in (_MEMORY, _CPUS):
                raise Invalid(f"--{', --'.join(rivals)} are mutually exclusive")
            for loser in set(rivals).difference(named[-1:]):
                if named:
                    stated.pop(loser, None)
                    own.pop(loser, None)
        stated |= own
    return stated


def _check_exclusive(kind: str) -> None:
    if kind not in ("", "user", "mcs", "topo"):
        raise ValueError("leave the value out, or write user or mcs")


def _appends(mode: str) -> bool:
    # Slurm goes by the first letter.
    if not mode.lower().startswith(("a", "t")):
        raise ValueError("write append or truncate")
    return mode.lower().startswith("a")
