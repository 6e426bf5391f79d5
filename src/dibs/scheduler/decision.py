"""One decision: tries each queue's next job, most deserving queue first, until none can start.

A job starts where it fits. Failing that it reclaims from queues that borrow, and failing that it
preempts in its own queue. Failing that it waits and reserves, and its queue's next job is tried.
"""

import heapq

from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocation
from dibs.scheduler.backlog import RankKey, shape_of
from dibs.scheduler.capped_queues import CappedQueues
from dibs.scheduler.eviction.candidates import EvictionPolicy, Preemption, Reclaim
from dibs.scheduler.eviction.victim_search import VictimChoice, VictimSearch
from dibs.scheduler.fitting import ReservedRoom, nothing_reserved
from dibs.scheduler.messages import Placement, Plan, SchedJob
from dibs.scheduler.prefilter import Prefilter, ReservationNeed
from dibs.scheduler.queue_order import QueueOrder
from dibs.scheduler.quota_reservations import QuotaReservations
from dibs.scheduler.state import SchedulerState
from dibs.scheduler.tentative_plan import TentativePlan

# Reservations can displace one another. Whatever that leaves undone, the next decision does.
_MOST_ROUNDS = 20
_MOST_REPEATS = 8
# A job stops searching once this many victims were spared because it would be evicted in return.
_MOST_SPARED = 8


def decide(state: SchedulerState, capped: CappedQueues, now: float) -> tuple[Plan, bool]:
    """Returns a plan that the next decision would leave alone, and whether all jobs had their try.

    A claimant cannot be evicted while a decision places it, but can be once it runs. So a decision
    with claimants is made again until nothing more moves, and what it would evict does not start.
    """
    decision = Decision(state, capped, now, Plan())
    plan = decision.make()
    for _ in range(_MOST_REPEATS):
        if not decision.needs_repeating:
            return plan, decision.is_complete
        decision = Decision(state, capped, now, plan)
        plan = decision.make()
    return plan, False


class Decision:
    """Carries on from the `earlier` plan, of which nobody has been told yet."""

    def __init__(
        self, state: SchedulerState, capped: CappedQueues, now: float, earlier: Plan
    ) -> None:
        self._state, self._capped, self._now = state, capped, now
        self._allocations, self._backlog = state.allocations, state.backlog
        self._reservations = state.reservations
        self._plan = TentativePlan(state, now, earlier)
        self._untried: dict[str, list[RankKey]] = {}  # a heap for each queue
        self._queue_order = QueueOrder(state.allocations.quota_tree.depth)
        self._reserving: set[str] = set()  # queues whose reservation is settled in this round
        self._needs_another_round = self._evicting_failed = self.is_complete = False
        self.needs_repeating = False

    def make(self) -> Plan:
        if self._state.claimants:
            self._start_claimants()
        # A job that could not start is tried again if room has opened since its try.
        for _ in range(_MOST_ROUNDS):
            self._round()
            if not (self._needs_another_round or self._prefilter.reserved_room_opened()):
                self.is_complete = True
                break
        plan = self._plan.close()
        self.needs_repeating = self._plan.has_moved and self._plan.had_claimants
        return plan

    def _start_claimants(self) -> None:
        """Starts the claimants before any other job: in the room freed for them, or elsewhere."""
        state, allocations, plan = self._state, self._allocations, self._plan
        waiting = [self._backlog.job(each) for each in state.claimants if each in self._backlog]
        jobs = [job for job in waiting if self._may_try(job) and state.may_start_in(job.queue)]
        held_for, state.claimants = state.claimants, dict.fromkeys(job.id for job in jobs)
        for job in jobs:
            room = held_for[job.id]
            if not (room and all(slot.node in allocations.machines_for(job) for slot in room)):
                continue
            if fitting.has_room_for(allocations, allocations.allocation_for(job, room, self._now)):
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
                self._charge_owner(job, allocation.placement)

    # Trying jobs in order

    def _round(self) -> None:
        self._needs_another_round = self._evicting_failed = False
        self._reservations.advance(self._now)
        self._prefilter = Prefilter(self._state, self._now)
        queues = list(filter(self._state.may_start_in, self._backlog.queues()))
        capped = self._capped.among(queues, self._prefilter, self._now)
        self._reserving = capped.copy()
        self._untried = {q: self._backlog.heads(q).copy() for q in queues if q not in capped}
        for queue in sorted(self._untried):
            self._offer_next(queue)
        self._quota_reservations = QuotaReservations(self._allocations, self._reservations)
        while offer := self._queue_order.take():
            self._try_job(*offer)
        if capped and self._capped.has_new_claim():
            self._needs_another_round = True
        for queue in sorted(self._reservations.by_queue.keys() - self._reserving):
            self._reservations.drop(queue)

    def _offer_next(self, queue: str) -> None:
        """Offers the queue's next job to the queue order, skipping those that cannot start."""
        untried, prefilter = self._untried[queue], self._prefilter
        stuck = untried and prefilter.nothing_can_start(queue)
        while untried and not (stuck and queue in self._reserving):
            job = self._backlog.job(heapq.heappop(untried).job_id)
            if not self._may_try(job):
                if self._backlog.is_withheld(job.id):
                    self._add_untried(self._backlog.next_not_withheld(job.id), queue)
                continue
            if stuck:
                self._reserve_for(job)
                continue
            borrows = self._allocations.would_borrow(job)
            if prefilter.might_fit(job, borrows) or prefilter.might_evict(job, borrows):
                self._queue_order.offer(job, self._allocations.usage_of(job), borrows)
                return
            self._wait(job, borrows)

    def _try_job(self, job: SchedJob, borrows: bool) -> None:
        """Starts the job, evicts for it or makes it wait; then offers its queue's next job."""
        placement = None
        # A start in another queue may have brought its owner to the cap since it was offered.
        if self._allocations.over_user_cap(job):
            self._offer_next(job.queue)
            return
        if self._prefilter.nothing_can_start(job.queue):
            self._reserve_for(job)
            self._offer_next(job.queue)
            return
        might_fit = self._prefilter.might_fit(job, borrows)
        if might_fit and not self._quota_reservations.against(job, borrows):
            reserved = self._reservations.reserved_against(job, borrows)
            placement = self._fit(job, reserved, borrow=borrows)
            if not (placement or borrows) and self._fit(job, reserved, borrow=True):
                # Only GPUs that it would borrow are free, so it is tried among the borrowers.
                self._queue_order.offer(job, self._allocations.usage_of(job), borrows=True)
                return
            if not placement:
                self._prefilter.note_miss(job)
        if placement and self._state.followers.needing(job, placement):
            self._wait(job, borrows)
        elif placement:
            self._plan.start(job, placement)
            self._charge_owner(job, placement)
            self._prefilter.note_start(job, placement)
            # A job that found no victim may find one in this start, which can still be taken back.
            has_new_borrower = borrows and self._prefilter.lacked_borrowers
            self._needs_another_round |= self._evicting_failed or has_new_borrower
            self._add_untried(self._backlog.head(shape_of(job)), job.queue)
        elif choice := self._find_victims(job):
            self._plan.start_by_evicting(job, choice)
            self._needs_another_round, self._prefilter = True, Prefilter(self._state, self._now)
            self._add_untried(self._backlog.head(shape_of(job)), job.queue)
        else:
            self._wait(job, borrows)
        self._offer_next(job.queue)

    def _charge_owner(self, job: SchedJob, placement: Placement) -> None:
        """Applies a start to its owner's cap and boosts. A promise costs no boost.

        This is done at once, or one boost would win a user all that is free.
        """
        settings, held = self._state.settings, self._plan.gpus_still_held
        if settings.user_max_gpus:  # the owner's job with a reservation may now be over the cap
            reservers = (each.job for each in self._reservations.by_queue.values())
            self._needs_another_round |= any(map(self._allocations.over_user_cap, reservers))
        if settings.enable_fair_share and all(held.isdisjoint(slot.gpus) for slot in placement):
            lost_boosts = self._backlog.note_start(job.user_id)
            if lost_boosts:
                self._needs_another_round = True
                for untried in self._untried.values():
                    untried[:] = sorted([self._backlog.rank_key(key.job_id) for key in untried])

    def _add_untried(self, key: RankKey | None, queue: str) -> None:
        if key and key not in self._untried[queue]:
            heapq.heappush(self._untried[queue], key)

    # Starting

    def _may_try(self, job: SchedJob) -> bool:
        state = self._state
        if state.settings.user_max_gpus and state.held_by_user_cap(job):
            return False
        is_free = job.user_id not in state.paused and not self._backlog.is_withheld(job.id)
        return job.waiting_since is not None and is_free

    def _fit(self, job: SchedJob, reserved: ReservedRoom, borrow: bool) -> Placement | None:
        """Returns a placement, preferring empty GPUs to those that are being vacated."""
        if borrow and not self._allocations.may_borrow(job):
            return None
        held = self._plan.gpus_still_held
        empty = fitting.fit(self._allocations, job, reserved, borrow, avoid=held)
        return empty or (fitting.fit(self._allocations, job, reserved, borrow) if held else None)

    # Evicting

    def _find_victims(self, job: SchedJob) -> VictimChoice | None:
        """Returns victims whose eviction lets the job start: by reclaim, else by preemption."""
        if not self._prefilter.might_evict(job, self._allocations.would_borrow(job)):
            return None
        self._evicting_failed = True
        if not (self._state.settings.preemption or self._allocations.quota_tree.anyone_borrows()):
            return None
        for kind in (Reclaim, Preemption) if self._state.settings.preemption else (Reclaim,):
            for variant in fitting.variants_by_model(self._allocations, job):
                if choice := self._stable_victims(variant, kind(self._allocations, variant)):
                    return choice
        return None

    def _stable_victims(self, job: SchedJob, policy: EvictionPolicy) -> VictimChoice | None:
        """Repeats the search, sparing victims, until the job would not be evicted in return."""
        spared: set[str] = set()
        while len(spared) < _MOST_SPARED and (choice := self._search(job, policy, spared)):
            if not (to_spare := self._plan.victims_to_spare(job, choice)):
                return choice
            spared |= to_spare
        return None

    def _search(
        self, job: SchedJob, policy: EvictionPolicy, spared: set[str]
    ) -> VictimChoice | None:
        """Runs the victim search, first among this decision's starts, which are free to undo."""
        plan, reserved = self._plan, self._reservations.reserved_against_evictor(job)

        blackouts = self._state.blackouts

        def evictable(allocation: Allocation) -> bool:
            return (
                plan.evictable(allocation)
                and allocation.job.id not in spared
                and not self._reservations.shields(allocation, job)
                and (plan.is_new_start(allocation) or not blackouts.is_too_slow(allocation, job))
            )

        def has_yet_to_run(allocation: Allocation) -> bool:
            return plan.is_new_start(allocation) and evictable(allocation)

        choice = None
        if plan.has_starts_in(policy.queues):
            choice = VictimSearch(self._allocations, job, policy, reserved, has_yet_to_run).run()
        return choice or VictimSearch(self._allocations, job, policy, reserved, evictable).run()

    # Waiting

    def _wait(self, job: SchedJob, borrows: bool) -> None:
        """Reserves for a job that did not start, and lets a shorter one of its shape backfill."""
        if window := self._prefilter.backfill_window(job, borrows):
            shorter = self._backlog.first_shorter(job.id, window)
            # A withheld job hands its try to the next in line, which would hand it back forever.
            if shorter and not self._backlog.is_withheld(shorter.job_id):
                self._add_untried(shorter, job.queue)
        self._reserve_for(job)

    def _reserve_for(self, job: SchedJob) -> None:
        if job.queue not in self._reserving:
            need = self._prefilter.need_of(job)
            if need is not ReservationNeed.NONE:
                self._reserving.add(job.queue)
                self._reservations.hold(job, wants_nodes=need is ReservationNeed.ROOM)
