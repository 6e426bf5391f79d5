"""One decision: the queues take turns, the most deserving first, until no job can move.

In its turn a job starts where it fits. Failing that it reclaims, failing that it preempts, and
failing that it waits, reserves, and lets the next job of its queue try.
"""

import heapq
import math
from typing import NamedTuple

from dibs.model.resources import Request
from dibs.scheduler.backlog import Place, shape_of
from dibs.scheduler.books import Booking, Kept, nothing_kept
from dibs.scheduler.changes import Placement, Plan, Ticket
from dibs.scheduler.draft import Draft
from dibs.scheduler.eviction import Room, Search
from dibs.scheduler.state import State
from dibs.scheduler.victims import Grounds, Preemption, Reclaim

# Reservations can displace one another. Whatever that leaves undone, the next decision does.
_MOST_ROUNDS = 20


class Offer(NamedTuple):
    """A queue's next job. The least goes first."""

    borrows: bool
    minus_queue_priority: int
    shares: tuple[float, ...]  # along its path from the root
    order: int
    job_id: str


class Decision:
    def __init__(self, state: State, now: float) -> None:
        self._state, self._now = state, now
        self._books, self._backlog = state.books, state.backlog
        self._reservations = state.reservations
        self._draft = Draft(state, now)
        self._lines: dict[str, list[Place]] = {}  # each queue's jobs that have yet to try
        self._offers: list[Offer] = []
        self._reserved: set[str] = set()  # queues whose first blocked job has been met
        self._has_room: dict[tuple[Request, int], bool] = {}
        self._held_by_reservation = self._evicted = False

    def make(self) -> Plan:
        self._seat_claimants()
        self._reservations.advance(self._now, self._state.freed_nodes)
        # A job that could not move gets another turn if room was opened after its own.
        for _ in range(_MOST_ROUNDS):
            loosenings = self._reservations.loosenings
            self._round()
            loosened = self._held_by_reservation and self._reservations.loosenings > loosenings
            if not (self._evicted or loosened):
                break
        return self._draft.close()

    def _seat_claimants(self) -> None:
        """The room that was freed for a job is that job's, before anyone's turn."""
        state = self._state
        for job_id in list(state.claimants):
            ticket = self._backlog.ticket(job_id) if job_id in self._backlog else None
            placement = None
            if ticket and self._may_try(ticket) and state.may_start_in(ticket.queue):
                placement = self._fit(ticket, nothing_kept, False) or self._fit(
                    ticket, nothing_kept, True
                )
            if ticket and placement:
                self._draft.start(ticket, placement)
            else:
                del state.claimants[job_id]

    def _round(self) -> None:
        self._held_by_reservation = self._evicted = False
        self._reserved.clear()
        queues = filter(self._state.may_start_in, self._backlog.queues())
        self._lines = {queue: sorted(self._backlog.heads(queue)) for queue in queues}
        for queue in self._lines:
            self._offer_next(queue)
        while self._offers:
            offer = heapq.heappop(self._offers)
            ticket = self._backlog.ticket(offer.job_id)
            if (current := self._offer(ticket, offer.borrows)) > offer:
                heapq.heappush(self._offers, current)  # a sibling's start has raised its shares
            else:
                self._take_turn(ticket, offer.borrows)
        for queue in self._reservations.by_queue.keys() - self._reserved:
            self._reservations.drop(queue)

    def _offer(self, ticket: Ticket, borrows: bool) -> Offer:
        account = self._books.account(ticket)
        shares = tuple([above.share for above in account.lineage[-2::-1]])
        return Offer(borrows, -account.queue.priority, shares, ticket.order, ticket.id)

    def _offer_next(self, queue: str) -> None:
        """Passes over the jobs that plainly cannot move, since most cannot."""
        line = self._lines[queue]
        while line:
            ticket = self._backlog.ticket(heapq.heappop(line).job_id)
            if not self._may_try(ticket):
                continue
            if self._there_is_room(ticket) or self._might_evict(ticket):
                heapq.heappush(self._offers, self._offer(ticket, self._books.would_borrow(ticket)))
                return
            self._wait(ticket)

    def _take_turn(self, ticket: Ticket, borrows: bool) -> None:
        kept = self._reservations.kept_from(ticket, borrows)
        if self._there_is_room(ticket):
            # It prefers GPUs that it need not borrow, and takes others only in a borrower's turn.
            placement = self._fit(ticket, kept, False) or self._fit(ticket, kept, True)
            if placement and not borrows and self._is_borrowed(ticket, placement):
                heapq.heappush(self._offers, self._offer(ticket, borrows=True))
                return
            if placement:
                self._draft.start(ticket, placement)
                self._follow(ticket)
                return
        if room := self._make_room(ticket):
            self._draft.start_in(ticket, room)
            self._evicted = True
            self._follow(ticket)
            return
        self._wait(ticket)
        self._backfill_for(ticket, borrows)
        self._offer_next(ticket.queue)

    def _follow(self, started: Ticket) -> None:
        """After a start, the next job of the same shape joins its queue's line."""
        self._has_room = {} if self._evicted else {k: v for k, v in self._has_room.items() if not v}
        successor = self._backlog.head(shape_of(started))
        if successor and successor not in self._lines[started.queue]:
            heapq.heappush(self._lines[started.queue], successor)
        self._offer_next(started.queue)

    # Starting

    def _may_try(self, ticket: Ticket) -> bool:
        return ticket.waiting_since is not None and ticket.user_id not in self._state.paused

    def _there_is_room(self, ticket: Ticket) -> bool:
        """For such a job of any queue, leaving aside quotas and reservations."""
        key = ticket.request, ticket.replicas
        if key not in self._has_room:
            anywhere = self._books.cluster.candidates(ticket.request, None)[-1]
            slots = self._books.slots_for(ticket, anywhere, None, nothing_kept)
            self._has_room[key] = len(slots) == ticket.replicas
        return self._has_room[key]

    def _fit(self, ticket: Ticket, kept: Kept, borrow: bool) -> Placement | None:
        """GPUs that are empty now come before those that are being vacated."""
        if borrow and not self._books.may_borrow(ticket):
            return None
        held = self._draft.gpus_still_held
        empty = self._books.fit(ticket, kept, borrow, avoid=held)
        return empty or (self._books.fit(ticket, kept, borrow) if held else None)

    def _is_borrowed(self, ticket: Ticket, placement: Placement) -> bool:
        account = self._books.account(ticket)
        if len(self._books.judged_names(account, ticket.request)) < 2:
            return self._books.would_borrow(ticket)
        judged = self._books.price(ticket, placement, self._now).judged
        return any(amount > account.spare(name) for name, amount in judged.items())

    # Evicting

    def _might_evict(self, ticket: Ticket) -> bool:
        account, request = self._books.account(ticket), ticket.request
        if self._state.settings.preemption and Preemption(self._books, ticket).queues:
            return True
        if request.gpus and not self._books.would_borrow(ticket):
            return True
        # Short of GPUs and borrowing them, it has no claim.
        if request.gpus and not self._books.cluster.has_free_gpus(request.gpus):
            return False
        return any(amount * ticket.replicas <= account.spare(n) for n, amount in request.resources)

    def _make_room(self, ticket: Ticket) -> Room | None:
        reclaim = Reclaim(self._books, ticket)
        room = self._search(ticket, reclaim) if reclaim.within else None
        if room and not self._draft.would_rebound(ticket, room):
            return room
        if self._state.settings.preemption:
            return self._search(ticket, Preemption(self._books, ticket))
        return None

    def _search(self, ticket: Ticket, grounds: Grounds) -> Room | None:
        """Taking back a start of this very decision costs nothing, so that is tried first."""
        draft = self._draft
        kept = self._reservations.kept_from(ticket, self._books.would_borrow(ticket))

        def has_yet_to_run(booking: Booking) -> bool:
            return draft.has_started(booking) and draft.evictable(booking)

        room = None
        if draft.has_starts_in(grounds.queues):
            room = Search(self._books, ticket, grounds, kept, has_yet_to_run).run()
        return room or Search(self._books, ticket, grounds, kept, draft.evictable).run()

    # Waiting

    def _wait(self, ticket: Ticket) -> None:
        if ticket.queue not in self._reserved and self._lacks_only_room(ticket):
            self._reserved.add(ticket.queue)
            self._reservations.hold(ticket)

    def _lacks_only_room(self, ticket: Ticket) -> bool:
        books, account = self._books, self._books.account(ticket)
        if not books.may_borrow(ticket) and books.would_borrow(ticket):
            return False
        if ticket.request.is_plain and not ticket.request.resources:
            return False  # it waits for a count of jobs, which a reservation cannot keep
        if books.quota_in_the_way(ticket, but_for_room=True):
            return False
        # What idle guarantees leave to the rest is a kind of room too, but is kept only at need.
        starving = self._backlog.starves_at(ticket) <= self._now
        fits = not starving and self._there_is_room(ticket) and books.room_for(ticket)
        if fits and not books.fit(ticket, nothing_kept, borrow=True):
            return False
        return books.cluster.could_ever_hold(ticket.request, ticket.replicas, account.affinity)

    def _backfill_for(self, ticket: Ticket, borrows: bool) -> None:
        """If reservations held the job back, a shorter one of its shape may still fit."""
        if not self._there_is_room(ticket):
            return
        window = -math.inf
        among = self._books.machines_for(ticket)
        for machine in self._books.cluster.tightest_first(ticket.request, among):
            if reservation := self._reservations.against(ticket, borrows, machine.name):
                self._held_by_reservation = True
                longest = self._reservations.window(reservation)
                if window < longest < (ticket.time_limit or math.inf) and machine.slots(
                    ticket.request, 1
                ):
                    window = longest
        if shorter := self._backlog.first_shorter(ticket.id, window):
            heapq.heappush(self._lines[ticket.queue], shorter)
