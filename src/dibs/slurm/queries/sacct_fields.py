"""The rows of `sacct`, which are jobs and their steps, and the fields that it can show."""

import time
from collections.abc import Callable
from typing import NamedTuple

from dibs.slurm import annotations
from dibs.slurm.queries.arguments import CLUSTER
from dibs.slurm.queries.jobs import SlurmJob, resource_list, unix_ids
from dibs.slurm.queries.notation import cpu_time, long_duration, size, timestamp


class AccountingRow(NamedTuple):
    """A job or, with `step`, the one step that stands for all that ran in it."""

    job: SlurmJob
    raw_id: int
    step: str | None = None
    unit: str | None = None  # for sizes; without one, each takes what suits it

    @property
    def suffix(self) -> str:
        return f".{self.step}" if self.step else ""

    @property
    def nodes(self) -> int:
        return 1 if self.step == "batch" else self.job.nodes

    @property
    def cpus(self) -> int:
        return self.job.cpus_per_node * self.nodes


class AccountingField(NamedTuple):
    name: str
    width: int  # a negative one is set to the left
    value: Callable[[AccountingRow], object] | None  # None for what dibs does not record


_Value = Callable[[AccountingRow], object]


def _of_job(value: _Value) -> _Value:
    return lambda row: "" if row.step else value(row)


def _of_step(value: _Value) -> _Value:
    return lambda row: value(row) if row.step else ""


def _noted(key: str) -> _Value:
    return _of_job(lambda row: row.job.note(key) or "")


def accounted_state(job: SlurmJob) -> str:
    return "RUNNING" if job.state == "COMPLETING" else job.state


def _state(row: AccountingRow) -> str:
    job, state = row.job, accounted_state(row.job)
    if row.step:
        if state in ("RUNNING", "COMPLETED", "OUT_OF_MEMORY"):
            return state
        return "FAILED" if state == "FAILED" and not job.run.get("signal") else "CANCELLED"
    uid = unix_ids(job.brief.get("cancelled_by", ""))[0]
    return f"{state} by {uid}" if state == "CANCELLED" and uid.isdigit() else state


def _exit_code(row: AccountingRow) -> str:
    """Returns the exit code, which for a job that was stopped only its step has."""
    if row.job.state == "OUT_OF_MEMORY":
        return "0:125"
    return row.job.exit_code if row.step or row.job.state == "FAILED" else "0:0"


def _node_list(row: AccountingRow) -> str:
    return row.job.hosts[0] if row.step == "batch" else row.job.node_list or "None assigned"


def _allocated(row: AccountingRow) -> str:
    amounts = row.job.resources(row.unit, row.nodes) if row.job.started else {}
    if row.step:
        amounts = {"mem": 0} | amounts
        del amounts["billing"]
    return resource_list(sorted(amounts.items()))


def _peak_memory(row: AccountingRow) -> str:
    peak = row.job.run.get("peak_memory")
    return "" if peak is None else size(peak // 1024, "K", row.unit)


def _waited(row: AccountingRow) -> str:
    job = row.job
    until = job.started or job.ended or time.time()
    return long_duration(max(0, until - job.eligible) if job.eligible else 0)


def _limit(shown: Callable[[float], object]) -> _Value:
    return _of_job(lambda row: shown(row.job.time_limit) if row.job.time_limit else "UNLIMITED")


def _unrecorded(widths: str) -> dict[str, tuple[int, None]]:
    return {name: (int(width), None) for name, width in (w.split("%") for w in widths.split())}


# An abbreviation means the first field that it starts.
# fmt: off
_TABLE: dict[str, tuple[int, _Value | None]] = {
    "Account": (10, lambda r: r.job.account or ""),
    "AllocCPUS": (10, lambda r: r.cpus),
    "AllocNodes": (10, lambda r: r.nodes if r.job.started else 0),
    "AllocTRES": (10, _allocated),
    "Cluster": (10, lambda _: CLUSTER),
    "Comment": (14, _noted(annotations.COMMENT)),
    "Constraints": (19, _noted(annotations.CONSTRAINT)),
    "CPUTime": (10, lambda r: long_duration(int(r.job.elapsed) * r.cpus)),
    "CPUTimeRAW": (10, lambda r: int(r.job.elapsed) * r.cpus),
    "Elapsed": (10, lambda r: long_duration(r.job.elapsed)),
    "ElapsedRaw": (10, lambda r: int(r.job.elapsed)),
    "Eligible": (19, lambda r: timestamp(r.job.started if r.step else r.job.eligible)),
    "End": (19, lambda r: timestamp(r.job.ended)),
    "ExitCode": (8, _exit_code),
    "GID": (6, _of_job(lambda r: unix_ids(r.job.brief["user"])[1])),
    "Group": (9, _of_job(lambda r: unix_ids(r.job.brief["user"])[2])),
    "JobID": (-12, lambda r: r.job.label + r.suffix),
    "JobIDRaw": (-12, lambda r: f"{r.raw_id}{r.suffix}"),
    "JobName": (10, lambda r: "batch" if r.step == "batch" else r.job.brief["name"]),
    "MaxRSS": (10, _of_step(_peak_memory)),
    "NCPUS": (10, lambda r: r.cpus),
    "NNodes": (8, lambda r: r.nodes),
    "NodeList": (15, _node_list),
    "NTasks": (8, _of_step(lambda r: 1 if r.step == "batch" else r.job.tasks)),
    "Partition": (10, _of_job(lambda r: r.job.brief["queue"])),
    "Priority": (10, _of_job(lambda r: r.job.priority)),
    "QOS": (10, _of_job(lambda r: r.job.qos)),
    "Reason": (22, _of_job(lambda r: r.job.reason if r.job.state == "PENDING" else "None")),
    "ReqCPUS": (8, lambda r: r.cpus),
    "ReqMem": (10, _of_job(lambda r: size(r.job.mebibytes * r.nodes, to=r.unit))),
    "ReqNodes": (8, lambda r: r.nodes),
    "ReqTRES": (10, _of_job(lambda r: resource_list(sorted(r.job.resources(r.unit).items())))),
    "Reserved": (10, _of_job(_waited)),
    "Start": (19, lambda r: timestamp(r.job.started, "None" if r.job.ended else "Unknown")),
    "State": (10, _state),
    "Submit": (19, lambda r: timestamp(r.job.started if r.step else r.job.brief["queued_at"])),
    "Suspended": (10, lambda _: long_duration(0)),
    "Timelimit": (10, _limit(long_duration)),
    "TimelimitRaw": (10, _limit(lambda seconds: int(-(-seconds // 60)))),
    "TotalCPU": (10, lambda r: cpu_time(r.job.run.get("cpu_seconds", 0))),
    "UID": (6, _of_job(lambda r: unix_ids(r.job.brief["user"])[0])),
    "User": (9, _of_job(lambda r: r.job.brief["user"])),
    "WCKey": (10, _noted(annotations.WCKEY)),
    "WorkDir": (20, _of_job(lambda r: r.job.brief.get("cwd", ""))),
    # Later releases have these.
    "Planned": (10, _of_job(_waited)),
    "Restarts": (8, _of_job(lambda r: r.job.restarts)),
    "StdErr": (20, _of_job(lambda r: r.job.brief.get("error_path", ""))),
    "StdOut": (20, _of_job(lambda r: r.job.brief.get("output_path", ""))),
    **_unrecorded("""
        AdminComment%15 AssocID%7 AveCPU%10 AveCPUFreq%10 AveDiskRead%14 AveDiskWrite%14 AvePages%10
        AveRSS%10 AveVMSize%10 BlockID%16 ConsumedEnergy%14 ConsumedEnergyRaw%17 Container%19
        DBIndex%-10 DerivedExitCode%15 Flags%19 Layout%9 MaxDiskRead%12 MaxDiskReadNode%15
        MaxDiskReadTask%15 MaxDiskWrite%12 MaxDiskWriteNode%16 MaxDiskWriteTask%16 MaxPages%8
        MaxPagesNode%12 MaxPagesTask%14 MaxRSSNode%10 MaxRSSTask%10 MaxVMSize%10 MaxVMSizeNode%14
        MaxVMSizeTask%14 McsLabel%12 MinCPU%10 MinCPUNode%10 MinCPUTask%10 QOSRAW%6 ReqCPUFreq%10
        ReqCPUFreqGov%13 ReqCPUFreqMax%13 ReqCPUFreqMin%13 Reservation%20 ReservationId%8
        ResvCPU%10 ResvCPURAW%10 SubmitLine%20 SystemComment%15 SystemCPU%10 TRESUsageInAve%14
        TRESUsageInMax%14 TRESUsageInMaxNode%18 TRESUsageInMaxTask%18 TRESUsageInMin%14
        TRESUsageInMinNode%18 TRESUsageInMinTask%18 TRESUsageInTot%14 TRESUsageOutAve%15
        TRESUsageOutMax%15 TRESUsageOutMaxNode%19 TRESUsageOutMaxTask%19 TRESUsageOutMin%15
        TRESUsageOutMinNode%19 TRESUsageOutMinTask%19 TRESUsageOutTot%15 UserCPU%10 WCKeyID%10"""),
}
# fmt: on
FIELDS = tuple(AccountingField(name, *row) for name, row in _TABLE.items())
