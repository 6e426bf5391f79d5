"""One decision: the queues take turns, the most deserving first, until no job can move.

In its turn a job starts where it fits. Failing that it reclaims, failing that it preempts, and
failing that it waits, reserves, and lets the next job of its queue try.
"""

import heapq

from dibs.scheduler.allocations import Allocation, Kept, nothing_kept
from dibs.scheduler.backlog import RankKey, shape_of
from dibs.scheduler.eviction.candidates import EvictionPolicy, Preemption, Reclaim
from dibs.scheduler.eviction.search import Room, VictimSearch
from dibs.scheduler.messages import Placement, Plan, SchedJob
from dibs.scheduler.prefilter import Need, Prefilter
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
        self._draft = TentativePlan(state, now)
        self._lines: dict[str, list[RankKey]] = {}  # each queue's jobs that have yet to try
        self._queue_order = QueueOrder(state.allocations.quota_tree.depth)
        self._reserving: set[str] = set()  # queues whose first blocked job has been met
        self._again = self._evicting_failed = self.is_complete = False

    def make(self) -> Plan:
        if self._state.claimants:
            self._seat_claimants()
        # A job that could not move gets another turn if room has opened since its own.
        for _ in range(_MOST_ROUNDS):
            self._round()
            if not (self._again or self._prefilter.have_improved()):
                self.is_complete = True
                break
        return self._draft.close()

    def _seat_claimants(self) -> None:
        """The room that was freed for a job is that job's, before anyone's turn."""
        state, allocations, draft = self._state, self._allocations, self._draft
        waiting = [self._backlog.ticket(job) for job in state.claimants if job in self._backlog]
        tickets = [t for t in waiting if self._may_try(t) and state.may_start_in(t.queue)]
        rooms, state.claimants = state.claimants, dict.fromkeys(ticket.id for ticket in tickets)
        for ticket in tickets:
            room = rooms[ticket.id]
            allowed = room and all(slot.node in allocations.machines_for(ticket) for slot in room)
            if (
                room
                and allowed
                and allocations.has_room_for(allocations.price(ticket, room, self._now))
            ):
                draft.start(ticket, room)
        for ticket in tickets:
            if ticket.id not in self._backlog:
                draft.move_to_empty_gpus(ticket)
            elif not allocations.over_user_cap(ticket) and (
                room := self._fit(ticket, nothing_kept, False)
                or self._fit(ticket, nothing_kept, True)
            ):
                draft.start(ticket, room)
            else:
                del state.claimants[ticket.id]
            if booking := allocations.bookings.get(ticket.id):
                self._count_against_owner(ticket, booking.placement)

    # Taking turns

    def _round(self) -> None:
        self._again, self._evicting_failed, self._reserving = False, False, set()
        self._reservations.advance(self._now)
        self._prefilter = Prefilter(self._state, self._now)
        queues = filter(self._state.may_start_in, self._backlog.queues())
        self._lines = {queue: self._backlog.front(queue).heads.copy() for queue in queues}
        for queue in sorted(self._lines):
            self._offer_next(queue)
        self._quota_holds = QuotaReservations(self._allocations, self._reservations)
        while turn := self._queue_order.take():
            self._take_turn(*turn)
        for queue in sorted(self._reservations.by_queue.keys() - self._reserving):
            self._reservations.drop(queue)

    def _offer_next(self, queue: str) -> None:
        """Passes over the jobs that plainly cannot move, since most cannot."""
        line, prefilter = self._lines[queue], self._prefilter
        nil = line and prefilter.nothing_can_start(queue)
        while line and not (nil and queue in self._reserving):
            ticket = self._backlog.ticket(heapq.heappop(line).job_id)
            if not self._may_try(ticket):
                continue
            if nil:
                self._reserve_for(ticket)
                continue
            borrows = self._allocations.would_borrow(ticket)
            if prefilter.might_fit(ticket, borrows) or prefilter.might_evict(ticket, borrows):
                self._queue_order.offer(ticket, self._allocations.account(ticket), borrows)
                return
            self._wait(ticket, borrows)

    def _take_turn(self, ticket: SchedJob, borrows: bool) -> None:
        placement = None
        if self._allocations.over_user_cap(
            ticket
        ):  # by a start in another queue, since it was offered
            self._offer_next(ticket.queue)
            return
        if self._prefilter.nothing_can_start(ticket.queue):
            self._reserve_for(ticket)
            self._offer_next(ticket.queue)
            return
        if self._prefilter.might_fit(ticket, borrows) and not self._quota_holds.against(
            ticket, borrows
        ):
            kept = self._reservations.kept_from(ticket, borrows)
            placement = self._fit(ticket, kept, borrow=borrows)
            if not (placement or borrows) and self._fit(ticket, kept, borrow=True):
                # Only GPUs that it would borrow are free, and those wait for a borrower's turn.
                self._queue_order.offer(ticket, self._allocations.account(ticket), borrows=True)
                return
            if not placement:
                self._prefilter.missed(ticket)
        if placement and self._state.followers.needing(ticket, placement):
            self._wait(ticket, borrows)
        elif placement:
            self._draft.start(ticket, placement)
            self._count_against_owner(ticket, placement)
            # Now that its queue borrows, a job that found no victim may find one.
            self._again |= borrows and self._evicting_failed
            self._call_up(self._backlog.head(shape_of(ticket)), ticket.queue)
        elif room := self._make_room(ticket):
            self._draft.start_in(ticket, room)
            self._again, self._prefilter = True, Prefilter(self._state, self._now)
            self._call_up(self._backlog.head(shape_of(ticket)), ticket.queue)
        else:
            self._wait(ticket, borrows)
        self._offer_next(ticket.queue)

    def _count_against_owner(self, ticket: SchedJob, placement: Placement) -> None:
        """At once, or one boost would win a user all that is free. A mere promise costs none."""
        settings, held = self._state.settings, self._draft.gpus_still_held
        if settings.user_max_gpus:  # their job that reserves may no longer be able to start
            reservers = (each.ticket for each in self._reservations.by_queue.values())
            self._again |= any(map(self._allocations.over_user_cap, reservers))
        if settings.enable_fair_share and all(held.isdisjoint(slot.gpus) for slot in placement):
            self._again |= (lost_boosts := self._backlog.note_start(ticket.user_id))
            for line in self._lines.values() if lost_boosts else ():
                line[:] = sorted([self._backlog.place(place.job_id) for place in line])

    def _call_up(self, place: RankKey | None, queue: str) -> None:
        if place and place not in self._lines[queue]:
            heapq.heappush(self._lines[queue], place)

    # Starting

    def _may_try(self, ticket: SchedJob) -> bool:
        state = self._state
        if state.settings.user_max_gpus and state.held_by_user_cap(ticket):
            return False
        return ticket.waiting_since is not None and ticket.user_id not in state.paused

    def _fit(self, ticket: SchedJob, kept: Kept, borrow: bool) -> Placement | None:
        """GPUs that are empty now come before those that are being vacated."""
        if borrow and not self._allocations.may_borrow(ticket):
            return None
        held = self._draft.gpus_still_held
        empty = self._allocations.fit(ticket, kept, borrow, avoid=held)
        return empty or (self._allocations.fit(ticket, kept, borrow) if held else None)

    # Evicting

    def _make_room(self, ticket: SchedJob) -> Room | None:
        if not self._prefilter.might_evict(ticket, self._allocations.would_borrow(ticket)):
            return None
        self._evicting_failed = True
        if not (self._state.settings.preemption or self._allocations.quota_tree.anyone_borrows()):
            return None
        for kind in (Reclaim, Preemption) if self._state.settings.preemption else (Reclaim,):
            for variant in self._allocations.variants_by_model(ticket):
                if room := self._stable_room(variant, kind(self._allocations, variant)):
                    return room
        return None

    def _stable_room(self, ticket: SchedJob, grounds: EvictionPolicy) -> Room | None:
        spared: set[str] = set()
        while len(spared) < _MOST_SPARED and (room := self._search(ticket, grounds, spared)):
            if not (rebounding := self._draft.rebounding(ticket, room)):
                return room
            spared |= rebounding
        return None

    def _search(self, ticket: SchedJob, grounds: EvictionPolicy, spared: set[str]) -> Room | None:
        """Taking back a start of this very decision costs nothing, so that is tried first."""
        draft, kept = self._draft, self._reservations.kept_from_evictions(ticket)

        def evictable(booking: Allocation) -> bool:
            return (
                draft.evictable(booking)
                and booking.ticket.id not in spared
                and not self._reservations.shields(booking, ticket)
            )

        def has_yet_to_run(booking: Allocation) -> bool:
            return draft.has_started(booking) and evictable(booking)

        room = None
        if draft.has_starts_in(grounds.queues):
            room = VictimSearch(self._allocations, ticket, grounds, kept, has_yet_to_run).run()
        return room or VictimSearch(self._allocations, ticket, grounds, kept, evictable).run()

    # Waiting

    def _wait(self, ticket: SchedJob, borrows: bool) -> None:
        # If reservations held it back, a shorter job of its shape may still backfill.
        if window := self._prefilter.backfill_window(ticket, borrows):
            self._call_up(self._backlog.first_shorter(ticket.id, window), ticket.queue)
        self._reserve_for(ticket)

    def _reserve_for(self, ticket: SchedJob) -> None:
        if ticket.queue not in self._reserving:
            need = self._prefilter.need_of(ticket)
            if need is not Need.NONE:
                self._reserving.add(ticket.queue)
                self._reservations.hold(ticket, wants_nodes=need is Need.ROOM)
