"""Who may be made to give way to a job, and in what order: the two kinds of eviction."""

import heapq
from collections.abc import Callable, Iterator
from typing import Protocol

from dibs.model.queue import QueueState
from dibs.model.resources import describe_amount, split_gpu_resource
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.machine import GPUS
from dibs.scheduler.quota.queue_usage import QueueUsage

VictimRank = tuple[float, ...]


class EvictionPolicy(Protocol):
    """What entitles a job to have others evicted."""

    queues: list[QueueUsage]  # in which victims may be found

    def claim(self, lacking: set[str]) -> set[str]:
        """The part of what the job lacks that it may take from others."""

    def may_borrow_gpus(self, claim: set[str]) -> bool: ...

    def may_evict(self, victim: Allocation, claim: set[str]) -> bool:
        """Asked before each removal, of the books as they then stand."""

    def cause(self, victim: Allocation) -> str:
        """Asked while the victim is still in the books."""


class Reclaim:
    """A queue takes back what it deserves from queues that borrow."""

    def __init__(
        self, allocations: Allocations, job: SchedJob, only_from: QueueUsage | None = None
    ) -> None:
        self._allocations, self._job, self._usage = (
            allocations,
            job,
            allocations.usage_of(job),
        )
        usage, asked = self._usage, job.request.times(job.replicas).resources
        self.within = {name for name, amount in asked if amount <= usage.spare(name)}
        self._models: set[str] = set()  # those that it deserves by name
        if job.gpus and not allocations.would_borrow(job):
            self.within.add(GPUS)
            judged = allocations.judged_names(usage, job.request)
            self._models = {n for n in judged if _is_model(n) and usage.spare(n) >= UNIT}
        self._claimable = (self._models | self.within) - {GPUS}
        self._only_from = only_from
        others = [only_from] if only_from else allocations.quota_tree.by_name.values()
        self.queues = [
            a
            for a in others
            if a.borrowed and self.within and self._lends(a) and self._open_to_reclaim(a)
        ]

    def claim(self, lacking: set[str]) -> set[str]:
        return set() if GPUS in lacking - self.within else lacking & self.within

    def may_borrow_gpus(self, claim: set[str]) -> bool:
        return GPUS not in claim and self._allocations.may_borrow(self._job)

    def may_evict(self, victim: Allocation, claim: set[str]) -> bool:
        usage = victim.usage
        if not self._open_to_reclaim(usage):
            return False
        if victim.judged and not victim.borrows_gpus:
            return GPUS in claim and self._outranks(victim)
        if victim.judged and GPUS in claim:
            return True
        return not usage.borrowed.isdisjoint(claim)

    def cause(self, victim: Allocation) -> str:
        usage = victim.usage
        borrowed = [name for name in victim.judged if usage.spare(name) < 0]
        borrowed += [name for name in sorted(self._claimable) if usage.spare(name) < 0]
        if not borrowed:  # an earlier victim of the same queue accounts for it
            return f"queue {self._usage.name} took back what it deserves"
        name = borrowed[0]
        return (
            f"queue {self._usage.name} took back what it deserves; {usage.name} used "
            f"{describe_amount(name, usage.used[name])} {name} and deserves "
            f"{describe_amount(name, usage.deserved.get(name, 0))}"
        )

    def _open_to_reclaim(self, usage: QueueUsage) -> bool:
        queue = usage.queue
        return (
            usage is not self._usage
            and self._only_from in (None, usage)
            and not usage.children
            and queue.reclaimable
            and queue.state is not QueueState.UNKNOWN
        )

    def _lends(self, usage: QueueUsage) -> bool:
        borrowed = usage.borrowed
        return not borrowed.isdisjoint(self._claimable) or (
            GPUS in self.within and not borrowed.isdisjoint(self._allocations.judged_names(usage))
        )

    def _outranks(self, victim: Allocation) -> bool:
        """A claim on a model outranks a holder who is owed just any GPU, and can run elsewhere."""
        return any(m in victim.charge and m not in victim.judged for m in self._models) and not any(
            map(_is_model, victim.judged)
        )


class Preemption:
    """A job displaces jobs of lower priority in its own queue."""

    def __init__(self, allocations: Allocations, job: SchedJob) -> None:
        self._job, self._may_borrow = job, allocations.may_borrow(job)
        usage = allocations.usage_of(job)
        has_lower = usage.running and usage.running[0].priority < job.priority
        self.queues = [usage] if has_lower else []

    def claim(self, lacking: set[str]) -> set[str]:
        return lacking

    def may_borrow_gpus(self, claim: set[str]) -> bool:
        return self._may_borrow

    def may_evict(self, victim: Allocation, claim: set[str]) -> bool:
        job = victim.job
        return job.queue == self._job.queue and job.priority < self._job.priority

    def cause(self, victim: Allocation) -> str:
        return f"its priority of {self._job.priority} is above {victim.job.priority}"


def victim_rank(victim: Allocation, claimant: QueueUsage) -> VictimRank:
    """Nearest in the tree, lower queue priority, lower job priority, higher share, newest."""
    usage, job = victim.usage, victim.job
    distance, priority = claimant.distance_to(usage), usage.queue.priority
    return distance, priority, job.priority, -usage.share, -victim.started_at, -job.order


def in_rank_order(
    allocations: Allocations,
    queues: list[QueueUsage],
    claimant: QueueUsage,
    wanted: Callable[[Allocation], bool],
) -> Iterator[Allocation]:
    """The books may change between steps, as long as each step finds them as they were."""

    def of(usage: QueueUsage) -> Iterator[Allocation]:
        running = (allocations.by_job[running_key.job_id] for running_key in usage.running)
        return filter(wanted, running)

    return heapq.merge(*map(of, queues), key=lambda victim: victim_rank(victim, claimant))


def borrowed_gpus(allocations: Allocations) -> Iterator[str]:
    """The UUIDs of as many as each queue borrows, from those of its jobs that give way first."""
    for usage in allocations.quota_tree.by_name.values():
        excess = {name: -usage.spare(name) for name in usage.borrowed}
        for allocation in (allocations.by_job[running.job_id] for running in usage.running):
            over = (min(held, excess.get(name, 0)) for name, held in allocation.judged.items())
            uuids = [uuid for slot in allocation.placement for uuid in slot.gpus]
            yield from uuids[::-1][: -(-max([0, *over]) // UNIT)]
            excess = {name: left - allocation.judged.get(name, 0) for name, left in excess.items()}


def _is_model(resource: str) -> bool:
    gpu = split_gpu_resource(resource)
    return bool(gpu and gpu[1])
