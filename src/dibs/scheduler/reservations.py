"""Keeps nodes for the first job of each queue that lacks only room, so that big jobs do not starve.

At first a reservation holds back only its own queue's jobs of lower rank. Once its job has waited
the starvation threshold it holds back everyone, and has its nodes to itself. It stays on the nodes
that it chose unless time limits promise better, since moving would give up what has drained.
"""

import heapq
import math
from collections import Counter
from functools import reduce
from operator import attrgetter

from msgspec.structs import replace

from dibs.model.resources import Request
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.backlog import Backlog
from dibs.scheduler.fitting import ReservedRoom, nothing_reserved
from dibs.scheduler.messages import Placement, SchedJob
from dibs.scheduler.placement.machine import Machine

# The longest time limit that may backfill when nobody knows when the reserver could start.
BLIND_BACKFILL_SECONDS = 15 * 60.0


class Reservation:
    def __init__(self, job: SchedJob, starves_at: float, wants_nodes: bool) -> None:
        self.job, self.starves_at = job, starves_at
        self.wants_nodes = wants_nodes  # False while it waits for quota, which it keeps instead
        self.nodes: dict[str, int] = {}  # replicas on each; chosen once it holds someone back
        self.starving = False
        self.borrows = False

    @property
    def precedence(self) -> tuple[bool, float, int]:
        return self.borrows, self.starves_at, self.job.order

    def room_on(self, node: str) -> Request:
        return self.job.request.times(self.nodes[node])


class Reservations:
    def __init__(self, allocations: Allocations, backlog: Backlog) -> None:
        self._allocations, self._backlog = allocations, backlog
        self.by_queue: dict[str, Reservation] = {}
        self.by_node: dict[str, Reservation] = {}  # only the starving
        self._count_on: Counter[str] = Counter()  # reservations on each node, starving or not
        self._now = -math.inf
        # Rises whenever something happens that could let a job through that was held back.
        self.changes = 0

    def advance(self, now: float) -> None:
        """Updates which reservations starve, and their nodes. Call before each round."""
        self._now = now
        self.by_node.clear()
        in_order = []
        for reservation in self.by_queue.values():
            reservation.starves_at = self._backlog.starves_at(reservation.job)
            reservation.starving = starving = reservation.starves_at <= now
            reservation.borrows = starving and self._allocations.would_borrow(reservation.job)
            if starving and (reservation.nodes or reservation.wants_nodes):
                in_order.append(reservation)
        in_order.sort(key=attrgetter("precedence"))
        for reservation in in_order:
            if self.by_node.keys().isdisjoint(reservation.nodes):
                self.by_node.update(dict.fromkeys(reservation.nodes, reservation))
            else:  # it chose its nodes before it starved, and an earlier reservation has them
                self._move(reservation, {})
        for reservation in in_order:
            if not reservation.nodes:
                self._choose_nodes(reservation)

    def starve_by(self, now: float) -> bool:
        """Whether a reservation has begun to starve since the last round."""
        return any([r.starves_at <= now and not r.starving for r in self.by_queue.values()])

    def hold(self, job: SchedJob, wants_nodes: bool) -> None:
        """Gives the job its queue's one reservation, which makes it the reserver."""
        before = self.by_queue.get(job.queue)
        if before and before.job is job and before.wants_nodes == wants_nodes:
            return
        self.drop(job.queue)
        reservation = Reservation(job, self._backlog.starves_at(job), wants_nodes)
        self.by_queue[job.queue] = reservation
        if reservation.starves_at <= self._now:
            reservation.starving, reservation.borrows = True, self._allocations.would_borrow(job)
            self.changes += 1
            self._choose_nodes(reservation)

    def restore(self, job: SchedJob, nodes: dict[str, int], wants_nodes: bool) -> None:
        self.drop(job.queue)
        self.by_queue[job.queue] = Reservation(job, self._backlog.starves_at(job), wants_nodes)
        self._move(self.by_queue[job.queue], nodes)

    def drop(self, queue: str) -> None:
        if reservation := self.by_queue.pop(queue, None):
            self.changes += reservation.starving
            self._move(reservation, {})

    def note_start(self, job: SchedJob, placement: Placement) -> None:
        if not self.by_queue:
            return
        self.forget(job)
        # A start on a reserved node delays when that node is free, so more jobs can backfill.
        self.changes += any([self._count_on.get(slot.node) for slot in placement])
        own = self.by_queue.get(job.queue)
        if own and own.starving and not own.borrows and self._allocations.would_borrow(own.job):
            own.borrows, self.changes = True, self.changes + 1

    def forget(self, job: SchedJob) -> None:
        """Drops the reservation of a job that no longer waits, if it has one."""
        if (reservation := self.by_queue.get(job.queue)) and reservation.job.id == job.id:
            self.drop(job.queue)

    def review(self) -> None:
        """Drops the reservations that no longer hold. Call when a node, queue or cap changes."""
        for reservation in list(self.by_queue.values()):
            self._allocations.bring_up_to_date()
            machines = self._allocations.machines_within_quota(reservation.job)
            rooms = ((machines.get(name), reservation.room_on(name)) for name in reservation.nodes)
            if not (reservation.nodes and all(m and m.readiness(room) for m, room in rooms)):
                self.drop(reservation.job.queue)

    def reconsider(self, node: str) -> None:
        """Moves a reservation to a node on which a job has ended, if it is now free sooner."""
        machine = self._allocations.cluster.machines[node]
        if node in self.by_node or not machine.timed_jobs:
            return
        for reservation in self.by_queue.values():
            job = reservation.job
            if reservation.nodes and job.replicas == 1:
                ready = machine.readiness(job.request)
                # Room that is free already is not reserved: it goes by the order of queues.
                sooner = ready and ready.jobs_to_end and ready.at < self._ready_at(reservation)
                if sooner and node in self._allocations.machines_within_quota(job):
                    self._move(reservation, {node: 1})
                    return

    def against(self, job: SchedJob, borrows: bool, node: str) -> list[Reservation]:
        """Returns the node's reservations that hold the job back, unless it can backfill."""
        other, own = self.by_node.get(node), self.by_queue.get(job.queue)
        found = []
        if other and other is not own and self.holds_back(other, job, borrows):
            found.append(other)
        if own and self.holds_back(own, job, borrows):
            if not (own.nodes or own.starving):
                self._choose_nodes(own)
            if node in own.nodes:
                found.append(own)
        return found

    def holds_back(self, reservation: Reservation, job: SchedJob, borrows: bool) -> bool:
        """Whether a reservation takes precedence over the job, backfill aside."""
        allocations, reserver = self._allocations, reservation.job
        if reserver.queue != job.queue:
            return (borrows or not reservation.borrows) and not allocations.within_guarantee(job)
        key, ahead = self._backlog.rank_key(job.id), self._backlog.rank_key(reserver.id)
        if not (key > ahead if reservation.starving else key.minus_rank > ahead.minus_rank):
            return False
        # A reserver that would borrow even in an empty queue does not hold back its queue's jobs
        # within deserved, unless it starves and only its own queue's jobs are on its nodes.
        if borrows or not allocations.exceeds_deserved_alone(reserver):
            return True
        queues = {there.job.queue for there in allocations.running_on(reservation.nodes)}
        return reservation.starving and bool(reservation.nodes) and queues <= {job.queue}

    def reserved_against(self, job: SchedJob, borrows: bool) -> ReservedRoom:
        if not self.by_queue:
            return nothing_reserved

        def reserved(machine: Machine) -> Request | None:
            rooms = [
                reservation.room_on(machine.name)
                for reservation in self.against(job, borrows, machine.name)
                if job.max_runtime > self.window(reservation)
            ]
            return reduce(_enough_for_either, rooms) if rooms else None

        return reserved

    def reserved_against_evictor(self, job: SchedJob) -> ReservedRoom:
        """Returns the room that is reserved against a job that evicts.

        Evicting makes new room, so only another queue's reserver counts, and only if both or
        neither need GPUs.
        """
        reserved = self.reserved_against(job, self._allocations.would_borrow(job))

        def contested(machine: Machine) -> Request | None:
            other = self.by_node.get(machine.name)
            if other and other.job.queue != job.queue and bool(other.job.gpus) == bool(job.gpus):
                return reserved(machine)
            return None

        return contested

    def shields(self, backfill: Allocation, claimant: SchedJob) -> bool:
        """Whether a job backfilled a reservation that holds back the claimant, and so stays."""
        if not backfill.job.time_limit:
            return False
        for node in backfill.by_node:
            reservation = self.by_node.get(node)
            if reservation and backfill.started_at >= reservation.starves_at:
                reserved = self.reserved_against(claimant, self._allocations.would_borrow(claimant))
                if reserved(self._allocations.cluster.machines[node]):
                    return True
        return False

    def passed_by(self, allocation: Allocation) -> str | None:
        """Returns the id of the reserver that a running job passed by backfilling, if any."""
        job = allocation.job
        for reservation in self.by_queue.values():
            reserver = reservation.job
            outranks = reserver.queue == job.queue and reserver.priority > job.priority
            held_back = allocation.started_at >= reservation.starves_at or (
                outranks and (reserver.waiting_since or 0) < allocation.started_at
            )
            if held_back and not reservation.nodes.keys().isdisjoint(allocation.by_node):
                return reserver.id
        return None

    def window(self, reservation: Reservation) -> float:
        """Returns the longest time limit with which a job may backfill the reservation."""
        ready_at = self._ready_at(reservation)
        return BLIND_BACKFILL_SECONDS if ready_at == math.inf else max(0.0, ready_at - self._now)

    def _ready_at(self, reservation: Reservation) -> float:
        latest = -math.inf
        for node in reservation.nodes:
            machine, room = self._allocations.cluster.machines[node], reservation.room_on(node)
            if not machine.timed_jobs and len(machine.cards.with_room(room)) < room.gpus:
                return math.inf
            ready = machine.readiness(room)
            latest = max(latest, ready.at if ready else math.inf)
        return latest

    def _choose_nodes(self, reservation: Reservation) -> None:
        """Takes the nodes that will be free soonest: unreserved ones, else a lesser reserver's."""
        if not reservation.wants_nodes:
            return
        job, allocations = reservation.job, self._allocations
        unreserved, contested = [], []
        allowed = allocations.machines_within_quota(job)
        for machine in allocations.cluster.soonest_first(job.request, allowed):
            if (rival := self.by_node.get(machine.name)) is None:
                unreserved.append(machine)
                if len(unreserved) == job.replicas:
                    break
            elif not reservation.starving or reservation.precedence < rival.precedence:
                contested.append(machine)
        options = []
        for nth, machine in enumerate([*unreserved, *contested[: job.replicas]]):
            for replicas in range(1, job.replicas + 1):
                if not (ready := machine.readiness(job.request.times(replicas))):
                    break
                options.append((nth >= len(unreserved), ready, nth, replicas, machine.name))
        best = heapq.nsmallest(job.replicas, options)
        if len(best) == job.replicas:
            self._move(reservation, {name: replicas for *_, replicas, name in best})

    def _move(self, reservation: Reservation, nodes: dict[str, int]) -> None:
        for name in reservation.nodes:
            if self.by_node.get(name) is reservation:
                del self.by_node[name]
        if nodes is not reservation.nodes:
            self.changes += nodes != reservation.nodes
            self._count_on.subtract(reservation.nodes.keys())
            self._count_on.update(nodes.keys())
        reservation.nodes = nodes
        if reservation.starving:
            for name in nodes:
                if rival := self.by_node.get(name):
                    self._move(rival, {})
                self.by_node[name] = reservation


def _enough_for_either(one: Request, other: Request) -> Request:
    most = dict(sorted([*one.resources, *other.resources]))
    larger = max(one, other, key=lambda r: (r.gpus, not r.shares_gpu, r.amount_of(None)))
    return replace(larger, resources=tuple(most.items()))
