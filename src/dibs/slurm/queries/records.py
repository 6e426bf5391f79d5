"""What `scontrol show` prints of a job, a node, a partition and the configuration: their lines."""

from collections.abc import Sequence
from typing import Any

from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.slurm import annotations, console
from dibs.slurm.queries.arguments import CLUSTER
from dibs.slurm.queries.cluster import Partition, SlurmNode
from dibs.slurm.queries.fetching import RECENT_SECONDS
from dibs.slurm.queries.job_fields import NULL, may_requeue, sharing
from dibs.slurm.queries.jobs import SlurmJob, resource_list, unix_ids
from dibs.slurm.queries.notation import host_list, index_list, long_duration, size, timestamp


def job_record(job: SlurmJob, details: bool) -> list[str]:
    brief, in_array = job.brief, ""
    uid, gid, group = unix_ids(brief["user"])
    if job.array_number:
        in_array = f"ArrayJobId={job.array_number} ArrayTaskId={job.indices} "
        in_array += f"ArrayTaskThrottle={most} " if (most := brief.get("max_parallel")) else ""
    wanted, shunned = (host_list(brief.get(key, ())) or NULL for key in ("node", "exclude_node"))
    lines = [
        f"JobId={job.number} {in_array}JobName={brief['name']}",
        f"UserId={brief['user']}({uid}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={job.priority} Nice=0 Account={job.account or NULL} QOS={job.qos}",
        f"JobState={job.state} Reason={job.reason.replace(' ', '_')} "
        f"Dependency={job.dependency or NULL}",
        f"Requeue={may_requeue(job)} Restarts={job.restarts} BatchFlag={int(job.is_batch)} "
        f"Reboot=0 ExitCode={job.exit_code}",
        f"RunTime={long_duration(job.elapsed)} TimeLimit={_limit(job.time_limit)} TimeMin=N/A",
        f"SubmitTime={timestamp(brief['queued_at'])} EligibleTime={timestamp(job.eligible)}",
        f"StartTime={timestamp(job.start_or_forecast)} EndTime={timestamp(job.end_or_forecast)} "
        "Deadline=N/A",
        f"Partition={brief['queue']}",
        f"ReqNodeList={wanted} ExcNodeList={shunned}",
        f"NodeList={job.node_list}",
        job.hosts and f"BatchHost={job.hosts[0]}",
        f"NumNodes={job.nodes} NumCPUs={job.cpus} NumTasks={job.tasks} "
        f"CPUs/Task={job.count(annotations.CPUS_PER_TASK) or 1} ReqB:S:C:T=0:0:*:*",
        f"TRES={resource_list(job.resources().items())}",
        f"Socks/Node=* NtasksPerN:B:S:C={job.count(annotations.NTASKS_PER_NODE) or 0}:0:*:* "
        "CoreSpec=*",
        *(_shares(job) if details and job.is_unfinished else ()),
        f"MinCPUsNode={job.cpus_per_node} MinMemoryNode={size(job.mebibytes)} MinTmpDiskNode=0",
        f"Features={job.note(annotations.CONSTRAINT) or NULL} DelayBoot=00:00:00",
        f"OverSubscribe={sharing(job)} Contiguous=0 Licenses={NULL} Network={NULL}",
        f"Command={job.command or NULL}",
        f"WorkDir={brief.get('cwd') or NULL}",
        (comment := job.note(annotations.COMMENT)) and f"Comment={comment} ",
        job.stderr and f"StdErr={job.stderr}",
        job.stderr and "StdIn=/dev/null",
        brief.get("output_path") and f"StdOut={brief['output_path']}",
        job.gres and f"TresPerNode=gres:{job.gres}",
        f"DibsId={brief['job_id']}" if not job.is_folded else None,
    ]
    return [str(line) for line in lines if line]


def _shares(job: SlurmJob) -> list[str]:
    """Returns the lines of `--details`, which say which GPUs a running job has on each node."""
    if not (gpus := job.run.get("gpus")):
        return []
    kind = ":".join(filter(None, ["gpu", job.brief.get("gpu_model")]))
    total = sum(map(len, gpus))
    lines = [f"JOB_GRES={f'{kind}:{total}' if total else NULL}"]
    for host, own in zip(job.hosts, gpus, strict=False):
        gres = f"{kind}:{len(own)}(IDX:{index_list(sorted(own))})" if own else ""
        lines.append(f"  Nodes={host} CPU_IDs=N/A Mem={job.mebibytes} GRES={gres}")
    return lines


def node_record(node: SlurmNode, partitions: Sequence[Partition]) -> list[str]:
    all_of_it = {"cpu": node.cpus, "mem": size(node.mebibytes), "billing": node.cpus}
    in_use = {"cpu": node.cpus_in_use, "mem": node.mebibytes_in_use and size(node.mebibytes_in_use)}
    all_of_it["gres/gpu"] = len(node.gpus)
    in_use["gres/gpu"] = sum(gpu["allocated"] for gpu in node.gpus)
    own = ",".join(each["name"] for each in partitions if node.name in each["nodes"])
    lines = [
        f"NodeName={node.name} CoresPerSocket=1 ",
        f"CPUAlloc={node.cpus_in_use} CPUEfctv={node.cpus} CPUTot={node.cpus} CPULoad=N/A",
        f"AvailableFeatures={node.features}",
        f"ActiveFeatures={node.features}",
        f"Gres={node.gres}",
        f"NodeAddr={node.name} NodeHostName={node.name}",
        f"RealMemory={node.mebibytes} AllocMem={node.mebibytes_in_use} "
        f"FreeMem={node.mebibytes - node.mebibytes_in_use} Sockets={node.cpus} Boards=1",
        f"State={'+'.join(node.flags)} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        f"Partitions={own} ",
        f"CfgTRES={_nonzero(all_of_it)}",
        f"AllocTRES={_nonzero(in_use)}",
    ]
    return [*lines, f"Reason={node.reason}"] if node.reason else lines


def partition_record(partition: Partition, nodes: Sequence[SlurmNode]) -> list[str]:
    own = [node for node in nodes if node.name in partition["nodes"]]
    cpus, memory = sum(node.cpus for node in own), sum(node.mebibytes for node in own)
    amounts = {"cpu": cpus, "mem": memory and size(memory), "node": len(own), "billing": cpus}
    amounts["gres/gpu"] = sum(len(node.gpus) for node in own)
    return [
        f"PartitionName={partition['name']}",
        f"AllowGroups={','.join(partition['teams']) or 'ALL'} AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if partition['default'] else 'NO'} QoS=N/A",
        f"DefaultTime={_limit(partition['default_time_limit'], 'NONE')} DisableRootJobs=NO "
        "ExclusiveUser=NO GraceTime=0 Hidden=NO",
        f"MaxNodes=UNLIMITED MaxTime={_limit(partition['max_time_limit'])} MinNodes=0 LLN=NO "
        "MaxCPUsPerNode=UNLIMITED",
        f"Nodes={host_list([node.name for node in own]) or NULL}",
        f"PriorityJobFactor=1 PriorityTier={partition['priority'] + 1} RootOnly=NO ReqResv=NO "
        "OverSubscribe=NO",
        f"State={'UP' if partition['open'] else 'DRAIN'} TotalCPUs={cpus} TotalNodes={len(own)} "
        "SelectTypeParameters=NONE",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
        f"TRES={_nonzero(amounts) or NULL}",
    ]


def configuration(host: str, settings: dict[str, Any]) -> dict[str, object]:
    """Returns those of Slurm's parameters that mean something here."""
    return {
        "ClusterName": CLUSTER,
        "DependencyParameters": "kill_invalid_depend",
        "GresTypes": "gpu",
        "JobRequeue": 1,
        "MaxArraySize": MAX_BATCH_JOBS + 1,
        "MinJobAge": f"{RECENT_SECONDS} sec",
        "PrivateData": "none" if settings["job_visibility"] == "all" else "jobs",
        "SchedulerType": "sched/backfill",
        "SelectType": "select/cons_tres",
        "SlurmctldHost[0]": host,
        "SLURM_VERSION": console.SLURM_RELEASE,
    }


def _limit(seconds: float | None, none: str = "UNLIMITED") -> str:
    return long_duration(seconds) if seconds else none


def _nonzero(amounts: dict[str, Any]) -> str:
    return resource_list((name, amount) for name, amount in amounts.items() if amount)
