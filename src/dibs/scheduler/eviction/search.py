"""Finds the fewest, least deserving jobs whose going lets one job start.

It takes victims out of the books until the job fits, first for room on machines and then for room
under capabilities, and then puts back in reverse every one that turns out not to be needed.
Where the victims that come first by rank lead nowhere, it backtracks.
"""

from collections.abc import Callable, Hashable
from itertools import islice
from typing import NamedTuple

from dibs.model.resources import Request, split_gpu_resource
from dibs.scheduler.allocations import (
    Allocation,
    Allocations,
    CapabilityExceeded,
    Kept,
    nothing_kept,
)
from dibs.scheduler.eviction.backtracking import Goal, victims_for
from dibs.scheduler.eviction.candidates import EvictionPolicy, Rank, Reclaim, in_rank_order, rank_of
from dibs.scheduler.messages import Placement, SchedJob
from dibs.scheduler.placement.gpu_choice import GpuQuota, suiting
from dibs.scheduler.placement.machine import GPUS, Machine

# How many jobs, across machines, are weighed against the victims that led nowhere.
_MOST_ALTERNATIVES = 16
# Sets of victims grow exponentially with the candidates, so only so many are tried.
_MOST_TRIES_ON_A_MACHINE, _MOST_TRIES_ACROSS_MACHINES = 128, 400


class Victim(NamedTuple):
    booking: Allocation
    cause: str


class Room(NamedTuple):
    placement: Placement
    victims: list[Victim]


class _Clearance(NamedTuple):
    """What one more replica on one machine would cost. The cheapest sorts first."""

    worst: Rank
    how_many: int
    victims: list[Allocation]
    claim: set[str]


class _DeadEnd(NamedTuple):
    """A machine on which taking victims one by one made too little room."""

    machine: Machine
    request: Request
    claim: set[str]
    tenants: list[Allocation]


class VictimSearch:
    """`evictable` is false for a job that is shielded, whatever the grounds."""

    def __init__(
        self,
        allocations: Allocations,
        ticket: SchedJob,
        grounds: EvictionPolicy,
        kept: Kept,
        evictable: Callable[[Allocation], bool],
    ) -> None:
        self._allocations, self._ticket, self._grounds = allocations, ticket, grounds
        self._kept, self._evictable = kept, evictable
        self._account, self._machines = (
            allocations.account(ticket),
            allocations.machines_for(ticket),
        )
        self._removed: list[Allocation] = []
        self._claim: set[str] = set()
        self._dead_ends: list[_DeadEnd] = []
        demand = allocations.demand_of(ticket).items() if grounds.queues else ()
        self._over_capability = {
            _lack(n) for n, amount in demand if amount > self._account.headroom(n)[0]
        }

    def run(self) -> Room | None:
        """Leaves the books as it found them."""
        if not self._grounds.queues:
            return None
        placement = self._clear_machines() and self._clear_capabilities()
        if not placement and self._removed:
            placement = self._clear_by_backtracking()
        for victim in reversed(self._removed.copy()) if placement else ():
            self._allocations.book(victim)
            if without := self._fit():
                placement = without
                self._removed.remove(victim)
            else:
                self._allocations.unbook(victim)
        self._allocations.swap((), self._removed)
        if not (placement and self._removed):
            return None
        return Room(placement, [Victim(v, self._grounds.cause(v)) for v in self._removed])

    def _fit(self) -> Placement | None:
        return self._allocations.fit(
            self._ticket, self._kept, self._grounds.may_borrow_gpus(self._claim)
        )

    def _clear_machines(self) -> bool:
        allocations, ticket = self._allocations, self._ticket
        while True:
            allowance = self._deserved_gpus(self._claim)
            slots = allocations.slots_for(ticket, self._machines, allowance, self._kept)
            if len(slots) == ticket.replicas:
                return True
            clearance = self._cheapest_clearance([slot.node for slot in slots])
            if clearance is None:
                return False
            self._claim |= clearance.claim
            allocations.swap(clearance.victims, ())
            self._removed += clearance.victims

    def _cheapest_clearance(self, placed_on: list[str]) -> _Clearance | None:
        """Machines are tried in the order of their first victims, until none can be cheaper."""
        best: _Clearance | None = None
        tried: set[str] = set()
        self._dead_ends = []

        def on_a_new_machine(victim: Allocation) -> bool:
            return self._evictable(victim) and not tried.issuperset(victim.tenants)

        for first in in_rank_order(
            self._allocations, self._grounds.queues, self._account, on_a_new_machine
        ):
            if best and best.worst <= rank_of(first, self._account):
                break
            for name in first.tenants:
                if name in self._machines and name not in tried:
                    machine = self._machines[name]
                    request = self._ticket.request.times(placed_on.count(name) + 1)
                    if best is None or self._could_match(best, machine, request):
                        found = self._clearance(machine, request)
                        if found and (best is None or found[:2] < best[:2]):
                            best = found
                tried.add(name)
        return best or next(
            filter(None, map(self._clearance_by_backtracking, self._dead_ends)), None
        )

    def _could_match(self, best: _Clearance, machine: Machine, request: Request) -> bool:
        """A quick no: too many of its GPUs are with jobs that would cost more than that."""
        to_spare = len(machine.free_devices) + len(machine.holders) - request.gpus
        for job_id, tenant in machine.tenants.items():
            if rank_of(self._allocations.bookings[job_id], self._account) > best.worst:
                to_spare -= len(tenant.gpus)
                if to_spare < 0:
                    return False
        return True

    def _clearance(self, machine: Machine, request: Request) -> _Clearance | None:
        if not machine.takes_jobs or self._kept(machine):
            return None
        allocations, grounds = self._allocations, self._grounds
        if not (claim := grounds.claim(machine.lacks(request) | self._over_capability)):
            return None
        to_spare, tenants = len(machine.free_devices) + len(machine.holders) - request.gpus, []
        for job_id, tenant in machine.tenants.items():
            if grounds.reaches(booking := allocations.bookings[job_id], claim) and self._evictable(
                booking
            ):
                tenants.append(booking)
            elif (to_spare := to_spare - len(tenant.gpus)) < 0:
                return None

        def by_rank(victim: Allocation) -> Rank:
            return rank_of(victim, self._account)

        def largest_first(victim: Allocation) -> Rank:
            return -len(victim.tenants[machine.name].gpus), *by_rank(victim)

        # Small victims can use up what their queue borrows, where one large one would have done.
        for order in (by_rank, largest_first):
            if removed := self._free(machine, request, claim, tenants, order):
                return self._priced(removed, claim)
        self._dead_ends.append(_DeadEnd(machine, request, claim, tenants))
        return None

    def _priced(self, victims: list[Allocation], claim: set[str]) -> _Clearance:
        worst = max(rank_of(victim, self._account) for victim in victims)
        return _Clearance(worst, len(victims), victims, claim)

    def _free(
        self,
        machine: Machine,
        request: Request,
        claim: set[str],
        tenants: list[Allocation],
        order: Callable[[Allocation], Rank],
    ) -> list[Allocation]:
        """Those who must go for the request to fit; nobody if it cannot be done."""
        removed: list[Allocation] = []
        while lacking := machine.lacks(request, self._deserved_gpus(claim)):
            staying = (t for t in tenants if t not in removed and self._grounds.reaches(t, claim))
            helpful = [tenant for tenant in staying if self._eases(tenant, machine, lacking)]
            if not helpful:
                break
            removed.append(min(helpful, key=order))
            self._allocations.unbook(removed[-1])
        self._allocations.swap((), removed)
        return [] if lacking else removed

    def _clearance_by_backtracking(self, dead_end: _DeadEnd) -> _Clearance | None:
        machine, request, claim, tenants = dead_end
        tenants = sorted(tenants, key=lambda victim: rank_of(victim, self._account))

        def lacking() -> set[str]:
            return machine.lacks(request, self._deserved_gpus(claim))

        def may_take(victim: Allocation) -> bool:
            return self._grounds.reaches(victim, claim) and self._eases(victim, machine, lacking())

        at_stake = lacking() | claim
        goal = Goal(lambda: not lacking(), may_take, lambda v: _likeness(v, at_stake))
        if len(set(map(goal.likeness, tenants))) < 2:  # there was no other choice
            return None
        # Far fewer victims differ in their GPUs, so this quickly rules out most machines.
        gpus_alone = Goal(lambda: GPUS not in lacking(), may_take, lambda v: _likeness(v, set()))
        holders = [tenant for tenant in tenants if tenant.tenants[machine.name].gpus]
        if GPUS in lacking() and not victims_for(
            self._allocations, gpus_alone, holders, _MOST_TRIES_ON_A_MACHINE
        ):
            return None
        victims = victims_for(self._allocations, goal, tenants, _MOST_TRIES_ON_A_MACHINE)
        return self._priced(victims, claim) if victims else None

    def _clear_by_backtracking(self) -> Placement | None:
        """Starts again, since victims for one replica or capability can put others out of reach."""
        allocations, grounds, first_choice = self._allocations, self._grounds, self._removed
        allocations.swap((), first_choice)
        self._removed = []

        def may_take(victim: Allocation) -> bool:
            return grounds.reaches(victim, self._claim)

        def is_alternative(victim: Allocation) -> bool:
            wanted = self._evictable(victim) and may_take(victim) and self._is_in_the_way(victim)
            return wanted and victim not in first_choice

        others = in_rank_order(allocations, grounds.queues, self._account, is_alternative)
        candidates = [*first_choice, *islice(others, _MOST_ALTERNATIVES)]
        candidates.sort(key=lambda victim: rank_of(victim, self._account))
        at_stake = self._claim | {name for name, _ in self._ticket.request.resources}
        goal = Goal(lambda: bool(self._fit()), may_take, lambda v: _likeness(v, at_stake))
        self._removed = victims_for(allocations, goal, candidates, _MOST_TRIES_ACROSS_MACHINES)
        allocations.swap(self._removed, ())
        return self._fit() if self._removed else None

    def _is_in_the_way(self, victim: Allocation) -> bool:
        """Whether it uses a capability that binds, or a machine on which the job has a claim."""
        if not self._over_capability.isdisjoint(map(_lack, victim.charge)):
            return True
        machines = (self._machines[name] for name in victim.tenants if name in self._machines)
        whole = self._ticket.request.times(self._ticket.replicas)
        return any(self._grounds.claim(machine.lacks(whole)) for machine in machines)

    def _deserved_gpus(self, claim: set[str]) -> GpuQuota | None:
        borrow = self._grounds.may_borrow_gpus(claim)
        return self._allocations.allowance(self._ticket, capped=None, deserved=not borrow)

    def _eases(self, victim: Allocation, machine: Machine, lacking: set[str]) -> bool:
        request, tenant = self._ticket.request, victim.tenants[machine.name]
        if GPUS in lacking and tenant.gpus:
            held = (machine.devices[uuid] for uuid in tenant.gpus if uuid in machine.devices)
            cap = machine.cap_on(request)
            if cap and machine.counts_under(cap, tenant.request):
                return True
            # Where only a cap is in the way, a job that the cap does not count frees nothing.
            if suiting(held, request) and not (cap and machine.has_free_gpus_for(request)):
                return True
        return any(name in lacking for name, _ in tenant.request.resources)

    def _clear_capabilities(self) -> Placement | None:
        allocations, grounds = self._allocations, self._grounds
        while not (placement := self._fit()):
            wanted = allocations.room_for(
                self._ticket, self._deserved_gpus(self._claim), self._kept
            )
            charge = allocations.price(self._ticket, wanted, 0).charge if wanted else {}
            if not (obstacle := allocations.obstacle(self._account, charge.items())):
                return None
            claim = self._claim | grounds.claim(self._over_capability | {_lack(obstacle.resource)})
            if claim != self._claim:
                self._claim = claim
                continue
            victim = self._first_under(obstacle)
            if victim is None:
                return None
            allocations.unbook(victim)
            self._removed.append(victim)
        return placement

    def _first_under(self, obstacle: CapabilityExceeded) -> Allocation | None:
        def helps(victim: Allocation) -> bool:
            reached = self._evictable(victim) and self._grounds.reaches(victim, self._claim)
            return obstacle.resource in victim.charge and reached

        queues = [
            account for account in self._grounds.queues if obstacle.account in account.lineage
        ]
        return next(in_rank_order(self._allocations, queues, self._account, helps), None)


def would_reclaim(allocations: Allocations, ticket: SchedJob, holder: Allocation) -> bool:
    """Whether a waiting job would evict this holder, which is in the books, to make its room."""
    grounds = Reclaim(allocations, ticket, only_from=holder.account)
    if not grounds.queues or allocations.fit(ticket, nothing_kept, allocations.may_borrow(ticket)):
        return False
    room = VictimSearch(
        allocations, ticket, grounds, nothing_kept, lambda b: b.ticket.preemptible
    ).run()
    return room is not None and any(victim.booking is holder for victim in room.victims)


def _likeness(victim: Allocation, at_stake: set[str]) -> Hashable:
    """Equal for victims whose going frees the same, of GPUs and of the resources at stake."""
    amounts = [(n, a) for n, a in victim.charge.items() if n in at_stake or _lack(n) == GPUS]
    return victim.account, tuple(slot.node for slot in victim.placement), frozenset(amounts)


def _lack(resource: str) -> str:
    return GPUS if split_gpu_resource(resource) else resource
