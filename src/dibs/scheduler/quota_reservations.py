"""Keeps room under a quota for a starving job, as a reservation keeps room on a node.

Without it, small jobs would take whatever a capability, or the cluster less its guarantees, has
left, and a big job would never find enough there at once, however long its node stood empty.
"""

import math
from operator import attrgetter

from dibs.model.queue import Amounts
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Books
from dibs.scheduler.messages import Ticket
from dibs.scheduler.quota.queue_usage import Account
from dibs.scheduler.reservations import Reservation, Reservations


class QuotaHolds:
    """Each quota is held for one job, the first in precedence, so that none wait for each other."""

    def __init__(self, books: Books, reservations: Reservations) -> None:
        self._books, self._reservations = books, reservations
        self._holds: dict[tuple[Account, str], tuple[Reservation, int]] = {}
        accounts = books.ledger.accounts
        self._holders = [
            r
            for queue, r in reservations.by_queue.items()
            if r.starving and accounts[queue].limited
        ]
        self._holders.sort(key=attrgetter("precedence"), reverse=True)

    def against(self, ticket: Ticket, borrows: bool) -> Reservation | None:
        """The starving job that would be left too little if this one started."""
        self._take_holds()
        if not self._holds:
            return None
        for resource, amount in self._needs(ticket).items():
            for account in self._books.account(ticket).lineage:
                if hold := self._holds.get((account, resource)):
                    reservation, needed = hold
                    if self._binds(reservation, ticket, borrows) and (
                        amount > self._in_sight(reservation, account, resource) - needed
                    ):
                        return reservation
        return None

    def _take_holds(self) -> None:
        """Only once a job would fit, which in most rounds none does."""
        while self._holders:
            reservation = self._holders.pop()
            account = self._books.account(reservation.ticket)
            for resource, needed in self._needs(reservation.ticket).items():
                if resource in account.limited:
                    whose = account.headroom(resource)[1]
                    self._holds.setdefault((whose, resource), (reservation, needed))

    def _binds(self, reservation: Reservation, ticket: Ticket, borrows: bool) -> bool:
        reservations = self._reservations
        if reservations.by_queue.get(reservation.ticket.queue) is not reservation:
            return False  # it has started
        own = reservations.by_queue.get(ticket.queue)
        if (
            own
            and own.ticket is ticket
            and own.starving
            and own.precedence <= reservation.precedence
        ):
            return False
        short = reservation.nodes and (ticket.time_limit or math.inf) <= reservations.window(
            reservation
        )
        return not short and reservations.holds_back(reservation, ticket, borrows)

    def _in_sight(self, reservation: Reservation, under: Account, resource: str) -> int:
        """What it could add now, and what the jobs on its nodes will give back."""
        books = self._books
        there = {job for node in reservation.nodes for job in books.cluster.machines[node].tenants}
        leaving = (books.bookings[job_id] for job_id in there)
        draining = sum(b.charge.get(resource, 0) for b in leaving if under in b.account.lineage)
        return books.account(reservation.ticket).headroom(resource)[0] + draining

    def _needs(self, ticket: Ticket) -> Amounts:
        """With its model, if it can have only one."""
        needs, books = self._books.demand_of(ticket), self._books
        if ticket.gpus and len(kinds := books.cluster.kinds(ticket.request)) == 1:
            needs |= dict.fromkeys(books.ledger.charged_as(kinds[0]), ticket.gpus * UNIT)
        return needs
