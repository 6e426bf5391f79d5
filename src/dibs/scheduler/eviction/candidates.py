"""Which jobs may be evicted for a job, under the two policies: reclaim and preemption."""

from collections.abc import Iterator
from typing import Protocol

from dibs.model.queue import QueueState
from dibs.model.resources import describe_amount, split_gpu_resource
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.machine import GPUS
from dibs.scheduler.quota.queue_usage import QueueUsage


class EvictionPolicy(Protocol):
    """What entitles one waiting job to have others evicted."""

    queues: list[QueueUsage]  # in which victims may be found

    def candidates_in(self, usage: QueueUsage) -> Iterator[Allocation]:
        """Yields a queue's jobs in the order of eviction, less some that no claim could evict."""

    def claim(self, lacking: set[str]) -> set[str]:
        """Returns the resources, of those that the job lacks, that it may take from others."""

    def may_borrow_gpus(self, claim: set[str]) -> bool: ...

    def may_evict(self, victim: Allocation, claim: set[str]) -> bool:
        """Whether the victim may be evicted for the claim. Each removal can change the answer."""

    def cause(self, victim: Allocation) -> str:
        """Returns why the victim is evicted, in words. It must still be among the allocations."""


class Reclaim:
    """A queue takes back what it deserves from queues that borrow."""

    def __init__(
        self, allocations: Allocations, job: SchedJob, only_from: QueueUsage | None = None
    ) -> None:
        self._allocations, self._job = allocations, job
        self._usage = usage = allocations.usage_of(job)
        self._within_deserved = {name for name, n in job.resources if n <= usage.spare(name)}
        self._models: set[str] = set()  # GPU models that the queue deserves by name
        if job.gpus and not allocations.would_borrow(job):
            self._within_deserved.add(GPUS)
            judged = allocations.judged_names(usage, job.request)
            each = allocations.least_each(job)
            self._models = {n for n in judged if names_model(n) and usage.spare(n) >= each}
        self._claimable = (self._models | self._within_deserved) - {GPUS}
        self._only_from = only_from
        self.queues = [usage for usage in self._borrowers() if self._reclaimable(usage)]

    def candidates_in(self, usage: QueueUsage) -> Iterator[Allocation]:
        running = self._allocations.running_in(usage)
        if self._models or usage.borrows_whole_cards(self._allocations.judged_names(usage)):
            return running
        return (each for each in running if each.is_part or not each.judged)

    def claim(self, lacking: set[str]) -> set[str]:
        return set() if GPUS in lacking - self._within_deserved else lacking & self._within_deserved

    def may_borrow_gpus(self, claim: set[str]) -> bool:
        return GPUS not in claim and self._allocations.may_borrow(self._job)

    def may_evict(self, victim: Allocation, claim: set[str]) -> bool:
        usage = victim.usage
        if not self._reclaimable(usage):
            return False
        if victim.judged and not victim.holds_borrowed_gpus:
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

    def _reclaimable(self, usage: QueueUsage) -> bool:
        queue = usage.queue
        return (
            usage is not self._usage
            and self._only_from in (None, usage)
            and not usage.children
            and queue.reclaimable
            and queue.state is not QueueState.UNKNOWN
        )

    def _borrowers(self) -> list[QueueUsage]:
        """Returns the queues that borrow something which the job may claim."""
        allocations, claimable = self._allocations, self._claimable
        found = allocations.gpu_borrowers() if GPUS in self._within_deserved else []
        if claimable:
            others = (
                [self._only_from] if self._only_from else allocations.quota_tree.by_name.values()
            )
            found += [usage for usage in others if not claimable.isdisjoint(usage.borrowed)]
        return list(dict.fromkeys(found))

    def _outranks(self, victim: Allocation) -> bool:
        """Whether the job is owed the victim's model of GPU, and the victim GPUs of any model.

        Such a victim can run elsewhere, so it is evicted though its queue does not borrow.
        """
        holds_claimed = any(m in victim.charge and m not in victim.judged for m in self._models)
        return holds_claimed and not any(map(names_model, victim.judged))


class Preemption:
    """A job displaces jobs of lower priority in its own queue."""

    def __init__(self, allocations: Allocations, job: SchedJob) -> None:
        self._allocations, self._job = allocations, job
        self._may_borrow = allocations.may_borrow(job)
        usage = allocations.usage_of(job)
        has_lower = usage.running and usage.running[0].priority < job.priority
        self.queues = [usage] if has_lower else []

    def candidates_in(self, usage: QueueUsage) -> Iterator[Allocation]:
        return self._allocations.running_in(usage)

    def claim(self, lacking: set[str]) -> set[str]:
        return lacking

    def may_borrow_gpus(self, claim: set[str]) -> bool:
        return self._may_borrow

    def may_evict(self, victim: Allocation, claim: set[str]) -> bool:
        job = victim.job
        return job.queue == self._job.queue and job.priority < self._job.priority

    def cause(self, victim: Allocation) -> str:
        return f"its priority of {self._job.priority} is above {victim.job.priority}"


def borrowed_gpus(allocations: Allocations) -> Iterator[tuple[str, str]]:
    """Yields the job and UUID of as many GPUs as each queue borrows, first to be evicted first."""
    for usage in allocations.quota_tree.by_name.values():
        excess = {name: -usage.spare(name) for name in usage.borrowed}
        for allocation in (a for a in allocations.running_in(usage) if a.holds_borrowed_gpus):
            over = (min(held, excess.get(name, 0)) for name, held in allocation.judged.items())
            for uuid in allocation.gpus[::-1][: -(-max([0, *over]) // UNIT)]:
                yield allocation.job.id, uuid
            excess = {name: left - allocation.judged.get(name, 0) for name, left in excess.items()}


def names_model(resource: str) -> bool:
    """Whether a resource is one model of GPU."""
    gpu = split_gpu_resource(resource)
    return bool(gpu and gpu[1])
