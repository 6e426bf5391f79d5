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
    ReservedRoom,
    nothing_reserved,
)
from dibs.scheduler.eviction.backtracking import Goal, victims_for
from dibs.scheduler.eviction.candidates import (
    EvictionPolicy,
    Reclaim,
    VictimRank,
    in_rank_order,
    victim_rank,
)
from dibs.scheduler.messages import Placement, SchedJob
from dibs.scheduler.placement.gpu_choice import GpuQuota, suitable_gpus
from dibs.scheduler.placement.machine import GPUS, Machine

# How many jobs, across machines, are weighed against the victims that led nowhere.
_MOST_ALTERNATIVES = 16
# Sets of victims grow exponentially with the candidates, so only so many are tried.
_MOST_TRIES_ON_A_MACHINE, _MOST_TRIES_ACROSS_MACHINES = 128, 400


class Victim(NamedTuple):
    allocation: Allocation
    cause: str


class VictimChoice(NamedTuple):
    placement: Placement
    victims: list[Victim]


class _NodeVictims(NamedTuple):
    """What one more replica on one machine would cost. The cheapest sorts first."""

    worst: VictimRank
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
        job: SchedJob,
        policy: EvictionPolicy,
        reserved: ReservedRoom,
        evictable: Callable[[Allocation], bool],
    ) -> None:
        self._allocations, self._job, self._policy = allocations, job, policy
        self._reserved_room, self._evictable = reserved, evictable
        self._usage, self._machines = (
            allocations.usage_of(job),
            allocations.machines_for(job),
        )
        self._removed: list[Allocation] = []
        self._claim: set[str] = set()
        self._dead_ends: list[_DeadEnd] = []
        demand = allocations.demand_of(job).items() if policy.queues else ()
        self._over_capability = {
            _lack_name(n) for n, amount in demand if amount > self._usage.headroom(n)[0]
        }

    def run(self) -> VictimChoice | None:
        """Leaves the books as it found them."""
        if not self._policy.queues:
            return None
        placement = self._clear_machines() and self._clear_capabilities()
        if not placement and self._removed:
            placement = self._clear_by_backtracking()
        for victim in reversed(self._removed.copy()) if placement else ():
            self._allocations.add(victim)
            if without := self._fit():
                placement = without
                self._removed.remove(victim)
            else:
                self._allocations.remove(victim)
        self._allocations.swap((), self._removed)
        if not (placement and self._removed):
            return None
        return VictimChoice(placement, [Victim(v, self._policy.cause(v)) for v in self._removed])

    def _fit(self) -> Placement | None:
        return self._allocations.fit(
            self._job, self._reserved_room, self._policy.may_borrow_gpus(self._claim)
        )

    def _clear_machines(self) -> bool:
        allocations, job = self._allocations, self._job
        while True:
            gpu_quota = self._deserved_gpus(self._claim)
            slots = allocations.slots_for(job, self._machines, gpu_quota, self._reserved_room)
            if len(slots) == job.replicas:
                return True
            clearance = self._cheapest_clearance([slot.node for slot in slots])
            if clearance is None:
                return False
            self._claim |= clearance.claim
            allocations.swap(clearance.victims, ())
            self._removed += clearance.victims

    def _cheapest_clearance(self, placed_on: list[str]) -> _NodeVictims | None:
        """Machines are tried in the order of their first victims, until none can be cheaper."""
        best: _NodeVictims | None = None
        tried: set[str] = set()
        self._dead_ends = []

        def on_a_new_machine(victim: Allocation) -> bool:
            return self._evictable(victim) and not tried.issuperset(victim.by_node)

        for first in in_rank_order(
            self._allocations, self._policy.queues, self._usage, on_a_new_machine
        ):
            if best and best.worst <= victim_rank(first, self._usage):
                break
            for name in first.by_node:
                if name in self._machines and name not in tried:
                    machine = self._machines[name]
                    request = self._job.request.times(placed_on.count(name) + 1)
                    if best is None or self._could_match(best, machine, request):
                        found = self._clearance(machine, request)
                        if found and (best is None or found[:2] < best[:2]):
                            best = found
                tried.add(name)
        return best or next(
            filter(None, map(self._clearance_by_backtracking, self._dead_ends)), None
        )

    def _could_match(self, best: _NodeVictims, machine: Machine, request: Request) -> bool:
        """A quick no: too many of its GPUs are with jobs that would cost more than that."""
        to_spare = len(machine.free_devices) + len(machine.holders) - request.gpus
        for job_id, held in machine.jobs.items():
            if victim_rank(self._allocations.by_job[job_id], self._usage) > best.worst:
                to_spare -= len(held.gpus)
                if to_spare < 0:
                    return False
        return True

    def _clearance(self, machine: Machine, request: Request) -> _NodeVictims | None:
        if not machine.takes_jobs or self._reserved_room(machine):
            return None
        allocations, policy = self._allocations, self._policy
        if not (claim := policy.claim(machine.lacks(request) | self._over_capability)):
            return None
        to_spare, tenants = len(machine.free_devices) + len(machine.holders) - request.gpus, []
        for job_id, held in machine.jobs.items():
            if policy.may_evict(
                allocation := allocations.by_job[job_id], claim
            ) and self._evictable(allocation):
                tenants.append(allocation)
            elif (to_spare := to_spare - len(held.gpus)) < 0:
                return None

        def by_rank(victim: Allocation) -> VictimRank:
            return victim_rank(victim, self._usage)

        def largest_first(victim: Allocation) -> VictimRank:
            return -len(victim.by_node[machine.name].gpus), *by_rank(victim)

        # Small victims can use up what their queue borrows, where one large one would have done.
        for order in (by_rank, largest_first):
            if removed := self._free(machine, request, claim, tenants, order):
                return self._priced(removed, claim)
        self._dead_ends.append(_DeadEnd(machine, request, claim, tenants))
        return None

    def _priced(self, victims: list[Allocation], claim: set[str]) -> _NodeVictims:
        worst = max(victim_rank(victim, self._usage) for victim in victims)
        return _NodeVictims(worst, len(victims), victims, claim)

    def _free(
        self,
        machine: Machine,
        request: Request,
        claim: set[str],
        tenants: list[Allocation],
        order: Callable[[Allocation], VictimRank],
    ) -> list[Allocation]:
        """Those who must go for the request to fit; nobody if it cannot be done."""
        removed: list[Allocation] = []
        while lacking := machine.lacks(request, self._deserved_gpus(claim)):
            staying = (t for t in tenants if t not in removed and self._policy.may_evict(t, claim))
            helpful = [held for held in staying if self._eases(held, machine, lacking)]
            if not helpful:
                break
            removed.append(min(helpful, key=order))
            self._allocations.remove(removed[-1])
        self._allocations.swap((), removed)
        return [] if lacking else removed

    def _clearance_by_backtracking(self, dead_end: _DeadEnd) -> _NodeVictims | None:
        machine, request, claim, tenants = dead_end
        tenants = sorted(tenants, key=lambda victim: victim_rank(victim, self._usage))

        def lacking() -> set[str]:
            return machine.lacks(request, self._deserved_gpus(claim))

        def may_take(victim: Allocation) -> bool:
            return self._policy.may_evict(victim, claim) and self._eases(victim, machine, lacking())

        at_stake = lacking() | claim
        goal = Goal(lambda: not lacking(), may_take, lambda v: _equivalence_key(v, at_stake))
        if len(set(map(goal.equivalence_key, tenants))) < 2:  # there was no other choice
            return None
        # Far fewer victims differ in their GPUs, so this quickly rules out most machines.
        gpus_alone = Goal(
            lambda: GPUS not in lacking(), may_take, lambda v: _equivalence_key(v, set())
        )
        holders = [held for held in tenants if held.by_node[machine.name].gpus]
        if GPUS in lacking() and not victims_for(
            self._allocations, gpus_alone, holders, _MOST_TRIES_ON_A_MACHINE
        ):
            return None
        victims = victims_for(self._allocations, goal, tenants, _MOST_TRIES_ON_A_MACHINE)
        return self._priced(victims, claim) if victims else None

    def _clear_by_backtracking(self) -> Placement | None:
        """Starts again, since victims for one replica or capability can put others out of reach."""
        allocations, policy, first_choice = self._allocations, self._policy, self._removed
        allocations.swap((), first_choice)
        self._removed = []

        def may_take(victim: Allocation) -> bool:
            return policy.may_evict(victim, self._claim)

        def is_alternative(victim: Allocation) -> bool:
            wanted = self._evictable(victim) and may_take(victim) and self._is_in_the_way(victim)
            return wanted and victim not in first_choice

        others = in_rank_order(allocations, policy.queues, self._usage, is_alternative)
        candidates = [*first_choice, *islice(others, _MOST_ALTERNATIVES)]
        candidates.sort(key=lambda victim: victim_rank(victim, self._usage))
        at_stake = self._claim | {name for name, _ in self._job.request.resources}
        goal = Goal(lambda: bool(self._fit()), may_take, lambda v: _equivalence_key(v, at_stake))
        self._removed = victims_for(allocations, goal, candidates, _MOST_TRIES_ACROSS_MACHINES)
        allocations.swap(self._removed, ())
        return self._fit() if self._removed else None

    def _is_in_the_way(self, victim: Allocation) -> bool:
        """Whether it uses a capability that binds, or a machine on which the job has a claim."""
        if not self._over_capability.isdisjoint(map(_lack_name, victim.charge)):
            return True
        machines = (self._machines[name] for name in victim.by_node if name in self._machines)
        whole = self._job.request.times(self._job.replicas)
        return any(self._policy.claim(machine.lacks(whole)) for machine in machines)

    def _deserved_gpus(self, claim: set[str]) -> GpuQuota | None:
        borrow = self._policy.may_borrow_gpus(claim)
        return self._allocations.gpu_quota_for(self._job, capped=None, deserved=not borrow)

    def _eases(self, victim: Allocation, machine: Machine, lacking: set[str]) -> bool:
        request, held = self._job.request, victim.by_node[machine.name]
        if GPUS in lacking and held.gpus:
            devices = (machine.devices[uuid] for uuid in held.gpus if uuid in machine.devices)
            cap = machine.cap_on(request)
            if cap and machine.counts_under(cap, held.request):
                return True
            # Where only a cap is in the way, a job that the cap does not count frees nothing.
            if suitable_gpus(devices, request) and not (cap and machine.has_free_gpus_for(request)):
                return True
        return any(name in lacking for name, _ in held.request.resources)

    def _clear_capabilities(self) -> Placement | None:
        allocations, policy = self._allocations, self._policy
        while not (placement := self._fit()):
            wanted = allocations.room_for(
                self._job, self._deserved_gpus(self._claim), self._reserved_room
            )
            charge = allocations.allocation_for(self._job, wanted, 0).charge if wanted else {}
            if not (obstacle := allocations.exceeded_capability(self._usage, charge.items())):
                return None
            claim = self._claim | policy.claim(
                self._over_capability | {_lack_name(obstacle.resource)}
            )
            if claim != self._claim:
                self._claim = claim
                continue
            victim = self._first_under(obstacle)
            if victim is None:
                return None
            allocations.remove(victim)
            self._removed.append(victim)
        return placement

    def _first_under(self, obstacle: CapabilityExceeded) -> Allocation | None:
        def helps(victim: Allocation) -> bool:
            reached = self._evictable(victim) and self._policy.may_evict(victim, self._claim)
            return obstacle.resource in victim.charge and reached

        queues = [usage for usage in self._policy.queues if obstacle.usage in usage.lineage]
        return next(in_rank_order(self._allocations, queues, self._usage, helps), None)


def would_reclaim(allocations: Allocations, job: SchedJob, holder: Allocation) -> bool:
    """Whether a waiting job would evict this holder, which is in the books, to make its room."""
    policy = Reclaim(allocations, job, only_from=holder.usage)
    if not policy.queues or allocations.fit(job, nothing_reserved, allocations.may_borrow(job)):
        return False
    room = VictimSearch(
        allocations, job, policy, nothing_reserved, lambda b: b.job.preemptible
    ).run()
    return room is not None and any(victim.allocation is holder for victim in room.victims)


def _equivalence_key(victim: Allocation, at_stake: set[str]) -> Hashable:
    """Equal for victims whose going frees the same, of GPUs and of the resources at stake."""
    amounts = [(n, a) for n, a in victim.charge.items() if n in at_stake or _lack_name(n) == GPUS]
    return victim.usage, tuple(slot.node for slot in victim.placement), frozenset(amounts)


def _lack_name(resource: str) -> str:
    return GPUS if split_gpu_resource(resource) else resource
