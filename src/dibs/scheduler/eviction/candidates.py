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

Rank = tuple[float, ...]


class EvictionPolicy(Protocol):
    """What entitles a job to have others evicted."""

    queues: list[QueueUsage]  # in which victims may be found

    def claim(self, lacking: set[str]) -> set[str]:
        """The part of what the job lacks that it may take from others."""

    def may_borrow_gpus(self, claim: set[str]) -> bool: ...

    def reaches(self, victim: Allocation, claim: set[str]) -> bool:
        """Asked before each removal, of the books as they then stand."""

    def cause(self, victim: Allocation) -> str:
        """Asked while the victim is still in the books."""


class Reclaim:
    """A queue takes back what it deserves from queues that borrow."""

    def __init__(
        self, allocations: Allocations, ticket: SchedJob, only_from: QueueUsage | None = None
    ) -> None:
        self._allocations, self._ticket, self._account = (
            allocations,
            ticket,
            allocations.account(ticket),
        )
        account, asked = self._account, ticket.request.times(ticket.replicas).resources
        self.within = {name for name, amount in asked if amount <= account.spare(name)}
        self._models: set[str] = set()  # those that it deserves by name
        if ticket.gpus and not allocations.would_borrow(ticket):
            self.within.add(GPUS)
            judged = allocations.judged_names(account, ticket.request)
            self._models = {n for n in judged if _is_model(n) and account.spare(n) >= UNIT}
        self._claimable = (self._models | self.within) - {GPUS}
        self._only_from = only_from
        others = [only_from] if only_from else allocations.quota_tree.accounts.values()
        self.queues = [
            a
            for a in others
            if a.borrowed and self.within and self._lends(a) and self._open_to_reclaim(a)
        ]

    def claim(self, lacking: set[str]) -> set[str]:
        return set() if GPUS in lacking - self.within else lacking & self.within

    def may_borrow_gpus(self, claim: set[str]) -> bool:
        return GPUS not in claim and self._allocations.may_borrow(self._ticket)

    def reaches(self, victim: Allocation, claim: set[str]) -> bool:
        account = victim.account
        if not self._open_to_reclaim(account):
            return False
        if victim.judged and not victim.borrows_gpus:
            return GPUS in claim and self._outranks(victim)
        if victim.judged and GPUS in claim:
            return True
        return not account.borrowed.isdisjoint(claim)

    def cause(self, victim: Allocation) -> str:
        account = victim.account
        borrowed = [name for name in victim.judged if account.spare(name) < 0]
        borrowed += [name for name in sorted(self._claimable) if account.spare(name) < 0]
        if not borrowed:  # an earlier victim of the same queue accounts for it
            return f"queue {self._account.name} took back what it deserves"
        name = borrowed[0]
        return (
            f"queue {self._account.name} took back what it deserves; {account.name} used "
            f"{describe_amount(name, account.use[name])} {name} and deserves "
            f"{describe_amount(name, account.deserved.get(name, 0))}"
        )

    def _open_to_reclaim(self, account: QueueUsage) -> bool:
        queue = account.queue
        return (
            account is not self._account
            and self._only_from in (None, account)
            and not account.children
            and queue.reclaimable
            and queue.state is not QueueState.UNKNOWN
        )

    def _lends(self, account: QueueUsage) -> bool:
        borrowed = account.borrowed
        return not borrowed.isdisjoint(self._claimable) or (
            GPUS in self.within and not borrowed.isdisjoint(self._allocations.judged_names(account))
        )

    def _outranks(self, victim: Allocation) -> bool:
        """A claim on a model outranks a holder who is owed just any GPU, and can run elsewhere."""
        return any(m in victim.charge and m not in victim.judged for m in self._models) and not any(
            map(_is_model, victim.judged)
        )


class Preemption:
    """A job displaces jobs of lower priority in its own queue."""

    def __init__(self, allocations: Allocations, ticket: SchedJob) -> None:
        self._ticket, self._may_borrow = ticket, allocations.may_borrow(ticket)
        account = allocations.account(ticket)
        has_lower = account.running and account.running[0].priority < ticket.priority
        self.queues = [account] if has_lower else []

    def claim(self, lacking: set[str]) -> set[str]:
        return lacking

    def may_borrow_gpus(self, claim: set[str]) -> bool:
        return self._may_borrow

    def reaches(self, victim: Allocation, claim: set[str]) -> bool:
        ticket = victim.ticket
        return ticket.queue == self._ticket.queue and ticket.priority < self._ticket.priority

    def cause(self, victim: Allocation) -> str:
        return f"its priority of {self._ticket.priority} is above {victim.ticket.priority}"


def rank_of(victim: Allocation, claimant: QueueUsage) -> Rank:
    """Nearest in the tree, lower queue priority, lower job priority, higher share, newest."""
    account, ticket = victim.account, victim.ticket
    distance, priority = claimant.distance_to(account), account.queue.priority
    return distance, priority, ticket.priority, -account.share, -victim.started_at, -ticket.order


def in_rank_order(
    allocations: Allocations,
    queues: list[QueueUsage],
    claimant: QueueUsage,
    wanted: Callable[[Allocation], bool],
) -> Iterator[Allocation]:
    """The books may change between steps, as long as each step finds them as they were."""

    def of(account: QueueUsage) -> Iterator[Allocation]:
        running = (allocations.bookings[seniority.job_id] for seniority in account.running)
        return filter(wanted, running)

    return heapq.merge(*map(of, queues), key=lambda victim: rank_of(victim, claimant))


def borrowed_gpus(allocations: Allocations) -> Iterator[str]:
    """The UUIDs of as many as each queue borrows, from those of its jobs that give way first."""
    for account in allocations.quota_tree.accounts.values():
        excess = {name: -account.spare(name) for name in account.borrowed}
        for booking in (allocations.bookings[running.job_id] for running in account.running):
            over = (min(held, excess.get(name, 0)) for name, held in booking.judged.items())
            uuids = [uuid for slot in booking.placement for uuid in slot.gpus]
            yield from uuids[::-1][: -(-max([0, *over]) // UNIT)]
            excess = {name: left - booking.judged.get(name, 0) for name, left in excess.items()}


def _is_model(resource: str) -> bool:
    gpu = split_gpu_resource(resource)
    return bool(gpu and gpu[1])
