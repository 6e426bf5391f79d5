"""A dibs job as Slurm would describe it: its id, its state and its reason, its size and times."""

import grp
import math
import pwd
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from dibs.model.text import wire_to_os
from dibs.slurm import annotations
from dibs.slurm.queries import notation

Brief = dict[str, Any]

# Each state, with its short form. dibs has no use for those from SUSPENDED on, but people ask.
STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "OUT_OF_MEMORY": "OOM",
    "REQUEUED": "RQ",
    "SUSPENDED": "S",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
UNFINISHED_STATES = frozenset({"PENDING", "RUNNING", "COMPLETING"})

_STATE_OF_OUTCOME = {
    "completed": "COMPLETED",
    "timed_out": "TIMEOUT",
    "lost": "NODE_FAIL",
    "evicted": "PREEMPTED",
    "requeued": "REQUEUED",
    "cancelled": "CANCELLED",
}
_REASON_OF_END = {"TIMEOUT": "TimeLimit", "NODE_FAIL": "NodeDown", "OUT_OF_MEMORY": "OutOfMemory"}
# Any other reason of dibs's is that what the job needs is in use.
_REASON_OF_WAIT = {
    "held": "JobHeldUser",
    "approval": "JobHeldAdmin",
    "dependency": "Dependency",
    **dict.fromkeys(("not_before", "window"), "BeginTime"),
    "max_parallel": "JobArrayTaskLimit",
    "budget": "AssocGrpGRESMinutes",
    **dict.fromkeys(("owner_disabled", "no_account", "untrusted"), "InvalidAccount"),
    "queue_closed": "PartitionDown",
    **dict.fromkeys(("no_worker", "nodes_closed", "files_elsewhere"), "ReqNodeNotAvail"),
    "maintenance": "ReqNodeNotAvail, Reserved for maintenance",
    "booked": "Reservation",
    **dict.fromkeys(("no_node_fits", "affinity"), "BadConstraints"),
    **dict.fromkeys(("capability", "guarantee", "no_preempt"), "QOSGrpGRES"),
    **dict.fromkeys(("local_gpu_limit", "user_gpu_limit"), "QOSMaxGRESPerUser"),
    **dict.fromkeys(("local_job_limit", "cpu_job_limit", "cloud_limit"), "QOSGrpJobsLimit"),
    **dict.fromkeys(("user_cloud_limit", "team_cloud_limit"), "QOSMaxJobsPerUserLimit"),
    **dict.fromkeys(("reserved", "next_step"), "Priority"),
    "cancel_settle": "Cleaning",
    **dict.fromkeys(("changing", "starting"), "None"),
}
_NOT_ELIGIBLE = ("JobHeldUser", "JobHeldAdmin", "Dependency", "BeginTime", "JobArrayTaskLimit")
_DEPENDENCY_KINDS = {"after": "afterok", "after_any": "afterany", "after_failed": "afternotok"}


def read_state(word: str) -> str | None:
    """Returns the state with this name or short form, in either case."""
    return next((name for name, short in STATES.items() if word.upper() in (name, short)), None)


class SlurmJob:
    """A job's latest run or, given `attempt`, an earlier one.

    Those of an array's jobs that never started may be folded into one, which has all their briefs.
    """

    def __init__(self, brief: Brief, attempt: Brief | None = None) -> None:
        self.brief, self.members = brief, [brief]
        self.attempts: list[Brief] = brief.get("attempts", [])
        status = brief["status"]
        is_waiting = status in ("pending", "blocked")
        self.run: Brief = attempt or (self.attempts[-1] if self.attempts and not is_waiting else {})
        if attempt or status == "failed":
            ran_out = self.run.get("out_of_memory") and self.run["outcome"] in ("failed", "stopped")
            ending = _STATE_OF_OUTCOME.get(self.run.get("outcome", ""), "FAILED")
            self.state = "OUT_OF_MEMORY" if ran_out else ending
            if not attempt and ending not in _REASON_OF_END and not ran_out:
                self.state = "FAILED"
        elif brief.get("stopping"):
            self.state = "COMPLETING"
        else:
            self.state = "PENDING" if is_waiting else status.upper()

    # Identity

    @property
    def array_number(self) -> int | None:
        return self.brief["group_number"] if "array_index" in self.brief else None

    @property
    def is_folded(self) -> bool:
        return len(self.members) > 1

    @property
    def number(self) -> int:
        return int(self.brief["group_number" if self.is_folded else "number"])

    @property
    def order(self) -> tuple[int, int]:
        return self.array_number or self.number, self.brief["number"]

    @property
    def indices(self) -> str | None:
        """Its index in its array or, if it is folded, those of all its jobs."""
        if not self.is_folded:
            return str(self.brief["array_index"]) if self.array_number else None
        listed = notation.index_list(sorted(each["array_index"] for each in self.members))
        return f"{listed}%{most}" if (most := self.brief.get("max_parallel")) else listed

    @property
    def label(self) -> str:
        """Its id, as in `123`, `123_4` or `123_[5-9]`."""
        if not self.array_number:
            return str(self.number)
        return f"{self.array_number}_{f'[{self.indices}]' if self.is_folded else self.indices}"

    def note(self, key: str) -> str | None:
        """Returns one of its annotations."""
        text: str | None = self.brief.get("annotations", {}).get(key)
        return text

    @property
    def account(self) -> str | None:
        return self.note(annotations.ACCOUNT) or self.brief.get("team")

    @property
    def qos(self) -> str:
        return self.note(annotations.QOS) or "normal"

    @property
    def is_batch(self) -> bool:
        return self.note(annotations.SUBMITTED_BY) in (None, "sbatch")

    @property
    def command(self) -> str | None:
        is_script = self.note(annotations.SUBMITTED_BY) == "sbatch"
        return self.note(annotations.SCRIPT_PATH) if is_script else self.brief.get("program")

    @property
    def stderr(self) -> str | None:
        path: str | None = self.brief.get("error_path") or self.brief.get("output_path")
        return path

    # Standing

    @property
    def is_unfinished(self) -> bool:
        return self.state in UNFINISHED_STATES

    @property
    def reason(self) -> str:
        if self.state == "PENDING":
            code = self.brief.get("reason")
            return _REASON_OF_WAIT.get(code, "Resources") if code else "Priority"
        if self.state == "FAILED":
            return "NonZeroExitCode" if self.run.get("exit_code") else "JobLaunchFailure"
        return _REASON_OF_END.get(self.state, "None")

    @property
    def priority(self) -> int:
        """One more than in dibs, since Slurm's 0 means that a job is held."""
        return 0 if self.reason.startswith("JobHeld") else int(self.brief["priority"]) + 1

    @property
    def dependency(self) -> str | None:
        awaited = self.brief.get("awaits", [])
        unmet = [f"{_DEPENDENCY_KINDS[option]}:{job}(unfulfilled)" for option, job in awaited]
        if self.brief.get("one_at_a_time") and self.reason == "Dependency":
            unmet.append("singleton(unfulfilled)")
        return ",".join(unmet) or None

    @property
    def exit_code(self) -> str:
        return f"{self.run.get('exit_code', 0)}:{self.run.get('signal', 0)}"

    @property
    def restarts(self) -> int:
        return len(self.attempts) - bool(self.run)

    # Size

    @property
    def hosts(self) -> Sequence[str]:
        hosts: Sequence[str] = self.run.get("nodes", ())
        return hosts

    @property
    def node_list(self) -> str:
        return notation.host_list(self.hosts) if self.hosts else ""

    @property
    def nodes(self) -> int:
        return int(self.brief.get("replicas", 1))

    @property
    def tasks(self) -> int:
        return self.count(annotations.TASKS) or self.nodes

    def count(self, key: str) -> int | None:
        """Returns the number in one of its annotations, which anyone may have written."""
        text = self.note(key) or ""
        return int(text) if text.isascii() and text.isdigit() else None

    @property
    def cpus_per_node(self) -> int:
        return math.ceil(float(self.brief.get("cpus", 1)))

    @property
    def cpus(self) -> int:
        return self.cpus_per_node * self.nodes

    @property
    def mebibytes(self) -> int:
        """The memory that it asked for on each node."""
        return math.ceil(int(self.brief.get("memory", 0)) / 2**20)

    @property
    def gres(self) -> str | None:
        """The GPUs on each of its nodes, as in `gpu:a100:2`."""
        if not (gpus := self.brief.get("gpus")):
            return None
        return ":".join(filter(None, ["gpu", self.brief.get("gpu_model"), f"{gpus:g}"]))

    def resources(self, unit: str | None = None, nodes: int | None = None) -> dict[str, object]:
        """Returns its trackable resources, on all its nodes or on so many."""
        nodes = nodes or self.nodes
        cpus, memory = self.cpus_per_node * nodes, self.mebibytes * nodes
        amounts = {
            "cpu": cpus,
            "mem": memory and notation.size(memory, to=unit),
            "node": nodes,
            "billing": cpus,
            "gres/gpu": self.brief.get("gpus") and f"{self.brief['gpus'] * nodes:g}",
        }
        return {name: amount for name, amount in amounts.items() if amount}

    # Times

    @property
    def time_limit(self) -> float | None:
        limit: float | None = self.brief.get("time_limit")
        return limit

    @property
    def eligible(self) -> float | None:
        if self.reason in _NOT_ELIGIBLE and self.reason != "BeginTime":
            return None
        return float(max(self.brief["queued_at"], self.brief.get("not_before", 0)))

    @property
    def started(self) -> float | None:
        return self.run.get("started_at")

    @property
    def ended(self) -> float | None:
        return self.run.get("ended_at") or self.brief.get("completed_at")

    @property
    def elapsed(self) -> float:
        return max(0.0, (self.ended or time.time()) - self.started) if self.started else 0.0

    @property
    def start_or_forecast(self) -> float | None:
        return self.started or self.ended or self.brief.get("expected_at")

    @property
    def end_or_forecast(self) -> float | None:
        if self.ended or not (self.time_limit and (start := self.start_or_forecast)):
            return self.ended
        return start + self.time_limit


def folded(jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
    """Returns the jobs, with one in place of those of an array that never started and are alike."""
    firsts: dict[object, SlurmJob] = {}
    for job in jobs:
        brief = job.brief
        key: object = job
        if job.array_number and not job.attempts:
            alike = map(brief.get, ("held", "name", "queue", "time_limit", "memory", "not_before"))
            key = job.array_number, job.state, *alike
        if (first := firsts.setdefault(key, job)) is not job:
            first.members.append(brief)
    return list(firsts.values())


def resource_list(amounts: Iterable[tuple[str, object]]) -> str:
    return ",".join(f"{name}={amount}" for name, amount in amounts)


@cache
def unix_ids(user: str) -> tuple[str, str, str]:
    """Returns the uid, the gid and the group of a user's namesake here, or else `N/A` for each."""
    try:
        account = pwd.getpwnam(wire_to_os(user))
        return str(account.pw_uid), str(account.pw_gid), grp.getgrgid(account.pw_gid).gr_name
    except (KeyError, ValueError):
        return "N/A", "N/A", "N/A"
