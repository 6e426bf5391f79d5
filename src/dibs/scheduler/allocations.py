"""What each job holds, by machine and by queue, and what quotas leave for one more."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from dibs.model.node import Node
from dibs.model.queue import BUILT_IN, Amounts, Tree
from dibs.model.resources import NVIDIA, Request, gpu_resource
from dibs.model.settings import QuotaMode, Settings
from dibs.model.units import UNIT, Amount
from dibs.scheduler.messages import Placement, SchedJob
from dibs.scheduler.placement.cluster import Cluster
from dibs.scheduler.placement.gpu_choice import GpuKind, GpuQuota, choose_gpus
from dibs.scheduler.placement.machine import Machine, NodeAllocation
from dibs.scheduler.quota.entitlements import Entitlements
from dibs.scheduler.quota.queue_usage import QueueUsage, RunningKey
from dibs.scheduler.quota.tree import QuotaTree

# Gives how much more of a resource a queue may take, and the queue whose quota says so.
Headroom = Callable[[QueueUsage, str], tuple[int, QueueUsage]]

_MOST_REMEMBERED = 100_000


class Allocation(Struct, frozen=True, eq=False, gc=False):
    """What one job holds on its machines, and what that costs its queue."""

    job: SchedJob
    placement: Placement
    started_at: float
    usage: QueueUsage
    charge: Amounts  # what it adds to `usage`
    judged: Amounts  # its GPUs, under the resources that say whether they are borrowed
    by_node: dict[str, NodeAllocation]
    running_key: RunningKey
    is_part: bool  # whether it holds parts of cards
    gpu_amount: int

    @property
    def gpus(self) -> list[str]:
        return [uuid for slot in self.placement for uuid in slot.gpus]

    @property
    def borrows_gpus(self) -> bool:
        """Whether its queue borrows its kind of GPU. Valid only while it is in `Allocations`."""
        return not self.usage.borrowed.isdisjoint(self.judged)

    @property
    def holds_borrowed_gpus(self) -> bool:
        """Whether what its queue borrows counts against this job.

        Parts of cards count as borrowed first, so a notebook does not expose its team's large run.
        """
        if self.is_part or not self.usage.in_parts:
            return self.borrows_gpus
        return self.usage.borrows_whole_cards(self.judged)


class CapabilityExceeded(NamedTuple):
    """A capability that leaves too little of a resource."""

    usage: QueueUsage
    resource: str
    needed: int


class Allocations:
    def __init__(self, settings: Settings) -> None:
        self.cluster = Cluster(settings)
        self.quota_tree = QuotaTree(BUILT_IN, settings.quota_mode)
        self.entitlements = Entitlements(self.quota_tree, [])
        self.by_job: dict[str, Allocation] = {}
        self.gpus_of_user: defaultdict[int, int] = defaultdict(int)  # in thousandths
        self._demands: dict[str, SchedJob] = {}
        # By queue, request and replicas: one such job, and how many there are.
        self._alike_demands: dict[tuple[str, Request, int], tuple[SchedJob, int]] = {}
        self._vendors = {NVIDIA}
        # What a job that asks for an amount of GPU memory demands depends on the cards that exist.
        self._has_sized_shares, self._hardware_changes = False, 0
        self._nodes_changed = True
        self.recounts = 0  # rises when a change of nodes or queues is taken up
        self._needs: dict[tuple[Request, int], Amounts] = {}
        # Ever smaller sets of nodes and GPUs with a blackout ahead, for unlimited jobs to avoid.
        self.best_avoided: list[frozenset[str]] = []
        # The cache of `Prefilter._could_ever_start`, which holds until a node or a rule changes.
        self.within_reach: dict[tuple[QueueUsage, Request, int], bool] = {}
        self._judged_names: dict[tuple[QueueUsage, Request | None], set[str]] = {}
        # The queues that borrow GPUs, by name, and those whose use has changed since.
        self._borrowers: dict[str, QueueUsage] = {}
        self._unchecked: set[QueueUsage] = set()
        self._borrowers_as_of: tuple[int, int] | None = None

    # Changes

    def set_node(self, node: Node) -> None:
        self.cluster.set_node(node)
        self._nodes_changed = True

    def remove_node(self, name: str) -> None:
        self.cluster.remove_node(name)
        self._nodes_changed = True

    def note_departure(self, node: str) -> None:
        """Notes that a job left a node. What is out of use counts in totals only while held."""
        machine = self.cluster.machines[node]
        has_unusable = len(machine.cards.usable) < len(machine.devices)
        self._nodes_changed |= has_unusable or bool(machine.node.closed)

    def set_rules(self, tree: Tree, settings: Settings) -> None:
        self.cluster.set_settings(settings)
        if tree != self.quota_tree.tree or settings.quota_mode != self.quota_tree.mode:
            self._replace_quota_tree(tree, settings.quota_mode)

    def set_demand(self, job_id: str, job: SchedJob | None) -> None:
        """Counts a job, waiting or running, in its queue's demand. None takes it out."""
        if known := self._demands.pop(job_id, None):
            self.count_demand(known, -1)
        if job:
            self.count_demand(job, +1)
            self._demands[job_id] = job

    def count_demand(self, job: SchedJob, count: int) -> None:
        """Counts that many more such jobs in their queue's demand; fewer if it is negative."""
        self.quota_tree.add_demand(job.queue, self.demand_of(job), count)
        self.cluster.packing.census.count(job.request, job.replicas * count)
        self._has_sized_shares |= bool(job.request.gpu_share)
        key = job.queue, job.request, job.replicas
        if total := self._alike_demands.pop(key, (job, 0))[1] + count:
            self._alike_demands[key] = job, total

    def bring_up_to_date(self) -> None:
        """Recomputes totals and deserved amounts, if a node, a rule or demand has changed."""
        if self._nodes_changed:
            amounts, devices = self.cluster.totals()
            vendors = {device.vendor for device in devices} or {NVIDIA}
            other_cards = self._hardware_changes != self.cluster.hardware_changes
            self._hardware_changes = self.cluster.hardware_changes
            sizes_matter = self._has_sized_shares or self.quota_tree.vgpu.names
            if vendors != self._vendors or (other_cards and sizes_matter):
                self._vendors = vendors
                self._replace_quota_tree(self.quota_tree.tree, self.quota_tree.mode)
            self.quota_tree.set_totals(amounts, devices, self.cluster.kinds(None))
            self.entitlements = Entitlements(self.quota_tree, self.cluster.kinds(None))
            self._judged_names.clear()
            self.within_reach.clear()
            self._needs.clear()
            self._unchecked.clear()
            self.recounts += 1
            self._nodes_changed = False
        self.quota_tree.divide()
        self.cluster.follow_census()

    def allocation_for(self, job: SchedJob, placement: Placement, started_at: float) -> Allocation:
        """Returns what the job would hold and cost in that placement, without adding it."""
        usage, request = self.usage_of(job), job.request
        charge = dict(request.times(job.replicas).resources)
        judged: Amounts = {}
        ends_by = started_at + job.max_runtime
        by_node: dict[str, NodeAllocation] = {}
        replicas: dict[str, int] = {}
        kinds: dict[GpuKind, int] = {}
        cards: dict[GpuKind, int] = {}
        for slot in placement:
            replicas[slot.node] = count = replicas.get(slot.node, 0) + 1
            gpus = by_node[slot.node].gpus + slot.grants if count > 1 else slot.grants
            by_node[slot.node] = NodeAllocation(request.times(count), gpus, ends_by)
            devices = self.cluster.machines[slot.node].devices
            for uuid in slot.gpus:
                # A card can vanish from under a running job.
                kind = (d.vendor, d.name) if (d := devices.get(uuid)) else (NVIDIA, "")
                kinds[kind] = kinds.get(kind, 0) + slot.amount
                cards[kind] = cards.get(kind, 0) + 1
        for kind, amount in kinds.items():
            for name in self.quota_tree.charged_as(kind):
                charge[name] = charge.get(name, 0) + amount
            if self.quota_tree.vgpu.names:
                cost = self.quota_tree.vgpu.cost(request, kind, cards[kind])
                charge |= {name: charge.get(name, 0) + more for name, more in cost.items()}
            name = self.quota_tree.judged_as(usage, kind)
            judged[name] = judged.get(name, 0) + amount
        running_key = RunningKey(job.priority, -started_at, -job.order, job.id)
        held = charge, judged, by_node, running_key, request.shares_gpu, sum(judged.values())
        return Allocation(job, placement, started_at, usage, *held)

    def add(self, allocation: Allocation) -> None:
        job, usage = allocation.job, allocation.usage
        self.by_job[job.id] = allocation
        for node, held in allocation.by_node.items():
            self.cluster.add_job(node, job.id, held)
        self.gpus_of_user[job.user_id] += allocation.gpu_amount
        usage.charge(allocation.charge, +1)
        self._unchecked.add(usage)
        if allocation.is_part:
            for name, amount in allocation.judged.items():
                usage.in_parts[name] += amount
        if not job.preemptible:
            usage.pin(allocation.charge, +1)
            self.entitlements.note_pinned()
        insort(usage.running, allocation.running_key)

    def remove(self, allocation: Allocation) -> None:
        job, usage = allocation.job, allocation.usage
        del self.by_job[job.id]
        for node in allocation.by_node:
            self.cluster.remove_job(node, job.id)
        self.gpus_of_user[job.user_id] -= allocation.gpu_amount
        usage.charge(allocation.charge, -1)
        self._unchecked.add(usage)
        if allocation.is_part:
            for name, amount in allocation.judged.items():
                usage.in_parts[name] -= amount
        if not job.preemptible:
            usage.pin(allocation.charge, -1)
            self.entitlements.note_pinned()
        del usage.running[bisect_left(usage.running, allocation.running_key)]

    def swap(self, out: Iterable[Allocation], into: Iterable[Allocation]) -> None:
        for allocation in out:
            self.remove(allocation)
        for allocation in into:
            self.add(allocation)

    def _replace_quota_tree(self, tree: Tree, mode: QuotaMode) -> None:
        devices = (d for machine in self.cluster.machines.values() for d in machine.node.devices)
        quota_tree = QuotaTree(tree, mode, devices)
        running = list(self.by_job.values())
        self.quota_tree, self._nodes_changed = quota_tree, True
        self.swap(running, [self.allocation_for(a.job, a.placement, a.started_at) for a in running])
        for job, count in self._alike_demands.values():
            quota_tree.add_demand(job.queue, self.demand_of(job), count)

    # Queries

    def usage_of(self, job: SchedJob) -> QueueUsage:
        return self.quota_tree.by_name[job.queue]

    def running_in(self, usage: QueueUsage) -> Iterator[Allocation]:
        """Yields a queue's own jobs, the first to be evicted first."""
        return map(self.by_job.__getitem__, map(attrgetter("job_id"), usage.running))

    def running_on(self, nodes: Iterable[str]) -> Iterator[Allocation]:
        """Yields the jobs on these nodes. A gang comes once for each of its nodes."""
        return (self.by_job[each] for node in nodes for each in self.cluster.machines[node].jobs)

    def machines_for(self, job: SchedJob) -> dict[str, Machine]:
        return self.cluster.candidates(job.request, self.usage_of(job).affinity)[-1]

    def machines_within_quota(self, job: SchedJob) -> dict[str, Machine]:
        """Returns the job's machines with a GPU model that quotas would allow, given room."""
        left = self.gpu_quota_for(job, QueueUsage.headroom_on_empty_nodes, not self.may_borrow(job))
        machines = self.machines_for(job)
        if left is None:
            return machines
        return {
            name: m
            for name, m in machines.items()
            if choose_gpus(m.offered(m.node.devices, job.request), job.request, left.copy())
        }

    def least_each(self, job: SchedJob) -> Amount:
        """Returns how much the job would take of each of its cards, if it got the largest."""
        request = job.request
        if request.gpu_share:
            return self.cluster.amounts(request)[0]
        return request.gpu_fraction or UNIT

    def most_gpus(self, job: SchedJob) -> int:
        """Returns the amount of GPUs that the job would take, if it got the smallest cards."""
        return job.gpus * self.cluster.amounts(job.request)[1]

    def demand_of(self, job: SchedJob) -> Amounts:
        request = job.request
        demand = dict(job.resources)
        if request.gpus:
            for vendor in [request.gpu_vendor] if request.gpu_vendor else self._vendors:
                demand[gpu_resource(vendor)] = self.most_gpus(job)
        return demand

    def needs_of(self, job: SchedJob) -> Amounts:
        """Returns the job's demand, also under its GPU model if only one model suits it."""
        if (needs := self._needs.get(key := (job.request, job.replicas))) is None:
            needs = self.demand_of(job)
            if job.gpus and len(kinds := self.cluster.kinds(job.request)) == 1:
                needs |= dict.fromkeys(self.quota_tree.charged_as(kinds[0]), self.most_gpus(job))
            if len(self._needs) > _MOST_REMEMBERED:
                self._needs.clear()
            needs = self._needs[key] = needs | self.vgpu_needs(job)
        return needs

    def vgpu_needs(self, job: SchedJob) -> Amounts:
        """Returns the least that the job would take under Volcano's vGPU quotas."""
        if not (self.quota_tree.vgpu.names and job.gpus):
            return {}
        kinds = self.cluster.kinds(job.request)
        return self.quota_tree.vgpu.least_cost(job.request, kinds, job.gpus)

    def judged_names(self, usage: QueueUsage, request: Request | None = None) -> set[str]:
        """Returns the resources that say whether the queue borrows GPUs that suit the request."""
        if (names := self._judged_names.get((usage, request))) is None:
            names = {self.quota_tree.judged_as(usage, kind) for kind in self.cluster.kinds(request)}
            if len(self._judged_names) > _MOST_REMEMBERED:
                self._judged_names.clear()
            self._judged_names[usage, request] = names
        return names

    def gpu_borrowers(self) -> list[QueueUsage]:
        """Returns the queues without children that hold more GPUs than they deserve."""
        if self._borrowers_as_of != (as_of := (self.recounts, self.quota_tree.divisions)):
            self._borrowers_as_of, self._borrowers = as_of, {}
            self._unchecked = {u for u in self.quota_tree.by_name.values() if u.running}
        while self._unchecked:
            usage = self._unchecked.pop()
            over = any([usage.spare(name) < 0 for name in self.judged_names(usage)])
            if over and not usage.children:
                self._borrowers[usage.name] = usage
            else:
                self._borrowers.pop(usage.name, None)
        return [self._borrowers[name] for name in sorted(self._borrowers)]

    def gpus_owed(self, usage: QueueUsage, each: int, request: Request | None = None) -> int:
        """Returns how many more cards the queue deserves `each` of."""
        owed = 0
        for name in self.judged_names(usage, request):
            if (spare := usage.deserved.get(name, 0) - usage.used[name]) > 0:
                owed += spare // each
        return owed

    def would_borrow(self, job: SchedJob) -> bool:
        """Whether the job would take its queue past what it deserves, whichever GPUs it got."""
        usage, request = self.quota_tree.by_name[job.queue], job.request
        if request.gpus:
            # One try of a job asks this several times.
            if (last := usage.last_owed) is None or last[0] is not request:
                last = request, self.gpus_owed(usage, self.least_each(job), request)
                usage.last_owed = last
            return request.gpus * job.replicas > last[1]
        return any(
            usage.deserved.get(name) and amount * job.replicas > usage.spare(name)
            for name, amount in request.resources
        )

    def exceeds_deserved_alone(self, job: SchedJob) -> bool:
        """Whether the job would borrow GPUs even if its queue ran nothing else."""
        usage = self.usage_of(job)
        names = self.judged_names(usage, job.request) if job.gpus else ()
        each = self.least_each(job)
        return sum([usage.deserved.get(name, 0) // each for name in names]) < job.gpus

    def within_guarantee(self, job: SchedJob) -> bool:
        """Whether its queue's idle guarantees cover the job's GPUs or, with none, all it asks."""
        if not self.quota_tree.has_guarantees:
            return False
        lineage = self.usage_of(job).lineage

        def covered(name: str, amount: int) -> bool:
            return amount <= sum([usage.idle_guarantee(name) for usage in lineage])

        if job.gpus:
            charged = map(self.quota_tree.charged_as, self.cluster.kinds(job.request))
            return any(covered(name, self.most_gpus(job)) for names in charged for name in names)
        return bool(job.resources) and all(covered(name, amount) for name, amount in job.resources)

    def may_borrow(self, job: SchedJob) -> bool:
        """Whether the job may borrow: not if it would keep borrowed GPUs by refusing eviction."""
        return job.preemptible or not (job.gpus and self.usage_of(job).queue.deserved)

    def blocked_by_no_preempt(self, job: SchedJob) -> bool:
        """Whether the job cannot be evicted, and would have to take what is not its to keep."""
        if job.preemptible:
            return False
        return bool(self.past_stated_deserved(job) or self.entitlement_in_the_way(job))

    def entitlement_in_the_way(self, job: SchedJob) -> CapabilityExceeded | None:
        """Returns the entitlement of other queues that a non-preemptible job would take from."""
        if job.preemptible:
            return None
        return self.quota_in_the_way(job, self.entitlements.headroom)

    def past_stated_deserved(self, job: SchedJob) -> tuple[str, int] | None:
        """Returns a resource that a non-preemptible job would borrow, and how much it asks for.

        That is GPUs, or any resource of which its queue states what it deserves.
        """
        if job.preemptible:
            return None
        usage = self.usage_of(job)
        if not self.may_borrow(job) and self.would_borrow(job):
            names = sorted(self.judged_names(usage, job.request)) or [gpu_resource(NVIDIA)]
            return max(names, key=usage.spare), job.gpus * self.least_each(job)
        stated = (pair for pair in job.resources if pair[0] in usage.queue.deserved)
        return next((pair for pair in stated if pair[1] > usage.spare(pair[0])), None)

    def over_user_cap(self, job: SchedJob) -> bool:
        most = self.cluster.settings.user_max_gpus
        if not (most and job.gpus):
            return False
        return self.gpus_of_user[job.user_id] + self.most_gpus(job) > most * UNIT

    def exceeded_capability(
        self, usage: QueueUsage, charge: Iterable[tuple[str, int]]
    ) -> CapabilityExceeded | None:
        """Returns the first quota that the charge exceeds. Room on nodes is not checked."""
        for resource, needed in charge:
            if resource in usage.limited:
                room, whose = usage.headroom(resource)
                if needed > room:
                    return CapabilityExceeded(whose, resource, needed)
        return None

    def quota_in_the_way(self, job: SchedJob, room_of: Headroom) -> CapabilityExceeded | None:
        """Returns a quota that stops the job whichever GPUs it got, by the measure `room_of`."""
        usage = self.usage_of(job)
        for name, needed in (*job.resources, *self.vgpu_needs(job).items()):
            room, whose = room_of(usage, name)
            if needed > room:
                return CapabilityExceeded(whose, name, needed)
        if not job.gpus:
            return None
        tightest: dict[str, tuple[int, QueueUsage]] = {}  # for each kind of GPU that would do
        for kind in self.cluster.kinds(job.request):
            rooms = {name: room_of(usage, name) for name in self.quota_tree.charged_as(kind)}
            name = min(rooms, key=lambda name: rooms[name][0])
            tightest[name] = rooms[name]
        each = self.least_each(job)
        if tightest and sum([max(0, room // each) for room, _ in tightest.values()]) < job.gpus:
            # A stated capability says more than a model of which there are simply too few.
            name = max(tightest, key=lambda name: len(tightest[name][1].lineage))
            return CapabilityExceeded(tightest[name][1], name, job.gpus * each)
        return None

    def gpu_quota_for(
        self, job: SchedJob, capped: Headroom | None, deserved: bool
    ) -> GpuQuota | None:
        """Returns how much of each kind of GPU the job may take, or None if there are plenty.

        `capped` measures what capabilities leave, and `deserved` forbids borrowing. A
        non-preemptible job is also held to what other queues' entitlements leave.
        """
        if not job.request.gpus:
            return None
        usage, left = self.usage_of(job), dict[str, int]()
        if job.preemptible and not (capped and usage.limited):
            alike = len(self.judged_names(usage, job.request)) == 1 and not job.request.gpu_share
            if not deserved or (alike and not self.would_borrow(job)):
                return None
        draws: dict[GpuKind, tuple[str, ...]] = {}
        for kind in self.cluster.kinds(job.request):
            counters: tuple[str, ...] = ()
            if capped:
                counters = tuple(usage.limited.intersection(self.quota_tree.charged_as(kind)))
                left |= {n: capped(usage, n)[0] for n in counters if n not in left}
            if deserved:
                judged = self.quota_tree.judged_as(usage, kind)
                counters += (f"deserved {judged}",)
                left[counters[-1]] = usage.spare(judged)
            if not job.preemptible:
                for name in self.quota_tree.charged_as(kind):
                    counters += (f"unpromised {name}",)
                    left[counters[-1]] = self.entitlements.headroom(usage, name)[0]
            draws[kind] = counters
        binds = min(left.values(), default=math.inf) < self.most_gpus(job)
        return GpuQuota(left, draws) if binds else None
