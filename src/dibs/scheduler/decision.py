"""One decision: the queues take turns, the most deserving first, until no job can move.

In its turn a job starts where it fits. Failing that it reclaims, failing that it preempts, and
failing that it waits, reserves, and lets the next job of its queue try.
"""

import heapq

from dibs.scheduler.backlog import Place, shape_of
from dibs.scheduler.books import Booking, Kept, nothing_kept
from dibs.scheduler.changes import Placement, Plan, Ticket
from dibs.scheduler.draft import Draft
from dibs.scheduler.eviction import Room, Search
from dibs.scheduler.prospects import Prospects
from dibs.scheduler.state import State
from dibs.scheduler.turns import Turns
from dibs.scheduler.victims import Grounds, Preemption, Reclaim

# Reservations can displace one another. Whatever that leaves undone, the next decision does.
_MOST_ROUNDS = 20


class Decision:
    def __init__(self, state: State, now: float) -> None:
        self._state, self._now = state, now
        self._books, self._backlog = state.books, state.backlog
        self._reservations = state.reservations
        self._draft, self._prospects = Draft(state, now), Prospects(state)
        self._lines: dict[str, list[Place]] = {}  # each queue's jobs that have yet to try
        self._turns = Turns()
        self._reserving: set[str] = set()  # queues whose first blocked job has been met
        self._evicted = False

    def make(self) -> Plan:
        self._seat_claimants()
        self._reservations.advance(self._now)
        # A job that could not move gets another turn if room has opened since its own.
        for _ in range(_MOST_ROUNDS):
            self._round()
            if not (self._evicted or self._prospects.have_improved()):
                break
        return self._draft.close()

    def _seat_claimants(self) -> None:
        """The room that was freed for a job is that job's, before anyone's turn."""
        state = self._state
        for job_id in list(state.claimants):
            ticket = self._backlog.ticket(job_id) if job_id in self._backlog else None
            if ticket and self._may_try(ticket) and state.may_start_in(ticket.queue):
                owed = self._fit(ticket, nothing_kept, borrow=False)
                if placement := owed or self._fit(ticket, nothing_kept, borrow=True):
                    self._draft.start(ticket, placement)
                    continue
            del state.claimants[job_id]

    # Taking turns

    def _round(self) -> None:
        self._evicted, self._reserving = False, set()
        self._prospects = Prospects(self._state)
        queues = filter(self._state.may_start_in, self._backlog.queues())
        self._lines = {queue: self._backlog.front(queue).heads.copy() for queue in queues}
        for queue in sorted(self._lines):
            self._offer_next(queue)
        while turn := self._turns.take():
            self._take_turn(*turn)
        for queue in sorted(self._reservations.by_queue.keys() - self._reserving):
            self._reservations.drop(queue)

    def _offer_next(self, queue: str) -> None:
        """Passes over the jobs that plainly cannot move, since most cannot."""
        line, prospects = self._lines[queue], self._prospects
        while line and not (queue in self._reserving and prospects.are_nil(queue)):
            ticket = self._backlog.ticket(heapq.heappop(line).job_id)
            if not self._may_try(ticket):
                continue
            borrows = self._books.would_borrow(ticket)
            if prospects.might_fit(ticket, borrows) or prospects.might_evict(ticket, borrows):
                self._turns.offer(ticket, self._books.account(ticket), borrows)
                return
            self._wait(ticket, borrows)

    def _take_turn(self, ticket: Ticket, borrows: bool) -> None:
        placement = None
        if self._prospects.are_nil(ticket.queue):
            self._reserve_for(ticket)
            self._offer_next(ticket.queue)
            return
        if self._prospects.might_fit(ticket, borrows):
            kept = self._reservations.kept_from(ticket, borrows)
            placement = self._fit(ticket, kept, borrow=borrows)
            if not (placement or borrows) and self._fit(ticket, kept, borrow=True):
                # Only GPUs that it would borrow are free, and those wait for a borrower's turn.
                self._turns.offer(ticket, self._books.account(ticket), borrows=True)
                return
            if not placement:
                self._prospects.missed(ticket)
        if placement:
            self._draft.start(ticket, placement)
            self._call_up(self._backlog.head(shape_of(ticket)), ticket.queue)
        elif room := self._make_room(ticket):
            self._draft.start_in(ticket, room)
            self._evicted, self._prospects = True, Prospects(self._state)
            self._call_up(self._backlog.head(shape_of(ticket)), ticket.queue)
        else:
            self._wait(ticket, borrows)
        self._offer_next(ticket.queue)

    def _call_up(self, place: Place | None, queue: str) -> None:
        if place and place not in self._lines[queue]:
            heapq.heappush(self._lines[queue], place)

    # Starting

    def _may_try(self, ticket: Ticket) -> bool:
        return ticket.waiting_since is not None and ticket.user_id not in self._state.paused

    def _fit(self, ticket: Ticket, kept: Kept, borrow: bool) -> Placement | None:
        """GPUs that are empty now come before those that are being vacated."""
        if borrow and not self._books.may_borrow(ticket):
            return None
        held = self._draft.gpus_still_held
        empty = self._books.fit(ticket, kept, borrow, avoid=held)
        return empty or (self._books.fit(ticket, kept, borrow) if held else None)

    # Evicting

    def _make_room(self, ticket: Ticket) -> Room | None:
        if not self._prospects.might_evict(ticket, self._books.would_borrow(ticket)):
            return None
        room = self._search(ticket, Reclaim(self._books, ticket))
        if room and not self._draft.would_rebound(ticket, room):
            return room
        if self._state.settings.preemption:
            return self._search(ticket, Preemption(self._books, ticket))
        return None

    def _search(self, ticket: Ticket, grounds: Grounds) -> Room | None:
        """Taking back a start of this very decision costs nothing, so that is tried first."""
        draft, kept = self._draft, self._reservations.kept_from_evictions(ticket)

        def has_yet_to_run(booking: Booking) -> bool:
            return draft.has_started(booking) and draft.evictable(booking)

        room = None
        if draft.has_starts_in(grounds.queues):
            room = Search(self._books, ticket, grounds, kept, has_yet_to_run).run()
        return room or Search(self._books, ticket, grounds, kept, draft.evictable).run()

    # Waiting

    def _wait(self, ticket: Ticket, borrows: bool) -> None:
        # If reservations held it back, a shorter job of its shape may still backfill.
        if window := self._prospects.backfill_window(ticket, borrows):
            self._call_up(self._backlog.first_shorter(ticket.id, window), ticket.queue)
        self._reserve_for(ticket)

    def _reserve_for(self, ticket: Ticket) -> None:
        if ticket.queue not in self._reserving and self._prospects.lacks_only_room(ticket):
            self._reserving.add(ticket.queue)
            self._reservations.hold(ticket)
