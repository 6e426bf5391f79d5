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
        usages = allocations.quota_tree.by_name
        self._holders = [
            r for queue, r in reservations.by_queue.items() if r.starving and usages[queue].limited
        ]
        self._holders.sort(key=attrgetter("precedence"), reverse=True)

    def against(self, job: SchedJob, borrows: bool) -> Reservation | None:
        """The starving job that would be left too little if this one started."""
        self._take_holds()
        if not self._holds:
            return None
        for resource, amount in self._needs(job).items():
            for usage in self._allocations.usage_of(job).lineage:
                if hold := self._holds.get((usage, resource)):
                    reservation, needed = hold
                    if self._binds(reservation, job, borrows) and (
                        amount > self._in_sight(reservation, usage, resource) - needed
                    ):
                        return reservation
        return None

    def _take_holds(self) -> None:
        """Only once a job would fit, which in most rounds none does."""
        while self._holders:
            reservation = self._holders.pop()
            usage = self._allocations.usage_of(reservation.job)
            for resource, needed in self._needs(reservation.job).items():
                if resource in usage.limited:
                    whose = usage.headroom(resource)[1]
                    self._holds.setdefault((whose, resource), (reservation, needed))

    def _binds(self, reservation: Reservation, job: SchedJob, borrows: bool) -> bool:
        reservations = self._reservations
        if reservations.by_queue.get(reservation.job.queue) is not reservation:
            return False  # it has started
        own = reservations.by_queue.get(job.queue)
        if own and own.job is job and own.starving and own.precedence <= reservation.precedence:
            return False
        short = reservation.nodes and (job.time_limit or math.inf) <= reservations.window(
            reservation
        )
        return not short and reservations.holds_back(reservation, job, borrows)

    def _in_sight(self, reservation: Reservation, under: QueueUsage, resource: str) -> int:
        """What it could add now, and what the jobs on its nodes will give back."""
        allocations = self._allocations
        there = {
            job_id
            for node in reservation.nodes
            for job_id in allocations.cluster.machines[node].jobs
        }
        leaving = (allocations.by_job[job_id] for job_id in there)
        draining = sum(b.charge.get(resource, 0) for b in leaving if under in b.usage.lineage)
        return allocations.usage_of(reservation.job).headroom(resource)[0] + draining

    def _needs(self, job: SchedJob) -> Amounts:
        """With its model, if it can have only one."""
        needs, allocations = self._allocations.demand_of(job), self._allocations
        if job.gpus and len(kinds := allocations.cluster.kinds(job.request)) == 1:
            needs |= dict.fromkeys(allocations.quota_tree.charged_as(kinds[0]), job.gpus * UNIT)
        return needs
