"""Who holds what, by machine and by queue, and where one more job would fit."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.node import Node
from dibs.model.queue import BUILT_IN, Amounts, Tree
from dibs.model.resources import NVIDIA, Request, gpu_resource
from dibs.model.settings import Settings
from dibs.model.units import UNIT
from dibs.scheduler.messages import Placement, SchedJob, Slot
from dibs.scheduler.placement.cluster import Cluster, kinds_on
from dibs.scheduler.placement.gpu_choice import GpuQuota, Kind, choose_gpus
from dibs.scheduler.placement.machine import Machine, Tenant
from dibs.scheduler.quota.entitlements import Entitlements
from dibs.scheduler.quota.queue_usage import QueueUsage, Seniority
from dibs.scheduler.quota.tree import QuotaTree

# The room on a machine that a reservation keeps from the job in hand.
Kept = Callable[[Machine], Request | None]
Headroom = Callable[[QueueUsage, str], tuple[int, QueueUsage]]

_MOST_REMEMBERED = 100_000


def nothing_kept(_: Machine) -> None:
    return None


class Allocation(Struct, frozen=True, eq=False, gc=False):
    """A job in its place, with what that costs its queue."""

    ticket: SchedJob
    placement: Placement
    started_at: float
    account: QueueUsage
    charge: Amounts
    judged: Amounts  # its GPUs, under the resources that say whether they are borrowed
    tenants: dict[str, Tenant]  # by node
    seniority: Seniority

    @property
    def borrows_gpus(self) -> bool:
        """Ask only while it is in the books."""
        return not self.account.borrowed.isdisjoint(self.judged)


class CapabilityExceeded(NamedTuple):
    """A capability that leaves too little of a resource."""

    account: QueueUsage
    resource: str
    needed: int


class Allocations:
    def __init__(self, settings: Settings) -> None:
        self.cluster = Cluster(settings)
        self.quota_tree = QuotaTree(BUILT_IN, settings.quota_mode)
        self.entitlements = Entitlements(self.quota_tree, [])
        self.bookings: dict[str, Allocation] = {}
        self.gpus_of_user: defaultdict[int, int] = defaultdict(int)
        self._demands: dict[str, SchedJob] = {}
        self._vendors = {NVIDIA}
        self._nodes_changed = True
        # Answers that `prefilter` keeps until a node or a rule changes.
        self.within_reach: dict[tuple[QueueUsage, Request, int], bool] = {}
        self._judged_names: dict[tuple[QueueUsage, Request | None], set[str]] = {}

    # Keeping them

    def set_node(self, node: Node) -> None:
        self.cluster.set_node(node)
        self._nodes_changed = True

    def remove_node(self, name: str) -> None:
        self.cluster.remove_node(name)
        self._nodes_changed = True

    def note_departure(self, node: str) -> None:
        """A closed node counts for what its jobs hold."""
        self._nodes_changed |= bool(self.cluster.machines[node].node.closed)

    def set_rules(self, tree: Tree, settings: Settings) -> None:
        self.cluster.set_settings(settings)
        if tree != self.quota_tree.tree or settings.quota_mode != self.quota_tree.mode:
            self._open_ledger(QuotaTree(tree, settings.quota_mode))

    def set_demand(self, job_id: str, ticket: SchedJob | None) -> None:
        """A job's demand is the same whether it runs or waits."""
        if known := self._demands.pop(job_id, None):
            self.quota_tree.add_demand(known.queue, self.demand_of(known), -1)
        if ticket:
            self.quota_tree.add_demand(ticket.queue, self.demand_of(ticket), +1)
            self._demands[job_id] = ticket

    def bring_up_to_date(self) -> None:
        if self._nodes_changed:
            amounts, devices = self.cluster.totals()
            if (vendors := {device.vendor for device in devices} or {NVIDIA}) != self._vendors:
                self._vendors = vendors
                self._open_ledger(QuotaTree(self.quota_tree.tree, self.quota_tree.mode))
            self.quota_tree.set_totals(amounts, devices, self.cluster.kinds(None))
            self.entitlements = Entitlements(self.quota_tree, self.cluster.kinds(None))
            self._judged_names.clear()
            self.within_reach.clear()
            self._nodes_changed = False
        self.quota_tree.divide()

    def price(self, ticket: SchedJob, placement: Placement, started_at: float) -> Allocation:
        account, request = self.account(ticket), ticket.request
        charge = dict(request.times(ticket.replicas).resources)
        judged: Amounts = {}
        ends_by = started_at + (ticket.time_limit or math.inf)
        tenants: dict[str, Tenant] = {}
        replicas: dict[str, int] = {}
        kinds: dict[Kind, int] = {}
        for slot in placement:
            replicas[slot.node] = count = replicas.get(slot.node, 0) + 1
            gpus = tenants[slot.node].gpus + slot.gpus if count > 1 else slot.gpus
            tenants[slot.node] = Tenant(request.times(count), gpus, ends_by)
            devices = self.cluster.machines[slot.node].devices
            for uuid in slot.gpus:
                # A card can vanish from under a running job.
                kind = (d.vendor, d.name) if (d := devices.get(uuid)) else (NVIDIA, "")
                kinds[kind] = kinds.get(kind, 0) + UNIT
        for kind, amount in kinds.items():
            for name in self.quota_tree.charged_as(kind):
                charge[name] = charge.get(name, 0) + amount
            name = self.quota_tree.judged_as(account, kind)
            judged[name] = judged.get(name, 0) + amount
        seniority = Seniority(ticket.priority, -started_at, -ticket.order, ticket.id)
        return Allocation(
            ticket, placement, started_at, account, charge, judged, tenants, seniority
        )

    def book(self, booking: Allocation) -> None:
        job_id = booking.ticket.id
        self.bookings[job_id] = booking
        for node, tenant in booking.tenants.items():
            self.cluster.take(node, job_id, tenant)
        self.gpus_of_user[booking.ticket.user_id] += booking.ticket.gpus
        booking.account.charge(booking.charge, +1)
        if not booking.ticket.preemptible:
            booking.account.pin(booking.charge, +1)
            self.entitlements.note_pinned()
        insort(booking.account.running, booking.seniority)

    def unbook(self, booking: Allocation) -> None:
        job_id = booking.ticket.id
        del self.bookings[job_id]
        for node in booking.tenants:
            self.cluster.give_back(node, job_id)
        self.gpus_of_user[booking.ticket.user_id] -= booking.ticket.gpus
        booking.account.charge(booking.charge, -1)
        if not booking.ticket.preemptible:
            booking.account.pin(booking.charge, -1)
            self.entitlements.note_pinned()
        del booking.account.running[bisect_left(booking.account.running, booking.seniority)]

    def swap(self, out: Iterable[Allocation], into: Iterable[Allocation]) -> None:
        for booking in out:
            self.unbook(booking)
        for booking in into:
            self.book(booking)

    def _open_ledger(self, quota_tree: QuotaTree) -> None:
        bookings = list(self.bookings.values())
        self.quota_tree, self._nodes_changed = quota_tree, True
        self.swap(bookings, [self.price(b.ticket, b.placement, b.started_at) for b in bookings])
        for ticket in self._demands.values():
            quota_tree.add_demand(ticket.queue, self.demand_of(ticket), +1)

    # Asking them

    def account(self, ticket: SchedJob) -> QueueUsage:
        return self.quota_tree.accounts[ticket.queue]

    def machines_for(self, ticket: SchedJob) -> dict[str, Machine]:
        return self.cluster.candidates(ticket.request, self.account(ticket).affinity)[-1]

    def machines_within_quota(self, ticket: SchedJob) -> dict[str, Machine]:
        """Those with a model of GPU that quotas would let it have, once there was room."""
        left = self.allowance(
            ticket, QueueUsage.headroom_on_empty_nodes, not self.may_borrow(ticket)
        )
        machines = self.machines_for(ticket)
        if left is None:
            return machines
        return {
            n: m
            for n, m in machines.items()
            if choose_gpus(m.offered(m.node.devices, ticket.request), ticket.request, left.copy())
        }

    def demand_of(self, ticket: SchedJob) -> Amounts:
        request = ticket.request
        demand = dict(request.times(ticket.replicas).resources)
        if request.gpus:
            for vendor in [request.gpu_vendor] if request.gpu_vendor else self._vendors:
                demand[gpu_resource(vendor)] = request.gpus * ticket.replicas * UNIT
        return demand

    def variants_by_model(self, ticket: SchedJob) -> list[SchedJob]:
        """The job; then, if quotas may rule out a model, the job narrowed to each in turn."""
        restricted = self.account(ticket).limited or not ticket.preemptible
        kinds = self.cluster.kinds(ticket.request) if ticket.gpus and restricted else []
        if len(kinds) > 1:  # which may count the MIG slices of machines that the job passes over
            kinds = kinds_on(self.machines_for(ticket), ticket.request)
        narrowed = (replace(ticket.request, gpu_vendor=v, gpu_model=name) for v, name in kinds)
        return [
            ticket,
            *(replace(ticket, request=request) for request in narrowed if len(kinds) > 1),
        ]

    def judged_names(self, account: QueueUsage, request: Request | None = None) -> set[str]:
        if (names := self._judged_names.get((account, request))) is None:
            names = {
                self.quota_tree.judged_as(account, kind) for kind in self.cluster.kinds(request)
            }
            if len(self._judged_names) > _MOST_REMEMBERED:
                self._judged_names.clear()
            self._judged_names[account, request] = names
        return names

    def gpus_owed(self, account: QueueUsage, request: Request | None = None) -> int:
        owed = 0
        for name in self.judged_names(account, request):
            if (spare := account.deserved.get(name, 0) - account.use[name]) > 0:
                owed += spare // UNIT
        return owed

    def would_borrow(self, ticket: SchedJob) -> bool:
        """Whether it must, whichever GPUs it got."""
        account, request = self.quota_tree.accounts[ticket.queue], ticket.request
        if request.gpus:
            return request.gpus * ticket.replicas > self.gpus_owed(account, request)
        return any(
            account.deserved.get(name) and amount * ticket.replicas > account.spare(name)
            for name, amount in request.resources
        )

    def exceeds_deserved_alone(self, ticket: SchedJob) -> bool:
        """Whether it would borrow GPUs even if its queue ran nothing else."""
        account = self.account(ticket)
        names = self.judged_names(account, ticket.request) if ticket.gpus else ()
        return sum([account.deserved.get(name, 0) // UNIT for name in names]) < ticket.gpus

    def within_guarantee(self, ticket: SchedJob) -> bool:
        """Whether what is being kept idle for its queue covers its GPUs, or all that it asks."""
        if not self.quota_tree.has_guarantees:
            return False
        lineage = self.account(ticket).lineage

        def covered(name: str, amount: int) -> bool:
            return amount <= sum([account.idle_guarantee(name) for account in lineage])

        if ticket.gpus:
            names = (
                n
                for kind in self.cluster.kinds(ticket.request)
                for n in self.quota_tree.charged_as(kind)
            )
            return any(covered(name, ticket.gpus * UNIT) for name in names)
        asked = ticket.request.times(ticket.replicas).resources
        return bool(asked) and all(covered(name, amount) for name, amount in asked)

    def may_borrow(self, ticket: SchedJob) -> bool:
        """Nobody keeps borrowed GPUs by refusing to be evicted."""
        return ticket.preemptible or not (ticket.gpus and self.account(ticket).queue.deserved)

    def barred_by_no_preempt(self, ticket: SchedJob) -> bool:
        """Whether the job cannot be evicted, and would have to take what is not its to keep."""
        if ticket.preemptible:
            return False
        return bool(self.past_stated_deserved(ticket) or self.entitlement_in_the_way(ticket))

    def entitlement_in_the_way(self, ticket: SchedJob) -> CapabilityExceeded | None:
        """What other queues are promised, and a job that cannot be evicted would have to take."""
        if ticket.preemptible:
            return None
        return self.quota_in_the_way(ticket, self.entitlements.headroom)

    def past_stated_deserved(self, ticket: SchedJob) -> tuple[str, int] | None:
        """What a job that cannot be evicted would take past its queue's stated deserved."""
        if ticket.preemptible:
            return None
        account = self.account(ticket)
        if not self.may_borrow(ticket) and self.would_borrow(ticket):
            names = sorted(self.judged_names(account, ticket.request)) or [gpu_resource(NVIDIA)]
            return max(names, key=account.spare), ticket.gpus * UNIT
        asked = ticket.request.times(ticket.replicas).resources
        stated = (pair for pair in asked if pair[0] in account.queue.deserved)
        return next((pair for pair in stated if pair[1] > account.spare(pair[0])), None)

    def over_user_cap(self, ticket: SchedJob) -> bool:
        most = self.cluster.settings.user_max_gpus
        return bool(most and ticket.gpus and self.gpus_of_user[ticket.user_id] + ticket.gpus > most)

    def obstacle(
        self, account: QueueUsage, charge: Iterable[tuple[str, int]]
    ) -> CapabilityExceeded | None:
        """Only quotas: whether the nodes have that much is for the machines to say."""
        for resource, needed in charge:
            if resource in account.limited:
                room, whose = account.headroom(resource)
                if needed > room:
                    return CapabilityExceeded(whose, resource, needed)
        return None

    def quota_in_the_way(self, ticket: SchedJob, room_of: Headroom) -> CapabilityExceeded | None:
        """A quota that stops the job whichever GPUs it got."""
        account = self.account(ticket)
        for name, needed in ticket.request.times(ticket.replicas).resources:
            room, whose = room_of(account, name)
            if needed > room:
                return CapabilityExceeded(whose, name, needed)
        tightest: dict[str, tuple[int, QueueUsage]] = {}  # for each kind of GPU that would do
        for kind in self.cluster.kinds(ticket.request) if ticket.gpus else ():
            rooms = {name: room_of(account, name) for name in self.quota_tree.charged_as(kind)}
            name = min(rooms, key=lambda name: rooms[name][0])
            tightest[name] = rooms[name]
        if tightest and sum([max(0, room // UNIT) for room, _ in tightest.values()]) < ticket.gpus:
            # A stated capability says more than a model of which there are simply too few.
            name = max(tightest, key=lambda name: len(tightest[name][1].lineage))
            return CapabilityExceeded(tightest[name][1], name, ticket.gpus * UNIT)
        return None

    def allowance(
        self, ticket: SchedJob, capped: Headroom | None, deserved: bool
    ) -> GpuQuota | None:
        """The GPUs that capabilities, what it deserves, or both leave it. None means plenty.

        A job that cannot be evicted is also held to what others' entitlements leave.
        """
        account, left = self.account(ticket), dict[str, int]()
        if ticket.preemptible and not (capped and account.limited):
            alike = len(self.judged_names(account, ticket.request)) == 1
            if not deserved or (alike and not self.would_borrow(ticket)):
                return None
        draws: dict[Kind, tuple[str, ...]] = {}
        for kind in self.cluster.kinds(ticket.request) if ticket.request.gpus else ():
            counters = (
                tuple(account.limited.intersection(self.quota_tree.charged_as(kind)))
                if capped
                else ()
            )
            left |= {
                name: capped(account, name)[0] // UNIT
                for name in counters
                if capped and name not in left
            }
            if deserved:
                judged = self.quota_tree.judged_as(account, kind)
                counters += (f"deserved {judged}",)
                left[counters[-1]] = account.spare(judged) // UNIT
            if not ticket.preemptible:
                for name in self.quota_tree.charged_as(kind):
                    counters += (f"unpromised {name}",)
                    left[counters[-1]] = self.entitlements.headroom(account, name)[0] // UNIT
            draws[kind] = counters
        return GpuQuota(left, draws) if min(left.values(), default=math.inf) < ticket.gpus else None

    def fit(
        self, ticket: SchedJob, kept: Kept, borrow: bool, avoid: Collection[str] = ()
    ) -> Placement | None:
        """A place for every replica that quotas allow, or None."""
        resources = ticket.request.times(ticket.replicas).resources
        if self.obstacle(self.account(ticket), resources) or self.barred_by_no_preempt(ticket):
            return None
        if not borrow and self.would_borrow(ticket):
            return None
        allowance = self.allowance(ticket, capped=QueueUsage.headroom, deserved=not borrow)
        return self.room_for(ticket, allowance, kept, avoid)

    def room_for(
        self,
        ticket: SchedJob,
        allowance: GpuQuota | None = None,
        kept: Kept = nothing_kept,
        avoid: Collection[str] = (),
    ) -> Placement | None:
        if allowance and not allowance.could_cover(ticket.gpus):
            return None
        for each in (1, None) if ticket.request.spread else (None,):
            for among in self.cluster.candidates(ticket.request, self.account(ticket).affinity):
                slots = self.slots_for(ticket, among, allowance, kept, avoid, each)
                if len(slots) == ticket.replicas:
                    return tuple(slots)
        return None

    def slots_for(
        self,
        ticket: SchedJob,
        among: dict[str, Machine],
        allowance: GpuQuota | None,
        kept: Kept,
        avoid: Collection[str] = (),
        each: int | None = None,
    ) -> list[Slot]:
        """As many of its replicas as fit, with at most `each` on one machine."""
        request, slots, allowance = ticket.request, list[Slot](), allowance and allowance.copy()
        for machine in self.cluster.tightest_first(request, among):
            most = each or ticket.replicas - len(slots)
            slots += machine.slots(request, most, allowance, kept(machine), avoid)
            if len(slots) == ticket.replicas:
                break
        return slots

    def has_room_for(self, booking: Allocation) -> bool:
        """Whether exactly this place is free, and quotas allow it."""
        for node, tenant in booking.tenants.items():
            machine = self.cluster.machines[node]
            taken = not {device.uuid for device in machine.free_devices}.issuperset(tenant.gpus)
            short = any(amount > machine.free(name) for name, amount in tenant.request.resources)
            if taken or short or machine.cap_on(tenant.request) or not machine.takes_jobs:
                return False
        capped = self.over_user_cap(booking.ticket)
        return not (capped or self.obstacle(booking.account, booking.charge.items()))
