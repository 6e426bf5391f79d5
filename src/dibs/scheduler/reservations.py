"""Keeps nodes for the first job of each queue that lacks only room, so that big jobs do not starve.

At first a reservation holds back only its own queue's jobs of lower rank. Once its job has waited
the starvation threshold it holds back everyone, and has its nodes to itself. It stays on the nodes
that it chose unless time limits promise better, since moving would give up what has drained.
"""

import heapq
import math
from collections.abc import Iterable

from dibs.model.resources import Request
from dibs.scheduler.backlog import Backlog
from dibs.scheduler.books import Books, Kept
from dibs.scheduler.changes import Ticket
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

    def advance(self, now: float, freed: Iterable[str]) -> None:
        """Call before a decision, with the nodes on which jobs have ended since the last."""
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
            self._look_for_better(reservation, freed)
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

    def forget(self, ticket: Ticket) -> None:
        """The job waits no more."""
        if (reservation := self.by_queue.get(ticket.queue)) and reservation.ticket.id == ticket.id:
            self.drop(ticket.queue)

    def give_up_unfit_nodes(self) -> None:
        """Call when a node, an affinity or a cap has changed."""
        for reservation in self.by_queue.values():
            machines = self._books.machines_for(reservation.ticket)
            if not all(
                name in machines and machines[name].readiness(reservation.room_on(name))
                for name in reservation.nodes
            ):
                self._move(reservation, {})

    def against(self, ticket: Ticket, borrows: bool, node: str) -> Reservation | None:
        """The reservation of the node that holds the job back, unless it is short enough."""
        other = self.by_node.get(node)
        if other and other.ticket.queue != ticket.queue and (borrows or not other.borrows):
            return other
        own = self.by_queue.get(ticket.queue)
        if own is None or own.ticket.id == ticket.id:
            return None
        place, ahead = self._backlog.place(ticket.id), self._backlog.place(own.ticket.id)
        if not (place > ahead if own.starving else place.minus_rank > ahead.minus_rank):
            return None
        if not (own.nodes or own.starving):
            self._choose(own)
        return own if node in own.nodes else None

    def kept_from(self, ticket: Ticket, borrows: bool) -> Kept:
        def kept(machine: Machine) -> Request | None:
            reservation = self.against(ticket, borrows, machine.name)
            if not reservation or (ticket.time_limit or math.inf) <= self.window(reservation):
                return None
            return reservation.room_on(machine.name)

        return kept

    def window(self, reservation: Reservation) -> float:
        """The longest time limit with which a job may backfill."""
        ready_at = self._ready_at(reservation)
        return BLIND_BACKFILL_SECONDS if ready_at == math.inf else ready_at - self._now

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
                options.append((rival is not None, ready, machine.number, replicas, name))
        best = heapq.nsmallest(ticket.replicas, options)
        if len(best) == ticket.replicas:
            self._move(reservation, {name: replicas for *_, replicas, name in best})

    def _look_for_better(self, reservation: Reservation, freed: Iterable[str]) -> None:
        ticket = reservation.ticket
        if ticket.replicas == 1 and reservation.nodes:
            for name in freed:
                machine = (
                    None if name in self.by_node else self._books.machines_for(ticket).get(name)
                )
                ready = machine and machine.readiness(ticket.request)
                # Room that is there now goes by turn, like any other.
                if ready and ready.jobs_to_end and ready.at < self._ready_at(reservation):
                    self._move(reservation, {name: 1})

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
