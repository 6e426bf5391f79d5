"""Keeps nodes for the first job of each queue that lacks only room, so that big jobs do not starve.

At first a reservation holds back only its own queue's jobs of lower rank. Once its job has waited
the starvation threshold it holds back everyone, and has its nodes to itself. It stays on the nodes
that it chose unless time limits promise better, since moving would give up what has drained.
"""

import heapq
import math
from functools import reduce

from msgspec.structs import replace

from dibs.model.resources import CPU, Request
from dibs.scheduler.backlog import Backlog
from dibs.scheduler.books import Books, Kept
from dibs.scheduler.changes import Placement, Ticket
from dibs.scheduler.machine import Machine

# The longest backfill where nobody knows when the reservation could start.
BLIND_BACKFILL_SECONDS = 15 * 60.0


class Reservation:
    def __init__(self, ticket: Ticket, starves_at: float) -> None:
        self.ticket, self.starves_at = ticket, starves_at
        self.nodes: dict[str, int] = {}  # replicas on each; chosen once it holds someone back
        self.starving = False
        self.borrows = False

    @property
    def precedence(self) -> tuple[bool, float, int]:
        return self.borrows, self.starves_at, self.ticket.order

    def room_on(self, node: str) -> Request:
        return self.ticket.request.times(self.nodes[node])


class Reservations:
    def __init__(self, books: Books, backlog: Backlog) -> None:
        self._books, self._backlog = books, backlog
        self.by_queue: dict[str, Reservation] = {}
        self.by_node: dict[str, Reservation] = {}  # only the starving
        self._now = -math.inf
        # Rises whenever reserved room opens up to someone.
        self.loosenings = 0

    def advance(self, now: float) -> None:
        """Call before a decision."""
        self._now = now
        self.by_node.clear()
        for reservation in self.by_queue.values():
            reservation.starves_at = self._backlog.starves_at(reservation.ticket)
            reservation.starving = reservation.starves_at <= now
            reservation.borrows = reservation.starving and self._books.would_borrow(
                reservation.ticket
            )
        in_order = sorted(self.by_queue.values(), key=lambda reservation: reservation.precedence)
        for reservation in in_order:
            if reservation.starving:
                # It may have chosen them while they were not its alone.
                nodes = (
                    reservation.nodes if self.by_node.keys().isdisjoint(reservation.nodes) else {}
                )
                self._move(reservation, nodes)
        for reservation in in_order:
            if reservation.starving and not reservation.nodes:
                self._choose(reservation)

    def hold(self, ticket: Ticket) -> None:
        """Makes the job its queue's reserver."""
        if (before := self.by_queue.get(ticket.queue)) and before.ticket is ticket:
            return
        self.drop(ticket.queue)
        reservation = Reservation(ticket, self._backlog.starves_at(ticket))
        self.by_queue[ticket.queue] = reservation
        if reservation.starves_at <= self._now:
            reservation.starving, reservation.borrows = True, self._books.would_borrow(ticket)
            self._choose(reservation)

    def restore(self, ticket: Ticket, nodes: dict[str, int]) -> None:
        self.drop(ticket.queue)
        self.by_queue[ticket.queue] = Reservation(ticket, self._backlog.starves_at(ticket))
        self.by_queue[ticket.queue].nodes = nodes

    def drop(self, queue: str) -> None:
        if reservation := self.by_queue.pop(queue, None):
            self._move(reservation, {})

    def note_start(self, ticket: Ticket, placement: Placement) -> None:
        self.forget(ticket)
        # It puts off the time at which they are free, so more can backfill.
        self.loosenings += any(slot.node in self.by_node for slot in placement)

    def forget(self, ticket: Ticket) -> None:
        """The job waits no more."""
        if (reservation := self.by_queue.get(ticket.queue)) and reservation.ticket.id == ticket.id:
            self.drop(ticket.queue)

    def review(self) -> None:
        """Call when a node, a queue or a cap has changed."""
        for reservation in list(self.by_queue.values()):
            self._books.bring_up_to_date()
            machines = self._books.machines_for(reservation.ticket)
            if (
                self._books.quota_in_the_way(reservation.ticket, but_for_room=True)
                or not reservation.nodes
                or not all(
                    name in machines and machines[name].readiness(reservation.room_on(name))
                    for name in reservation.nodes
                )
            ):
                self.drop(reservation.ticket.queue)

    def reconsider(self, node: str) -> None:
        """A job has ended there, perhaps before its time, so it may now be free sooner."""
        machine = self._books.cluster.machines[node]
        for reservation in self.by_queue.values() if node not in self.by_node else ():
            ticket = reservation.ticket
            ready = (
                machine.readiness(ticket.request)
                if reservation.nodes and ticket.replicas == 1
                else None
            )
            # Room that is there now goes by turn, like any other.
            sooner = ready and ready.jobs_to_end and ready.at < self._ready_at(reservation)
            if sooner and node in self._books.machines_for(ticket):
                self._move(reservation, {node: 1})
                return

    def against(self, ticket: Ticket, borrows: bool, node: str) -> list[Reservation]:
        """The node's reservations that hold the job back, unless it is short enough."""
        found = []
        other = self.by_node.get(node)
        if other and other.ticket.queue != ticket.queue and (borrows or not other.borrows):
            found.append(other)
        own = self.by_queue.get(ticket.queue)
        if own and self._is_behind(ticket, borrows, own):
            if not (own.nodes or own.starving):
                self._choose(own)
            if node in own.nodes:
                found.append(own)
        return found

    def kept_from(self, ticket: Ticket, borrows: bool) -> Kept:
        def kept(machine: Machine) -> Request | None:
            rooms = [
                reservation.room_on(machine.name)
                for reservation in self.against(ticket, borrows, machine.name)
                if (ticket.time_limit or math.inf) > self.window(reservation)
            ]
            return reduce(_enough_for_either, rooms) if rooms else None

        return kept

    def kept_from_evictions(self, ticket: Ticket) -> Kept:
        """Evicting makes new room, so only another queue's need of the same kind can bar it."""
        kept = self.kept_from(ticket, self._books.would_borrow(ticket))

        def contested(machine: Machine) -> Request | None:
            other = self.by_node.get(machine.name)
            same_kind = other and bool(other.ticket.gpus) == bool(ticket.gpus)
            return (
                kept(machine)
                if other and same_kind and other.ticket.queue != ticket.queue
                else None
            )

        return contested

    def window(self, reservation: Reservation) -> float:
        """The longest time limit with which a job may backfill."""
        ready_at = self._ready_at(reservation)
        return BLIND_BACKFILL_SECONDS if ready_at == math.inf else max(0.0, ready_at - self._now)

    def _is_behind(self, ticket: Ticket, borrows: bool, own: Reservation) -> bool:
        place, reserver = self._backlog.place(ticket.id), self._backlog.place(own.ticket.id)
        if not (place > reserver if own.starving else place.minus_rank > reserver.minus_rank):
            return False
        # While its queue's other jobs run, any large job would borrow; this one always would.
        return borrows or not self._books.exceeds_deserved_alone(own.ticket)

    def _ready_at(self, reservation: Reservation) -> float:
        latest = -math.inf
        for node in reservation.nodes:
            ready = self._books.cluster.machines[node].readiness(reservation.room_on(node))
            latest = max(latest, ready.at if ready else math.inf)
        return latest

    def _choose(self, reservation: Reservation) -> None:
        """The nodes that will be free soonest: nobody's if possible, else a junior's."""
        ticket, options = reservation.ticket, []
        for name, machine in self._books.machines_for(ticket).items():
            rival = self.by_node.get(name)
            if rival and reservation.starving and rival.precedence < reservation.precedence:
                continue
            for replicas in range(1, ticket.replicas + 1):
                if not (ready := machine.readiness(ticket.request.times(replicas))):
                    break
                options.append(
                    (rival is not None, ready, -machine.free(CPU), machine.number, replicas, name)
                )
        best = heapq.nsmallest(ticket.replicas, options)
        if len(best) == ticket.replicas:
            self._move(reservation, {name: replicas for *_, replicas, name in best})

    def _move(self, reservation: Reservation, nodes: dict[str, int]) -> None:
        for name in reservation.nodes:
            if self.by_node.get(name) is reservation:
                del self.by_node[name]
        self.loosenings += bool(reservation.nodes.keys() - nodes.keys())
        reservation.nodes = nodes
        for name in nodes if reservation.starving else ():
            if rival := self.by_node.get(name):
                self._move(rival, {})
            self.by_node[name] = reservation


def _enough_for_either(one: Request, other: Request) -> Request:
    most = dict(sorted([*one.resources, *other.resources]))
    return replace(one if one.gpus >= other.gpus else other, resources=tuple(most.items()))
