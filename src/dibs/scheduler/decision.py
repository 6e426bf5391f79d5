"""One decision: the queues take turns, the most deserving first, until no job can move.

In its turn a job starts where it fits. Failing that it reclaims, failing that it preempts, and
failing that it waits, reserves, and lets the next job of its queue try.
"""

import heapq

from dibs.scheduler.allocations import Allocation, ReservedRoom, nothing_reserved
from dibs.scheduler.backlog import RankKey, shape_of
from dibs.scheduler.eviction.candidates import EvictionPolicy, Preemption, Reclaim
from dibs.scheduler.eviction.victim_search import VictimChoice, VictimSearch
from dibs.scheduler.messages import Placement, Plan, SchedJob
from dibs.scheduler.prefilter import Prefilter, ReservationNeed
from dibs.scheduler.queue_order import QueueOrder
from dibs.scheduler.quota_reservations import QuotaReservations
from dibs.scheduler.state import SchedulerState
from dibs.scheduler.tentative_plan import TentativePlan

# Reservations can displace one another. Whatever that leaves undone, the next decision does.
_MOST_ROUNDS = 20
# How many victims may turn out to rebound before a job gives up looking for others.
_MOST_SPARED = 8


class Decision:
    def __init__(self, state: SchedulerState, now: float) -> None:
        self._state, self._now = state, now
        self._allocations, self._backlog = state.allocations, state.backlog
        self._reservations = state.reservations
        self._plan = TentativePlan(state, now)
        self._lines: dict[str, list[RankKey]] = {}  # each queue's jobs that have yet to try
        self._queue_order = QueueOrder(state.allocations.quota_tree.depth)
        self._reserving: set[str] = set()  # queues whose first blocked job has been met
        self._again = self._evicting_failed = self.is_complete = False

    def make(self) -> Plan:
        if self._state.claimants:
            self._start_claimants()
        # A job that could not move gets another turn if room has opened since its own.
        for _ in range(_MOST_ROUNDS):
            self._round()
            if not (self._again or self._prefilter.reserved_room_opened()):
                self.is_complete = True
                break
        return self._plan.close()

    def _start_claimants(self) -> None:
        """The room that was freed for a job is that job's, before anyone's turn."""
        state, allocations, plan = self._state, self._allocations, self._plan
        waiting = [
            self._backlog.job(job_id) for job_id in state.claimants if job_id in self._backlog
        ]
        jobs = [t for t in waiting if self._may_try(t) and state.may_start_in(t.queue)]
        rooms, state.claimants = state.claimants, dict.fromkeys(job.id for job in jobs)
        for job in jobs:
            room = rooms[job.id]
            allowed = room and all(slot.node in allocations.machines_for(job) for slot in room)
            if (
                room
                and allowed
                and allocations.has_room_for(allocations.allocation_for(job, room, self._now))
            ):
                plan.start(job, room)
        for job in jobs:
            if job.id not in self._backlog:
                plan.move_to_empty_gpus(job)
            elif not allocations.over_user_cap(job) and (
                room := self._fit(job, nothing_reserved, False)
                or self._fit(job, nothing_reserved, True)
            ):
                plan.start(job, room)
            else:
                del state.claimants[job.id]
            if allocation := allocations.by_job.get(job.id):
                self._count_against_owner(job, allocation.placement)

    # Taking turns

    def _round(self) -> None:
        self._again, self._evicting_failed, self._reserving = False, False, set()
        self._reservations.advance(self._now)
        self._prefilter = Prefilter(self._state, self._now)
        queues = filter(self._state.may_start_in, self._backlog.queues())
        self._lines = {queue: self._backlog.front(queue).heads.copy() for queue in queues}
        for queue in sorted(self._lines):
            self._offer_next(queue)
        self._quota_reservations = QuotaReservations(self._allocations, self._reservations)
        while turn := self._queue_order.take():
            self._try_job(*turn)
        for queue in sorted(self._reservations.by_queue.keys() - self._reserving):
            self._reservations.drop(queue)

    def _offer_next(self, queue: str) -> None:
        """Passes over the jobs that plainly cannot move, since most cannot."""
        line, prefilter = self._lines[queue], self._prefilter
        nil = line and prefilter.nothing_can_start(queue)
        while line and not (nil and queue in self._reserving):
            job = self._backlog.job(heapq.heappop(line).job_id)
            if not self._may_try(job):
                continue
            if nil:
                self._reserve_for(job)
                continue
            borrows = self._allocations.would_borrow(job)
            if prefilter.might_fit(job, borrows) or prefilter.might_evict(job, borrows):
                self._queue_order.offer(job, self._allocations.usage_of(job), borrows)
                return
            self._wait(job, borrows)

    def _try_job(self, job: SchedJob, borrows: bool) -> None:
        placement = None
        if self._allocations.over_user_cap(
            job
        ):  # by a start in another queue, since it was offered
            self._offer_next(job.queue)
            return
        if self._prefilter.nothing_can_start(job.queue):
            self._reserve_for(job)
            self._offer_next(job.queue)
            return
        if self._prefilter.might_fit(job, borrows) and not self._quota_reservations.against(
            job, borrows
        ):
            reserved = self._reservations.reserved_against(job, borrows)
            placement = self._fit(job, reserved, borrow=borrows)
            if not (placement or borrows) and self._fit(job, reserved, borrow=True):
                # Only GPUs that it would borrow are free, and those wait for a borrower's turn.
                self._queue_order.offer(job, self._allocations.usage_of(job), borrows=True)
                return
            if not placement:
                self._prefilter.note_miss(job)
        if placement and self._state.followers.needing(job, placement):
            self._wait(job, borrows)
        elif placement:
            self._plan.start(job, placement)
            self._count_against_owner(job, placement)
            # Now that its queue borrows, a job that found no victim may find one.
            self._again |= borrows and self._evicting_failed
            self._add_untried(self._backlog.head(shape_of(job)), job.queue)
        elif room := self._make_room(job):
            self._plan.start_in(job, room)
            self._again, self._prefilter = True, Prefilter(self._state, self._now)
            self._add_untried(self._backlog.head(shape_of(job)), job.queue)
        else:
            self._wait(job, borrows)
        self._offer_next(job.queue)

    def _count_against_owner(self, job: SchedJob, placement: Placement) -> None:
        """At once, or one boost would win a user all that is free. A mere promise costs none."""
        settings, held = self._state.settings, self._plan.gpus_still_held
        if settings.user_max_gpus:  # their job that reserves may no longer be able to start
            reservers = (each.job for each in self._reservations.by_queue.values())
            self._again |= any(map(self._allocations.over_user_cap, reservers))
        if settings.enable_fair_share and all(held.isdisjoint(slot.gpus) for slot in placement):
            self._again |= (lost_boosts := self._backlog.note_start(job.user_id))
            for line in self._lines.values() if lost_boosts else ():
                line[:] = sorted([self._backlog.rank_key(key.job_id) for key in line])

    def _add_untried(self, key: RankKey | None, queue: str) -> None:
        if key and key not in self._lines[queue]:
            heapq.heappush(self._lines[queue], key)

    # Starting

    def _may_try(self, job: SchedJob) -> bool:
        state = self._state
        if state.settings.user_max_gpus and state.held_by_user_cap(job):
            return False
        return job.waiting_since is not None and job.user_id not in state.paused

    def _fit(self, job: SchedJob, reserved: ReservedRoom, borrow: bool) -> Placement | None:
        """GPUs that are empty now come before those that are being vacated."""
        if borrow and not self._allocations.may_borrow(job):
            return None
        held = self._plan.gpus_still_held
        empty = self._allocations.fit(job, reserved, borrow, avoid=held)
        return empty or (self._allocations.fit(job, reserved, borrow) if held else None)

    # Evicting

    def _make_room(self, job: SchedJob) -> VictimChoice | None:
        if not self._prefilter.might_evict(job, self._allocations.would_borrow(job)):
            return None
        self._evicting_failed = True
        if not (self._state.settings.preemption or self._allocations.quota_tree.anyone_borrows()):
            return None
        for kind in (Reclaim, Preemption) if self._state.settings.preemption else (Reclaim,):
            for variant in self._allocations.variants_by_model(job):
                if room := self._stable_room(variant, kind(self._allocations, variant)):
                    return room
        return None

    def _stable_room(self, job: SchedJob, policy: EvictionPolicy) -> VictimChoice | None:
        spared: set[str] = set()
        while len(spared) < _MOST_SPARED and (room := self._search(job, policy, spared)):
            if not (rebounding := self._plan.victims_to_spare(job, room)):
                return room
            spared |= rebounding
        return None

    def _search(
        self, job: SchedJob, policy: EvictionPolicy, spared: set[str]
    ) -> VictimChoice | None:
        """Taking back a start of this very decision costs nothing, so that is tried first."""
        plan, reserved = self._plan, self._reservations.reserved_against_evictor(job)

        def evictable(allocation: Allocation) -> bool:
            return (
                plan.evictable(allocation)
                and allocation.job.id not in spared
                and not self._reservations.shields(allocation, job)
            )

        def has_yet_to_run(allocation: Allocation) -> bool:
            return plan.has_started(allocation) and evictable(allocation)

        room = None
        if plan.has_starts_in(policy.queues):
            room = VictimSearch(self._allocations, job, policy, reserved, has_yet_to_run).run()
        return room or VictimSearch(self._allocations, job, policy, reserved, evictable).run()

    # Waiting

    def _wait(self, job: SchedJob, borrows: bool) -> None:
        # If reservations held it back, a shorter job of its shape may still backfill.
        if window := self._prefilter.backfill_window(job, borrows):
            self._add_untried(self._backlog.first_shorter(job.id, window), job.queue)
        self._reserve_for(job)

    def _reserve_for(self, job: SchedJob) -> None:
        if job.queue not in self._reserving:
            need = self._prefilter.need_of(job)
            if need is not ReservationNeed.NONE:
                self._reserving.add(job.queue)
                self._reservations.hold(job, wants_nodes=need is ReservationNeed.ROOM)
