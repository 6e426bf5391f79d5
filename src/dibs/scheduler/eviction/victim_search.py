"""Chooses the victims: the fewest, least deserving jobs whose eviction lets one job start.

The search has two phases. It removes candidates from the allocations, in rank order, until the job
fits: first on machines, then under capabilities. Then it puts back, last first, each victim that
turns out not to be needed. If removal in rank order leads nowhere, it backtracks.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from dibs.model.resources import VGPU_RESOURCES, Grant, Request, split_gpu_resource
from dibs.model.units import UNIT
from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocation, Allocations, CapabilityExceeded
from dibs.scheduler.eviction.backtracking import Goal, victims_for
from dibs.scheduler.eviction.candidates import EvictionPolicy, Reclaim
from dibs.scheduler.eviction.shared_cards import CardClearing
from dibs.scheduler.fitting import ReservedRoom, nothing_reserved
from dibs.scheduler.messages import Placement, SchedJob
from dibs.scheduler.placement.gpu_choice import GpuQuota, suitable_gpus
from dibs.scheduler.placement.machine import GPUS, Machine
from dibs.scheduler.quota.queue_usage import QueueUsage

# How many more candidates are considered when backtracking across machines.
_MOST_ALTERNATIVES = 16
# Sets of victims grow exponentially with the candidates, so only so many are tried.
_MOST_TRIES_ON_A_MACHINE, _MOST_TRIES_ACROSS_MACHINES = 128, 400

_VictimRank = tuple[float, ...]


class Victim(NamedTuple):
    allocation: Allocation
    cause: str


class VictimChoice(NamedTuple):
    """The victims for one job, and where that job runs once they have gone."""

    placement: Placement
    victims: list[Victim]


class _MachineVictims(NamedTuple):
    """The victims that make room for one more replica on a machine. The cheapest sorts first."""

    worst: _VictimRank
    how_many: int
    victims: list[Allocation]
    claim: set[str]


class _DeadEnd(NamedTuple):
    """A machine on which taking victims one by one made too little room."""

    machine: Machine
    request: Request
    claim: set[str]
    candidates: list[Allocation]


class VictimSearch:
    """One search for one job. `evictable` is false for a job that no policy may evict."""

    def __init__(
        self,
        allocations: Allocations,
        job: SchedJob,
        policy: EvictionPolicy,
        reserved: ReservedRoom,
        evictable: Callable[[Allocation], bool],
    ) -> None:
        self._allocations, self._job, self._policy = allocations, job, policy
        self._reserved, self._evictable = reserved, evictable
        self._usage, self._machines = allocations.usage_of(job), allocations.machines_for(job)
        self._removed: list[Allocation] = []  # the victims so far
        self._claim: set[str] = set()  # the resources that they are evicted for
        self._dead_ends: list[_DeadEnd] = []
        self._distances: dict[QueueUsage, int] = {}  # in the tree, from the job's queue
        demand = allocations.demand_of(job) | allocations.vgpu_needs(job) if policy.queues else {}
        self._over_capability = {
            _lack_name(n) for n, amount in demand.items() if amount > self._usage.headroom(n)[0]
        }

    def run(self) -> VictimChoice | None:
        """Returns the victims, or None if no eviction helps. Leaves the allocations unchanged."""
        if not self._policy.queues:
            return None
        placement = self._evict_for_machines() and self._evict_for_capabilities()
        if not placement and self._removed:
            placement = self._backtrack_across_machines()
        if placement:
            placement = self._put_back_unneeded(placement)
        self._allocations.swap((), self._removed)
        if not (placement and self._removed):
            return None
        return VictimChoice(placement, [Victim(v, self._policy.cause(v)) for v in self._removed])

    def _put_back_unneeded(self, placement: Placement) -> Placement:
        for victim in reversed(self._removed.copy()):
            self._allocations.add(victim)
            if beside_victim := self._fit():
                placement = beside_victim
                self._removed.remove(victim)
            else:
                self._allocations.remove(victim)
        return placement

    def _fit(self) -> Placement | None:
        borrow = self._policy.may_borrow_gpus(self._claim)
        return fitting.fit(self._allocations, self._job, self._reserved, borrow)

    def _evict_for_machines(self) -> bool:
        """Removes victims until every replica has a machine. False if that cannot be done."""
        allocations, job = self._allocations, self._job
        while True:
            gpu_quota = self._deserved_gpus(self._claim)
            slots = fitting.slots_for(allocations, job, self._machines, gpu_quota, self._reserved)
            if len(slots) == job.replicas:
                return True
            cheapest = self._cheapest_victims([slot.node for slot in slots])
            if cheapest is None:
                return False
            self._claim |= cheapest.claim
            allocations.swap(cheapest.victims, ())
            self._removed += cheapest.victims

    def _cheapest_victims(self, placed_on: list[str]) -> _MachineVictims | None:
        """Returns the cheapest victims that make room for one more replica, on any machine.

        Machines are tried in the order of their first victims, until none can be cheaper.
        """
        best: _MachineVictims | None = None
        tried: set[str] = set()
        self._dead_ends = []

        def on_a_new_machine(victim: Allocation) -> bool:
            return not tried.issuperset(victim.by_node) and self._evictable(victim)

        for first in self._by_rank(self._policy.queues, on_a_new_machine):
            if best and best.worst <= self._rank(first):
                break
            for name in first.by_node:
                if name in self._machines and name not in tried:
                    machine = self._machines[name]
                    request = self._job.request.times(placed_on.count(name) + 1)
                    if best is None or self._could_match(best, machine, request):
                        found = self._victims_on(machine, request)
                        if found and (best is None or found[:2] < best[:2]):
                            best = found
                tried.add(name)
        return best or next(filter(None, map(self._backtrack_on_machine, self._dead_ends)), None)

    def _could_match(self, best: _MachineVictims, machine: Machine, request: Request) -> bool:
        """Whether enough of a machine's GPUs are free, or held by jobs no costlier than `best`."""
        by_job, jobs = self._allocations.by_job, machine.jobs.items()
        costlier = (held.gpus for job_id, held in jobs if self._rank(by_job[job_id]) > best.worst)
        return machine.cards.could_fit_beside(request, costlier)

    def _victims_on(self, machine: Machine, request: Request) -> _MachineVictims | None:
        if not machine.takes_jobs or self._reserved(machine) or request.crowds_node:
            return None
        allocations, policy = self._allocations, self._policy
        if not (claim := policy.claim(machine.lacks(request) | self._over_capability)):
            return None
        candidates: list[Allocation] = []

        def staying() -> Iterator[tuple[Grant, ...]]:
            for job_id, held in machine.jobs.items():
                allocation = allocations.by_job[job_id]
                if policy.may_evict(allocation, claim) and self._evictable(allocation):
                    candidates.append(allocation)
                else:
                    yield held.gpus

        if not machine.cards.could_fit_beside(request, staying()):
            return None

        def largest_first(victim: Allocation) -> _VictimRank:
            grants = victim.by_node[machine.name].gpus
            return -sum(amount for _, amount in grants), *self._rank(victim)

        # Small victims can use up what their queue borrows, where one large one would have done.
        for order in (self._rank, largest_first):
            if removed := self._greedy_victims(machine, request, claim, candidates, order):
                return self._with_cost(removed, claim)
        self._dead_ends.append(_DeadEnd(machine, request, claim, candidates))
        return None

    def _with_cost(self, victims: list[Allocation], claim: set[str]) -> _MachineVictims:
        return _MachineVictims(max(map(self._rank, victims)), len(victims), victims, claim)

    def _greedy_victims(
        self,
        machine: Machine,
        request: Request,
        claim: set[str],
        candidates: list[Allocation],
        order: Callable[[Allocation], _VictimRank],
    ) -> list[Allocation]:
        """Returns victims, taken in `order`, that let the request fit; none if it never does."""
        policy, removed = self._policy, list[Allocation]()
        if machine.cards.shared and request.gpus:

            def may_take(victim: Allocation) -> bool:
                return victim in candidates and policy.may_evict(victim, claim)

            clearing = CardClearing(self._allocations, machine, request, may_take, order)
            removed = clearing.remove_victims(self._deserved_gpus(claim))
        while lacking := machine.lacks(request, self._deserved_gpus(claim)):
            staying = (v for v in candidates if v not in removed and policy.may_evict(v, claim))
            helpful = [victim for victim in staying if self._frees_any(victim, machine, lacking)]
            if not helpful:
                break
            removed.append(min(helpful, key=order))
            self._allocations.remove(removed[-1])
        self._allocations.swap((), removed)
        return [] if lacking else removed

    def _backtrack_on_machine(self, dead_end: _DeadEnd) -> _MachineVictims | None:
        machine, request, claim, candidates = dead_end
        candidates = sorted(candidates, key=self._rank)

        def lacking() -> set[str]:
            return machine.lacks(request, self._deserved_gpus(claim))

        def may_take(victim: Allocation) -> bool:
            allowed = self._policy.may_evict(victim, claim)
            return allowed and self._frees_any(victim, machine, lacking())

        at_stake = lacking() | claim
        goal = Goal(lambda: not lacking(), may_take, lambda v: _equivalence_key(v, at_stake))
        if len(set(map(goal.equivalence_key, candidates))) < 2:  # there was no other choice
            return None
        # Few candidates differ in GPUs alone, so a search for just GPUs rules out most machines.
        gpus_alone = Goal(lambda: GPUS not in lacking(), may_take, _equivalence_key)
        holders = [victim for victim in candidates if victim.by_node[machine.name].gpus]
        if GPUS in lacking() and not victims_for(
            self._allocations, gpus_alone, holders, _MOST_TRIES_ON_A_MACHINE
        ):
            return None
        victims = victims_for(self._allocations, goal, candidates, _MOST_TRIES_ON_A_MACHINE)
        return self._with_cost(victims, claim) if victims else None

    def _backtrack_across_machines(self) -> Placement | None:
        """Searches anew: victims for one replica or capability can put others out of reach."""
        allocations, policy, first_choice = self._allocations, self._policy, self._removed
        allocations.swap((), first_choice)
        self._removed = []

        def may_take(victim: Allocation) -> bool:
            return policy.may_evict(victim, self._claim)

        def is_alternative(victim: Allocation) -> bool:
            wanted = self._evictable(victim) and may_take(victim) and self._is_in_the_way(victim)
            return wanted and victim not in first_choice

        others = self._by_rank(policy.queues, is_alternative)
        candidates = sorted([*first_choice, *islice(others, _MOST_ALTERNATIVES)], key=self._rank)
        at_stake = self._claim | {name for name, _ in self._job.request.resources}
        goal = Goal(lambda: bool(self._fit()), may_take, lambda v: _equivalence_key(v, at_stake))
        self._removed = victims_for(allocations, goal, candidates, _MOST_TRIES_ACROSS_MACHINES)
        allocations.swap(self._removed, ())
        return self._fit() if self._removed else None

    def _is_in_the_way(self, victim: Allocation) -> bool:
        """Whether a victim uses a capability that binds, or a machine that the job can claim."""
        if not self._over_capability.isdisjoint(map(_lack_name, victim.charge)):
            return True
        machines = (self._machines[name] for name in victim.by_node if name in self._machines)
        whole = self._job.request.times(self._job.replicas)
        return any(self._policy.claim(machine.lacks(whole)) for machine in machines)

    def _deserved_gpus(self, claim: set[str]) -> GpuQuota | None:
        borrow = self._policy.may_borrow_gpus(claim)
        return self._allocations.gpu_quota_for(self._job, capped=None, deserved=not borrow)

    def _frees_any(self, victim: Allocation, machine: Machine, lacking: set[str]) -> bool:
        """Whether evicting the victim frees any of what the job is `lacking` on the machine."""
        request, held = self._job.request, victim.by_node[machine.name]
        if GPUS in lacking and held.gpus:
            devices = (machine.devices[uuid] for uuid, _ in held.gpus if uuid in machine.devices)
            cap = machine.cap_on(request)
            if cap and machine.counts_under(cap, held.request):
                return True
            # Where only a cap is in the way, a job that the cap does not count frees nothing.
            if suitable_gpus(machine.offered(list(devices), request), request) and not (
                cap and machine.has_free_gpus_for(request)
            ):
                return True
        return any(name in lacking for name, _ in held.request.resources)

    def _evict_for_capabilities(self) -> Placement | None:
        """Removes victims until no capability is in the job's way, and returns its placement."""
        allocations, policy = self._allocations, self._policy
        while not (placement := self._fit()):
            gpu_quota = self._deserved_gpus(self._claim)
            wanted = fitting.room_for(allocations, self._job, gpu_quota, self._reserved)
            charge = allocations.allocation_for(self._job, wanted, 0).charge if wanted else {}
            if not (exceeded := allocations.exceeded_capability(self._usage, charge.items())):
                return None
            lacking = self._over_capability | {_lack_name(exceeded.resource)}
            claim = self._claim | policy.claim(lacking)
            if claim != self._claim:
                self._claim = claim
                continue
            victim = self._first_victim_under(exceeded)
            if victim is None:
                return None
            allocations.remove(victim)
            self._removed.append(victim)
        return placement

    def _first_victim_under(self, exceeded: CapabilityExceeded) -> Allocation | None:
        def helps(victim: Allocation) -> bool:
            allowed = self._evictable(victim) and self._policy.may_evict(victim, self._claim)
            return exceeded.resource in victim.charge and allowed

        queues = [usage for usage in self._policy.queues if exceeded.usage in usage.lineage]
        return next(self._by_rank(queues, helps), None)

    def _rank(self, victim: Allocation) -> _VictimRank:
        """Returns the sort key of a victim: the least is evicted first.

        Nearest in the tree, lower queue priority, lower job priority, higher share, newest.
        """
        usage, job = victim.usage, victim.job
        distance, priority = self._distances.get(usage), usage.queue.priority
        if distance is None:
            distance = self._distances[usage] = self._usage.distance_to(usage)
        return distance, priority, job.priority, -usage.share, -victim.started_at, -job.order

    def _by_rank(
        self, queues: list[QueueUsage], wanted: Callable[[Allocation], bool]
    ) -> Iterator[Allocation]:
        """Yields the queues' `wanted` jobs. Undo any change to the allocations between steps."""
        # Most searches end among the nearest queues, so the others are not even opened.
        by_distance: defaultdict[int, list[QueueUsage]] = defaultdict(list)
        for usage in queues:
            by_distance[self._usage.distance_to(usage)].append(usage)
        for _, equally_near in sorted(by_distance.items()):
            running = (filter(wanted, self._policy.candidates_in(usage)) for usage in equally_near)
            yield from heapq.merge(*running, key=self._rank)


def would_reclaim(allocations: Allocations, job: SchedJob, holder: Allocation) -> bool:
    """Whether a waiting job would evict `holder`, which must be among the allocations."""
    policy = Reclaim(allocations, job, only_from=holder.usage)
    if not policy.queues or fitting.fit(
        allocations, job, nothing_reserved, allocations.may_borrow(job)
    ):
        return False
    search = VictimSearch(allocations, job, policy, nothing_reserved, lambda a: a.job.preemptible)
    choice = search.run()
    return choice is not None and any(victim.allocation is holder for victim in choice.victims)


def _equivalence_key(victim: Allocation, at_stake: Container[str] = ()) -> Hashable:
    """Returns a key that is equal for victims that free the same GPUs and `at_stake` resources."""
    amounts = [(n, a) for n, a in victim.charge.items() if n in at_stake or _lack_name(n) == GPUS]
    # Parts free the same only if they are of the same card.
    places = tuple(slot.node if slot.amount == UNIT else slot for slot in victim.placement)
    return victim.usage, places, frozenset(amounts)


def _lack_name(resource: str) -> str:
    """Returns a resource's name as `Machine.lacks` gives it, where all GPUs are one."""
    return GPUS if split_gpu_resource(resource) or resource in VGPU_RESOURCES else resource
