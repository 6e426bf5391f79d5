"""The fields that `squeue` can show."""

import time
from collections.abc import Callable

from dibs.slurm import annotations
from dibs.slurm.queries.arguments import CLUSTER
from dibs.slurm.queries.columns import ColumnField
from dibs.slurm.queries.jobs import STATES, SlurmJob, resource_list, unix_ids
from dibs.slurm.queries.notation import host_list, short_duration, size, timestamp

# The letters of the fields that need no `details`, which make a reply twice as long.
PLAIN_LETTERS = frozenset("bcdegijlmprstuvyzABCDFGHIJKLMNOPQRSTUVWXY")
NULL = "(null)"

_Value = Callable[[SlurmJob], object]


def _field(
    letter: str, names: str, heading: str, value: _Value, by: _Value | None = None
) -> ColumnField:
    return ColumnField(letter, names, heading, value, by)


def _fixed(letter: str, names: str, heading: str, text: str) -> ColumnField:
    """Returns a field that is the same for every job of dibs."""
    return ColumnField(letter, names, heading, lambda _: text)


def _noted(letter: str, names: str, heading: str, key: str) -> ColumnField:
    return _field(letter, names, heading, lambda job: job.note(key) or NULL)


def _time(
    letter: str, names: str, heading: str, when: Callable[[SlurmJob], float | None]
) -> ColumnField:
    def order(job: SlurmJob) -> float:
        return int(when(job) or 2**62)

    return _field(letter, names, heading, lambda job: timestamp(when(job), "N/A"), order)


def _limit(
    letter: str, names: str, heading: str, spent: Callable[[SlurmJob], float]
) -> ColumnField:
    def seconds(job: SlurmJob) -> float:
        return max(0, job.time_limit - int(spent(job))) if job.time_limit else float("inf")

    def value(job: SlurmJob) -> str:
        return short_duration(seconds(job)) if job.time_limit else "UNLIMITED"

    return ColumnField(letter, names, heading, value, seconds, is_cut=False)


def _nodes_or_reason(job: SlurmJob) -> str:
    has_reason = job.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")
    return f"({job.reason})" if has_reason else job.node_list


def _pending_seconds(job: SlurmJob) -> int:
    return int(max(0, (job.started or job.ended or time.time()) - job.brief["queued_at"]))


def _wait_status(job: SlurmJob) -> int:
    return int(job.run.get("exit_code", 0) << 8 | job.run.get("signal", 0))


def _rank(job: SlurmJob) -> tuple[int, int, int]:
    return job.priority, -job.brief.get("position", 0), -job.brief["number"]


def sharing(job: SlurmJob) -> str:
    return "OK" if job.note(annotations.EXCLUSIVE) is None else "NO"


def may_requeue(job: SlurmJob) -> int:
    return int(job.note(annotations.NO_REQUEUE) is None)


# Those with a letter are in the order of `%all`.
# fmt: off
FIELDS = (
    _field("a", "account", "ACCOUNT", lambda j: j.account or NULL),
    _field("b", "tres-per-node gres", "TRES_PER_NODE",
           lambda j: f"gres:{j.gres}" if j.gres else "N/A"),
    _field("c", "mincpus", "MIN_CPUS", lambda j: j.cpus_per_node),
    _fixed("d", "mintmpdisk", "MIN_TMP_DISK", "0"),
    _time("e", "endtime", "END_TIME", lambda j: j.end_or_forecast),
    _noted("f", "feature", "FEATURES", annotations.CONSTRAINT),
    _field("g", "groupname", "GROUP", lambda j: unix_ids(j.brief["user"])[2]),
    _field("h", "oversubscribe", "OVER_SUBSCRIBE", sharing),
    _field("i", "jobarrayid", "JOBID", lambda j: j.label, lambda j: j.order),
    _field("j", "name", "NAME", lambda j: j.brief["name"]),
    _noted("k", "comment", "COMMENT", annotations.COMMENT),
    _limit("l", "timelimit", "TIME_LIMIT", lambda _: 0),
    _field("m", "minmemory", "MIN_MEMORY", lambda j: size(j.mebibytes), lambda j: j.mebibytes),
    _field("n", "reqnodes", "REQ_NODES", lambda j: host_list(j.brief.get("node", ()))),
    _field("o", "command", "COMMAND", lambda j: j.command or NULL),
    _field("p", "priority", "PRIORITY", lambda j: f"{j.priority / 2**32:.14f}", _rank),
    _field("q", "qos", "QOS", lambda j: j.qos),
    _field("r", "reason", "REASON", lambda j: j.reason),
    _fixed("s", "selectjobinfo", "", ""),
    _field("t", "statecompact", "ST", lambda j: STATES[j.state]),
    _field("u", "username", "USER", lambda j: j.brief["user"]),
    _fixed("v", "reservation", "RESERVATION", NULL),
    _noted("w", "wckey", "WCKEY", annotations.WCKEY),
    _field("x", "excnodes", "EXC_NODES", lambda j: host_list(j.brief.get("exclude_node", ()))),
    _fixed("y", "nice", "NICE", "0"),
    _fixed("z", "sct", "S:C:T", "*:*:*"),
    _field("A", "jobid", "JOBID", lambda j: j.number),
    _field("B", "batchhost", "EXEC_HOST", lambda j: j.hosts[0] if j.hosts else "n/a"),
    _field("C", "numcpus", "CPUS", lambda j: j.cpus),
    _field("D", "numnodes", "NODES", lambda j: j.nodes),
    _field("E", "dependency", "DEPENDENCY", lambda j: j.dependency or NULL),
    _field("F", "arrayjobid", "ARRAY_JOB_ID", lambda j: j.array_number or j.number),
    _field("G", "groupid", "GROUP", lambda j: unix_ids(j.brief["user"])[1]),
    _fixed("H", "sockets", "SOCKETS_PER_NODE", "*"),
    _fixed("I", "cores", "CORES_PER_SOCKET", "*"),
    _fixed("J", "threads", "THREADS_PER_CORE", "*"),
    _field("K", "arraytaskid", "ARRAY_TASK_ID", lambda j: j.indices or "N/A",
           lambda j: j.brief.get("array_index", -1)),
    _limit("L", "timeleft", "TIME_LEFT", lambda j: j.elapsed),
    _field("M", "timeused", "TIME", lambda j: short_duration(j.elapsed), lambda j: int(j.elapsed))
        ._replace(is_cut=False),
    _field("N", "nodelist", "NODELIST", lambda j: j.node_list),
    _fixed("O", "contiguous", "CONTIGUOUS", "0"),
    _field("P", "partition", "PARTITION", lambda j: j.brief["queue"]),
    _field("Q", "prioritylong", "PRIORITY", lambda j: j.priority, _rank),
    _field("R", "reasonlist", "NODELIST(REASON)", _nodes_or_reason),
    _time("S", "starttime", "START_TIME", lambda j: j.start_or_forecast),
    _field("T", "state", "STATE", lambda j: j.state),
    _field("U", "userid", "UID", lambda j: unix_ids(j.brief["user"])[0]),
    _time("V", "submittime", "SUBMIT_TIME", lambda j: j.brief["queued_at"]),
    _fixed("W", "licenses", "LICENSES", NULL),
    _fixed("X", "corespec", "CORE_SPEC", "N/A"),
    _fixed("Y", "schednodes", "SCHEDNODES", NULL),
    _field("Z", "workdir", "WORK_DIR", lambda j: j.brief.get("cwd") or NULL),

    _time("", "accruetime", "ACCRUE_TIME", lambda j: j.eligible),
    _field("", "batchflag", "BATCH_FLAG", lambda j: int(j.is_batch)),
    _fixed("", "cluster", "CLUSTER", CLUSTER),
    _field("", "cpus-per-task", "CPUS_PER_TASK", lambda j: j.count(annotations.CPUS_PER_TASK) or 1),
    _fixed("", "deadline", "DEADLINE", "N/A"),
    _time("", "eligibletime", "ELIGIBLE_TIME", lambda j: j.eligible),
    _field("", "exit_code", "EXIT_CODE", _wait_status),
    _field("", "maxcpus", "MAX_CPUS", lambda j: j.cpus),
    _field("", "maxnodes", "MAX_NODES", lambda j: j.nodes),
    _field("", "ntpernode", "NTASKS_PER_NODE", lambda j: j.count(annotations.NTASKS_PER_NODE) or 0),
    _field("", "numtasks", "TASKS", lambda j: j.tasks),
    _field("", "pendingtime", "PENDING_TIME", _pending_seconds),
    _field("", "requeue", "REQUEUE", may_requeue),
    _field("", "restartcnt", "RESTART_COUNT", lambda j: j.restarts),
    _field("", "stderr", "STDERR", lambda j: j.stderr or NULL),
    _fixed("", "stdin", "STDIN", "/dev/null"),
    _field("", "stdout", "STDOUT", lambda j: j.brief.get("output_path", NULL)),
    _field("", "tres-alloc tres", "TRES_ALLOC", lambda j: resource_list(j.resources().items())),
    # dibs gives each node of a job the same, so all of a request is in `tres-per-node`.
    _fixed("", "tres-per-job", "TRES_PER_JOB", "N/A"),
    _fixed("", "tres-per-task", "TRES_PER_TASK", "N/A"),
)
# fmt: on
