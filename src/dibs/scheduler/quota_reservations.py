"""Keeps room under a quota for a starving job, as a reservation keeps room on a node.

Without it, small jobs would take whatever a capability, or the cluster less its guarantees, has
left, and a big job would never find enough there at once, however long its node stood empty.
"""

import math
from operator import attrgetter

from dibs.model.queue import Amounts
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.reservations import Reservation, Reservations


class QuotaReservations:
    """Each quota is held for one job, the first in precedence, so that none wait for each other."""

    def __init__(self, allocations: Allocations, reservations: Reservations) -> None:
        self._allocations, self._reservations = allocations, reservations
        self._holds: dict[tuple[QueueUsage, str], tuple[Reservation, int]] = {}
        accounts = allocations.quota_tree.accounts
        self._holders = [
            r
            for queue, r in reservations.by_queue.items()
            if r.starving and accounts[queue].limited
        ]
        self._holders.sort(key=attrgetter("precedence"), reverse=True)

    def against(self, ticket: SchedJob, borrows: bool) -> Reservation | None:
        """The starving job that would be left too little if this one started."""
        self._take_holds()
        if not self._holds:
            return None
        for resource, amount in self._needs(ticket).items():
            for account in self._allocations.account(ticket).lineage:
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
            account = self._allocations.account(reservation.ticket)
            for resource, needed in self._needs(reservation.ticket).items():
                if resource in account.limited:
                    whose = account.headroom(resource)[1]
                    self._holds.setdefault((whose, resource), (reservation, needed))

    def _binds(self, reservation: Reservation, ticket: SchedJob, borrows: bool) -> bool:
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

    def _in_sight(self, reservation: Reservation, under: QueueUsage, resource: str) -> int:
        """What it could add now, and what the jobs on its nodes will give back."""
        allocations = self._allocations
        there = {
            job for node in reservation.nodes for job in allocations.cluster.machines[node].tenants
        }
        leaving = (allocations.bookings[job_id] for job_id in there)
        draining = sum(b.charge.get(resource, 0) for b in leaving if under in b.account.lineage)
        return allocations.account(reservation.ticket).headroom(resource)[0] + draining

    def _needs(self, ticket: SchedJob) -> Amounts:
        """With its model, if it can have only one."""
        needs, allocations = self._allocations.demand_of(ticket), self._allocations
        if ticket.gpus and len(kinds := allocations.cluster.kinds(ticket.request)) == 1:
            needs |= dict.fromkeys(allocations.quota_tree.charged_as(kinds[0]), ticket.gpus * UNIT)
        return needs
