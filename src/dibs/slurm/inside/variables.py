"""The `SLURM_*` variables of a script and of a task, and a task's other variables on its node."""

import os
import pwd
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from dibs.model.loopback import is_loopback
from dibs.model.runners import FOLDER_VARIABLE, RunnerFacts
from dibs.slurm.file_symbols import NO_ARRAY_INDEX
from dibs.slurm.hostlist import compress_hosts
from dibs.slurm.inside.layout import Share

if TYPE_CHECKING:
    from dibs.slurm.runner_plan import RunnerPlan

CLUSTER_NAME = "dibs"

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# Has the number of threads that dibs gave the job, which tells those variables from a user's own.
_THREADS_MARK = "DIBS_THREADS"
_SEARCH_PATHS = ("PATH", "PYTHONPATH")
_IS_ENDPOINT = "is_host=1"


class NodeFacts(NamedTuple):
    """One node of a job, as its runner describes it."""

    name: str  # in dibs
    host: str  # in Slurm's variables
    cpus: int
    gpus: Sequence[int]
    cwd: str
    commands: str  # the folder of Slurm's commands
    env: Mapping[str, str]


def job_variables(
    plan: "RunnerPlan", facts: RunnerFacts, nodes: Sequence[NodeFacts]
) -> dict[str, str]:
    """Returns the variables of a job's script, which runs on its first node."""
    env, count = nodes[0].env, len(nodes)
    number, hosts = env["DIBS_JOB_NUMBER"], compress_hosts(node.host for node in nodes)
    each, over = divmod(plan["tasks"], count)
    found = plan["variables"] | {
        "SLURM_CLUSTER_NAME": CLUSTER_NAME,
        "SLURM_JOB_ID": number,
        "SLURM_JOBID": number,
        "SLURM_JOB_NAME": facts["name"],
        "SLURM_JOB_PARTITION": facts["queue"],
        "SLURM_JOB_NODELIST": hosts,
        "SLURM_NODELIST": hosts,
        "SLURM_JOB_NUM_NODES": str(count),
        "SLURM_NNODES": str(count),
        "SLURM_JOB_CPUS_PER_NODE": _counts(node.cpus for node in nodes),
        "SLURM_TASKS_PER_NODE": _counts(each + (nth < over) for nth in range(count)),
        "SLURM_NODE_ALIASES": "(null)",
    }
    found.setdefault("SLURM_SUBMIT_DIR", nodes[0].cwd)
    if restarts := int(env["DIBS_ATTEMPT"]) - 1:
        found["SLURM_RESTART_COUNT"] = str(restarts)
    if "DIBS_INDEX" in env:
        found["SLURM_ARRAY_JOB_ID"] = env.get("DIBS_GROUP_NUMBER", number)
        found["SLURM_ARRAY_TASK_ID"] = env["DIBS_INDEX"]
    if plan["submitted_by"] == "sbatch":
        first = nodes[0]
        found |= _of_process(first, first.cpus, len(first.gpus))
        found |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
        found |= {"SLURM_GTIDS": "0", "ENVIRONMENT": env.get("ENVIRONMENT", "BATCH")}
        if first.gpus:
            found["SLURM_JOB_GPUS"] = _listed(first.gpus)
    return found


def step_variables(
    step: int, shares: Sequence[Share], nodes: Sequence[NodeFacts], preserves: bool
) -> dict[str, str]:
    """Returns the variables that all tasks of a step share. With `preserves`, the job's stay."""
    tasks, count = str(sum(len(share.ranks) for share in shares)), str(len(shares))
    per_node = _counts(len(share.ranks) for share in shares)
    found = {
        "SLURM_STEP_ID": str(step),
        "SLURM_STEPID": str(step),
        "SLURM_STEP_NODELIST": compress_hosts(nodes[share.node].host for share in shares),
        "SLURM_STEP_NUM_NODES": count,
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_STEP_TASKS_PER_NODE": per_node,
    }
    if preserves:
        return found
    resized = {"SLURM_NNODES": count, "SLURM_TASKS_PER_NODE": per_node}
    return found | resized | {"SLURM_NTASKS": tasks, "SLURM_NPROCS": tasks}


def on_node(
    env: Mapping[str, str], origin: NodeFacts, node: NodeFacts, share: Share, nth: int
) -> dict[str, str]:
    """Returns the variables of `srun`, which runs on `origin`, for its tasks on its `nth` node.

    One that is as the job got it takes the value that the job got on that node, if any.
    """
    moved = {name: value for name, value in node.env.items() if name not in origin.env}
    for name, value in env.items():
        was, here = origin.env.get(name), node.env.get(name)
        if value != was:
            is_extended = name in _SEARCH_PATHS and was and here
            moved[name] = value.replace(was or "", here or "") if is_extended else value
        elif here is not None:
            moved[name] = here
    if node.commands not in (path := moved.get("PATH", os.defpath)).split(":"):
        moved["PATH"] = f"{node.commands}:{path}"
    if (threads := moved.get(_THREADS_MARK, "")).isdecimal():
        each = str(max(1, min(int(threads), share.cpus) // len(share.ranks)))
        moved |= {k: each for k, v in moved.items() if k.endswith("_THREADS") and v == threads}
    for name in ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS"):
        moved.pop(name, None)
    moved |= _of_process(node, share.cpus, len(share.gpus))
    return moved | {"SLURM_NODEID": str(nth), "SLURM_GTIDS": _listed(share.ranks)}


def task_variables(node: NodeFacts, share: Share, nth: int) -> dict[str, str]:
    """Returns what tells the `nth` task on a node from the others."""
    visible, places = node.env.get(_VISIBLE, "").split(","), share.gpus_of_tasks[nth]
    found = {"SLURM_PROCID": str(share.ranks[nth]), "SLURM_LOCALID": str(nth)}
    found[_VISIBLE] = ",".join(visible[place] for place in places)
    if places:
        found["SLURM_STEP_GPUS"] = _listed(node.gpus[place] for place in places)
    return found


def for_torchrun(node: NodeFacts, rank: int, env: Mapping[str, str]) -> dict[str, str]:
    """Returns what torchrun's c10d rendezvous needs on a node that goes by its address.

    It finds out whether it is the endpoint, and tells the others where it is, by its host name.
    """
    if node.host == node.name or is_loopback(node.host) or node.host == os.uname().nodename:
        return {}
    found = {"PET_LOCAL_ADDR": node.host}
    if env.get("PET_RDZV_CONF", "") in ("", _IS_ENDPOINT):
        found["PET_RDZV_CONF"] = "" if rank else _IS_ENDPOINT
    return found


def file_letters(job: Mapping[str, str], step: int) -> dict[str, str]:
    """Returns the values of `%j` and its like in a step's file names, given the job's variables."""
    number = job["SLURM_JOB_ID"]
    return {
        "j": number,
        "J": f"{number}.{step}",
        "s": str(step),
        "A": job.get("SLURM_ARRAY_JOB_ID", number),
        "a": job.get("SLURM_ARRAY_TASK_ID", NO_ARRAY_INDEX),
        "x": job["SLURM_JOB_NAME"],
        "u": _account(),
    }


def own_variables(env: Mapping[str, str], commands: str) -> dict[str, str]:
    """Returns what a runner adds to the variables that its node was given."""
    return {
        "PATH": f"{commands}:{env.get('PATH', os.defpath)}",
        "TMPDIR": env.get("TMPDIR", "/tmp"),
        "SLURM_TMPDIR": os.path.join(env[FOLDER_VARIABLE], "tmp"),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "SLURM_JOB_USER": _account(),
        "SLURM_PRIO_PROCESS": str(os.getpriority(os.PRIO_PROCESS, 0)),
    }


def _of_process(node: NodeFacts, cpus: int, gpus: int) -> dict[str, str]:
    found = dict.fromkeys(("SLURMD_NODENAME", "SLURM_TOPOLOGY_ADDR", "HOSTNAME"), node.host)
    found |= {"SLURM_TOPOLOGY_ADDR_PATTERN": "node", "SLURM_CPUS_ON_NODE": str(cpus)}
    return found | ({"SLURM_GPUS_ON_NODE": str(gpus)} if gpus else {})


def _account() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def _counts(numbers: Iterable[int]) -> str:
    """Returns a number for each node, written like `4(x2),3`."""
    runs = ((number, len(list(run))) for number, run in groupby(numbers))
    return ",".join(f"{number}(x{n})" if n > 1 else str(number) for number, n in runs)


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
