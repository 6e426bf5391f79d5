"""Keeps room for a few seconds for a follower: the next step of a chain, about to be ready.

Otherwise a borrower would start between two GPU steps, only to be evicted at once.
"""

import math

from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.backlog import Backlog
from dibs.scheduler.eviction.victim_search import would_reclaim
from dibs.scheduler.fitting import nothing_reserved
from dibs.scheduler.messages import Placement, SchedJob


class Followers:
    def __init__(self, allocations: Allocations, backlog: Backlog) -> None:
        self._allocations, self._backlog = allocations, backlog
        self.until: dict[str, float] = {}  # held jobs, each with when its room is released

    def expect(self, job_id: str, until: float) -> None:
        self.until[job_id] = until
        # Without its demand, its queue's part by weight would go to the other queues.
        self._allocations.set_demand(job_id, self._backlog.job(job_id))

    def expire(self, now: float) -> bool:
        """Stops keeping room for the followers whose time is up. True if there were any."""
        late = [job_id for job_id, until in self.until.items() if until <= now]
        for job_id in late:
            del self.until[job_id]
            self._allocations.set_demand(job_id, None)
        return bool(late)

    def next_expiry(self) -> float:
        return min(self.until.values(), default=math.inf)

    def needing(self, job: SchedJob, placement: Placement) -> SchedJob | None:
        """Returns the follower that has a right to the room which this start would take."""
        if not (self.until and (job.gpus or job.request.resources)):
            return None
        allocations = self._allocations
        # An infinite start time makes it the newest job, and so the first victim.
        start = allocations.allocation_for(job, placement, math.inf)
        added = [start]
        allocations.add(start)
        try:
            for follower in map(self._backlog.job, self.until):
                preempts = self._preempts(follower, job)
                borrow = preempts and allocations.may_borrow(follower)
                if room := fitting.fit(allocations, follower, nothing_reserved, borrow):
                    added.append(allocations.allocation_for(follower, room, 0.0))
                    allocations.add(added[-1])
                elif self._is_kept_out(follower, start, borrow, preempts):
                    return follower
            return None
        finally:
            allocations.swap(added, ())

    def _preempts(self, follower: SchedJob, job: SchedJob) -> bool:
        outranks = follower.queue == job.queue and follower.priority > job.priority
        return outranks and self._allocations.cluster.settings.preemption

    def _is_kept_out(
        self, follower: SchedJob, start: Allocation, borrow: bool, preempts: bool
    ) -> bool:
        """Whether a follower that does not fit would evict that start, or wait for what it lent."""
        allocations = self._allocations
        if follower.queue == start.job.queue and not preempts:
            return False
        if preempts or _borrows(start):
            allocations.remove(start)
            fits_without = fitting.fit(allocations, follower, nothing_reserved, borrow)
            allocations.add(start)
            if fits_without:
                return True
        return would_reclaim(allocations, follower, start)


def _borrows(start: Allocation) -> bool:
    if start.job.gpus:
        return start.borrows_gpus
    return not start.usage.borrowed.isdisjoint(start.charge)
