"""What is replayed: jobs, and the site to run them on, which is a cluster with its queues.

A site is the server's own, or comes from a scenario. Manifests can give it other queues to try.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from dibs.manifests.queues import read_manifests
from dibs.model.errors import Invalid
from dibs.model.job import JobRecord
from dibs.model.node import Node
from dibs.model.queue import BUILT_IN, Queue, QueueState, Tree
from dibs.model.queue_rules import QueueRuleError, check_tree
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Enqueue, SchedJob, SetNode, SetQueues, SetSettings
from dibs.sim.scenario import read_scenario

# The settings that the scheduler goes by.
_DECIDING = (
    *("local_job_max_concurrent", "local_gpu_max_concurrent", "cpu_job_max_concurrent"),
    *("enable_fair_share", "fair_share_half_life", "user_max_gpus", "quota_mode", "preemption"),
    *("min_runtime_seconds", "starvation_threshold_minutes"),
)


class PastJob(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    queue: str
    submitted: float
    duration: float
    request: Request
    replicas: int | None = None  # None where only the GPUs in all are known
    priority: int = 0
    preemptible: bool = True
    time_limit: float | None = None
    user_id: int = 0


class ReplaySite(Struct, frozen=True):
    settings: Settings
    nodes: list[Node]
    queues: dict[str, Queue]

    @property
    def gpus(self) -> int:
        return sum(len(node.devices) for node in self.nodes)

    def scheduler(self) -> Scheduler:
        nodes = map(SetNode, self.nodes)
        return Scheduler.rebuilt_from([SetSettings(self.settings), SetQueues(self.queues), *nodes])


class Workload(Struct, frozen=True):
    site: ReplaySite
    jobs: list[PastJob]


def site_of(settings: Settings, nodes: Iterable[Node], tree: Tree) -> ReplaySite:
    """Returns today's cluster and queues, all open and healthy, as they were when jobs ran."""
    sound = []
    for node in nodes:
        devices = tuple(
            replace(d.without_overdrawn(), fault=None, outsider=None, drained=None)
            for d in node.devices
        )
        sound.append(replace(node, closed=None, devices=devices))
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


def read_site(text: str, source: str) -> ReplaySite:
    rules, queues, *others = read_scenario(text, source)
    assert isinstance(rules, SetSettings)
    assert isinstance(queues, SetQueues)
    nodes = [change.node for change in others if isinstance(change, SetNode)]
    if len(nodes) < len(others):
        raise Invalid(f"{source} has jobs or windows; a cluster file is a scenario without them")
    if not nodes:
        raise Invalid(f"{source} has no nodes")
    return ReplaySite(rules.settings, nodes, dict(queues.tree))


def with_manifests(site: ReplaySite, text: str, source: str) -> tuple[ReplaySite, list[str]]:
    """Returns the site with the file's queues, checked as a server would, and any warnings."""
    manifests = read_manifests(text, source)
    queues = {**BUILT_IN, **manifests.queues}
    try:
        check_tree(queues, busy=())
    except QueueRuleError as refusal:
        raise Invalid(f"{source}: {refusal}") from None
    return replace(site, queues=queues), manifests.warnings


def partitioned(site: ReplaySite, in_use: Collection[str]) -> ReplaySite:
    """Returns the site with each queue in use capped at what it deserves when all are busy."""
    scheduler, queues = site.scheduler(), dict(site.queues)
    whole_cluster = Request(gpus=site.gpus)
    for order, name in enumerate(in_use):
        greedy = SchedJob(id=name, order=order, queue=name, request=whole_cluster)
        scheduler.apply(Enqueue(greedy))
    numbers = scheduler.queue_numbers()
    for name in in_use:
        queue, deserved = queues[name], numbers[name].deserved
        # What is stated may be more than the nodes have, and then they are the limit anyway.
        caps = {r: deserved.get(r, 0) for r in {*queue.deserved, *scheduler.judged_under(name)}}
        queues[name] = replace(queue, capability=queue.capability | caps)
    return replace(site, queues=queues)
