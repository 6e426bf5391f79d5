"""The starts and evictions of one decision: applied to the allocations, but not yet final.

While the plan is open, jobs that are leaving count as gone, so that nobody is evicted for room that
is already being vacated.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocation
from dibs.scheduler.eviction.candidates import Reclaim
from dibs.scheduler.eviction.victim_search import Victim, VictimChoice, would_reclaim
from dibs.scheduler.fitting import nothing_reserved
from dibs.scheduler.messages import Eviction, Placement, Plan, PlannedStart, SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.state import SchedulerState

# How many of the jobs that a victim could reclaim from are tried as the next link of a circle.
_MOST_LINKS_TRIED = 16


class TentativePlan:
    """Nobody has been told of the `earlier` plan, so its moves too can still be taken back."""

    def __init__(self, state: SchedulerState, now: float, earlier: Plan) -> None:
        self._state, self._allocations, self._now = state, state.allocations, now
        self._earlier = earlier
        self._earlier_starts = {start.job_id: start for start in earlier.starts}
        self.had_claimants = bool(state.leaving or state.claimants or earlier.starts)
        self.has_moved = False  # known once it is closed
        self._leavers = state.leavers()
        self._starts: dict[str, Allocation] = {}
        self._evictions: list[tuple[Victim, str]] = []  # each with the job that it is for
        self._new_claimants: set[str] = set()
        self._queues_with_starts: set[str] = set()
        self._allocations.swap(self._leavers, ())
        self.gpus_still_held = {uuid for leaver in self._leavers for uuid in leaver.gpus}

    def start(self, job: SchedJob, placement: Placement) -> None:
        self._state.backlog.remove(job.id)
        self._queues_with_starts.add(job.queue)
        self._allocate(job, placement)
        self._state.reservations.note_start(job, placement)

    def evictable(self, allocation: Allocation) -> bool:
        job_id = allocation.job.id
        if job_id in self._starts and job_id not in self._state.claimants:
            # A start of this decision can be taken back, unless others were evicted for it.
            return job_id not in self._new_claimants
        # A claimant keeps its promise. One that can start is as safe as it will be once it runs.
        if job_id in self._starts and job_id in self._state.leaving.values():
            return False
        young = self._now < self._state.shielded_until(allocation)
        return allocation.job.preemptible and not young

    def is_new_start(self, allocation: Allocation) -> bool:
        return allocation.job.id in self._starts

    def has_starts_in(self, queues: list[QueueUsage]) -> bool:
        return any(usage.name in self._queues_with_starts for usage in queues)

    def start_by_evicting(self, job: SchedJob, choice: VictimChoice) -> None:
        earlier = list(self._evictions)
        for victim in choice.victims:
            self._allocations.remove(victim.allocation)
            if self._starts.pop(victim.allocation.job.id, None):
                self._state.backlog.add(victim.allocation.job)
                self._state.claimants.pop(victim.allocation.job.id, None)
            elif self._earlier_starts.pop(victim.allocation.job.id, None):
                self._state.backlog.add(victim.allocation.job)
            else:
                self._evictions.append((victim, job.id))
                self.gpus_still_held.update(victim.allocation.gpus)
        self.start(job, choice.placement)
        self._new_claimants.add(job.id)
        self.had_claimants = True
        if len(choice.victims) > 1 or _freed_by(choice) - Counter(self._starts[job.id].charge):
            for victim, for_job in reversed(earlier):
                if self._spare(victim.allocation, self._starts[for_job]):
                    self._evictions.remove((victim, for_job))

    def victims_to_spare(self, job: SchedJob, choice: VictimChoice) -> set[str]:
        """Returns the victims to leave alone, because the claimant would be evicted in return.

        After a reclaim, a victim could evict it. After a preemption by which the queue uses more,
        any waiting job could, or a job that a victim evicts in its turn.
        """
        allocations, victims = self._allocations, [victim.allocation for victim in choice.victims]
        claimant = allocations.allocation_for(job, choice.placement, self._now)
        allocations.swap(victims, [claimant])
        try:
            if not claimant.usage.borrowed:
                return set()
            if victims[0].usage is not claimant.usage:
                return {v.job.id for v in victims if would_reclaim(allocations, v.job, claimant)}
            uses_more = Counter(claimant.charge) - _freed_by(choice)
            rivals = self._first_waiting_jobs()
            if uses_more and (
                any(would_reclaim(allocations, rival, claimant) for rival in rivals)
                or any(self._comes_round(victim.job, claimant) for victim in victims)
            ):
                return {victim.job.id for victim in victims}
            return set()
        finally:
            allocations.swap([claimant], victims)

    def move_to_empty_gpus(self, job: SchedJob) -> None:
        """Moves a claimant from GPUs that a victim still holds to any that have emptied since."""
        allocations, allocation = self._allocations, self._starts[job.id]
        if not self.gpus_still_held.isdisjoint(allocation.gpus):
            borrow = allocation.borrows_gpus and allocations.may_borrow(job)
            allocations.remove(allocation)
            empty = fitting.fit(
                allocations, job, nothing_reserved, borrow, avoid=self.gpus_still_held
            )
            self._allocate(job, empty or allocation.placement)

    def close(self) -> Plan:
        """Returns the final plan, in which a start whose room is not empty yet is a promise."""
        state, allocations, plan = self._state, self._allocations, Plan()
        if self._earlier.evictions:
            self._spare_for_moved_claimants()
        for (allocation, cause), for_job in self._evictions:
            plan.evictions.append(Eviction(allocation.job.id, for_job, cause))
            state.leaving[allocation.job.id] = for_job
            state.claimants.setdefault(for_job)
            self._leavers.append(allocation)
        if self._leavers:
            allocations.swap(self._starts.values(), self._leavers)
        for job_id, allocation in self._starts.items():
            start = PlannedStart(job_id, allocation.placement)
            if self._leavers and not fitting.has_room_for(allocations, allocation):
                state.backlog.add(allocation.job)
                plan.promises.append(start)
                if job_id in state.claimants:
                    state.claimants[job_id] = allocation.placement
                continue
            if self._leavers:
                allocations.add(allocation)
            state.claimants.pop(job_id, None)
            state.backlog.note_start(allocation.job.user_id)
            plan.starts.append(start)
        state.promises = {promise.job_id: promise.placement for promise in plan.promises}
        self.has_moved = bool(plan.starts or plan.evictions)
        if self._earlier.evictions:
            plan.evictions[:0] = self._evictions_still_needed()
        plan.starts[:0] = self._earlier_starts.values()
        return plan

    def _spare_for_moved_claimants(self) -> None:
        """Puts back the earlier plan's victims that a claimant does not need in its new room."""
        promised = {promise.job_id: promise.placement for promise in self._earlier.promises}
        starts, leavers = self._starts.copy(), {each.job.id: each for each in self._leavers}
        for each in reversed(self._earlier.evictions):
            claimant = starts.get(each.for_job)
            has_moved = claimant and claimant.placement != promised.get(each.for_job)
            if has_moved and self._spare(leavers[each.job_id], self._starts[each.for_job]):
                self._leavers.remove(leavers[each.job_id])
                del self._state.leaving[each.job_id]

    def _evictions_still_needed(self) -> list[Eviction]:
        """Returns the earlier plan's evictions, and calls off those that nobody waits for now."""
        leaving, claiming = self._state.leaving, {*self._state.promises, *self._earlier_starts}
        for each in self._earlier.evictions:
            if each.for_job not in claiming:
                leaving.pop(each.job_id, None)
        needed = [each for each in self._earlier.evictions if each.job_id in leaving]
        self.has_moved |= len(needed) < len(self._earlier.evictions)
        return needed

    def _comes_round(self, victim: SchedJob, claimant: Allocation) -> bool:
        """Whether a victim could reclaim from a job that would then evict the claimant."""
        allocations, policy = self._allocations, Reclaim(self._allocations, victim)
        candidates = chain.from_iterable(map(policy.candidates_in, policy.queues))
        evictable = (each for each in candidates if each.job.preemptible)
        for displaced in list(islice(evictable, _MOST_LINKS_TRIED)):
            allocations.remove(displaced)
            room = fitting.fit(allocations, victim, nothing_reserved, borrow=False)
            restarted = [allocations.allocation_for(victim, room, self._now)] if room else []
            allocations.swap((), restarted)
            comes_round = bool(room) and would_reclaim(allocations, displaced.job, claimant)
            allocations.swap(restarted, [displaced])
            if comes_round:
                return True
        return False

    def _allocate(self, job: SchedJob, placement: Placement) -> None:
        self._starts[job.id] = self._allocations.allocation_for(job, placement, self._now)
        self._allocations.add(self._starts[job.id])

    def _first_waiting_jobs(self) -> Iterator[SchedJob]:
        backlog = self._state.backlog
        for queue in filter(self._state.may_start_in, backlog.queues()):
            yield from (backlog.job(key.job_id) for key in backlog.heads(queue))

    def _spare(self, victim: Allocation, claimant: Allocation) -> bool:
        """Puts a victim back if later, larger victims left enough for its claimant. True if so."""
        allocations = self._allocations
        borrow = claimant.borrows_gpus or not claimant.job.gpus
        allocations.remove(claimant)
        if fitting.has_room_for(allocations, victim):
            allocations.add(victim)
            if placement := fitting.fit(allocations, claimant.job, nothing_reserved, borrow):
                self._allocate(claimant.job, placement)
                return True
            allocations.remove(victim)
        allocations.add(claimant)
        return False


def _freed_by(choice: VictimChoice) -> Counter[str]:
    return sum((Counter(victim.allocation.charge) for victim in choice.victims), Counter[str]())
