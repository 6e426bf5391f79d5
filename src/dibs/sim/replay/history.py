"""A server's own past, as a workload."""

from collections.abc import Iterable

from msgspec.structs import replace

from dibs.model.job import JobRecord
from dibs.model.node import Node
from dibs.model.queue import QueueState, Tree
from dibs.model.settings import Settings
from dibs.sim.replay.workload import PastJob, ReplaySite

# The settings that the scheduler goes by.
_DECIDING = (
    *("local_job_max_concurrent", "local_gpu_max_concurrent", "cpu_job_max_concurrent"),
    *("enable_fair_share", "fair_share_half_life", "user_max_gpus", "quota_mode", "preemption"),
    *("min_runtime_seconds", "starvation_threshold_minutes"),
)


def site_of(settings: Settings, nodes: Iterable[Node], tree: Tree) -> ReplaySite:
    """Returns today's cluster and queues, all open and healthy, as they were when jobs ran."""
    sound = [
        replace(
            node,
            closed=None,
            devices=tuple(replace(d, fault=None, outsider=None) for d in node.devices),
        )
        for node in nodes
    ]
    queues = {name: replace(queue, state=QueueState.OPEN) for name, queue in tree.items()}
    rules = Settings(**{name: getattr(settings, name) for name in _DECIDING})
    return ReplaySite(rules, sound, queues)


def past_jobs(jobs: Iterable[JobRecord]) -> list[PastJob]:
    """Returns the jobs that ran on nodes. All of a job's attempts count as its work."""
    return [
        PastJob(
            id=job.id,
            queue=job.spec.queue,
            # Time spent on hold, or on a dependency, is no wait that other quotas could shorten.
            submitted=max(job.queued_at, job.started_at - job.waited),
            duration=sum(max(0.0, (a.ended_at or 0.0) - a.started_at) for a in job.attempts),
            request=job.spec.scheduled_request,
            replicas=job.spec.replicas,
            priority=job.effective_priority,
            preemptible=job.spec.preemptible,
            time_limit=job.spec.time_limit,
            user_id=job.user_id,
        )
        for job in jobs
        if job.started_at is not None and job.attempts and not job.spec.cloud
    ]
