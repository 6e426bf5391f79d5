"""Keeps room under a quota for a starving job, as a reservation keeps room on a node.

Without it, small jobs would take whatever a capability, or the cluster less its guarantees, has
left, and a big job would never find enough there at once, however long its node stood empty.
"""

from operator import attrgetter

from dibs.scheduler.allocations import Allocations
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.reservations import Reservation, Reservations


class QuotaReservations:
    """Each quota is held for one job, the first in precedence, so that none wait for each other."""

    def __init__(self, allocations: Allocations, reservations: Reservations) -> None:
        self._allocations, self._reservations = allocations, reservations
        self._by_quota: dict[tuple[QueueUsage, str], tuple[Reservation, int]] = {}
        usages = allocations.quota_tree.by_name
        self._pending = [
            r for queue, r in reservations.by_queue.items() if r.starving and usages[queue].limited
        ]
        self._pending.sort(key=attrgetter("precedence"), reverse=True)

    def against(self, job: SchedJob, borrows: bool) -> Reservation | None:
        """Returns the starving reservation that would be left too little if the job started."""
        self._reserve_pending()
        if not self._by_quota:
            return None
        for resource, amount in self._allocations.needs_of(job).items():
            for usage in self._allocations.usage_of(job).lineage:
                if held := self._by_quota.get((usage, resource)):
                    reservation, needed = held
                    if self._binds(reservation, job, borrows) and (
                        amount > self._available_to(reservation, usage, resource) - needed
                    ):
                        return reservation
        return None

    def _reserve_pending(self) -> None:
        """Reserves the quotas. It is put off until a job fits, as in most rounds none does."""
        while self._pending:
            reservation = self._pending.pop()
            usage = self._allocations.usage_of(reservation.job)
            for resource, needed in self._allocations.needs_of(reservation.job).items():
                if resource in usage.limited:
                    whose = usage.headroom(resource)[1]
                    self._by_quota.setdefault((whose, resource), (reservation, needed))

    def _binds(self, reservation: Reservation, job: SchedJob, borrows: bool) -> bool:
        reservations = self._reservations
        if reservations.by_queue.get(reservation.job.queue) is not reservation:
            return False  # the reserver has started
        own = reservations.by_queue.get(job.queue)
        if own and own.job is job and own.starving and own.precedence <= reservation.precedence:
            return False
        backfills = reservation.nodes and job.max_runtime <= reservations.window(reservation)
        return not backfills and reservations.holds_back(reservation, job, borrows)

    def _available_to(self, reservation: Reservation, under: QueueUsage, resource: str) -> int:
        """Returns the reserver's headroom now, plus what the jobs on its nodes will give back."""
        leaving = set(self._allocations.running_on(reservation.nodes))
        draining = sum(a.charge.get(resource, 0) for a in leaving if under in a.usage.lineage)
        return self._allocations.usage_of(reservation.job).headroom(resource)[0] + draining
