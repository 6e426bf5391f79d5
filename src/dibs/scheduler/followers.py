"""Keeps room, for a few moments, for a job that is about to be ready and would take it back.

Between two GPU steps of a chain, a borrower would start only to be evicted at once.
"""

import math

from dibs.scheduler.allocations import Booking, Books, nothing_kept
from dibs.scheduler.backlog import Backlog
from dibs.scheduler.eviction.search import would_reclaim
from dibs.scheduler.messages import Placement, Ticket


class Followers:
    def __init__(self, books: Books, backlog: Backlog) -> None:
        self._books, self._backlog = books, backlog
        self.until: dict[str, float] = {}  # held jobs, each with the end of its keeping

    def expect(self, job_id: str, until: float) -> None:
        """Its demand counts meanwhile, or its queue's part by weight would go to the others."""
        self.until[job_id] = until
        self._books.set_demand(job_id, self._backlog.ticket(job_id))

    def expire(self, now: float) -> bool:
        """Stops keeping room for those whose time is up. True if there were any."""
        late = [job_id for job_id, until in self.until.items() if until <= now]
        for job_id in late:
            del self.until[job_id]
            self._books.set_demand(job_id, None)
        return bool(late)

    def next_expiry(self) -> float:
        return min(self.until.values(), default=math.inf)

    def needing(self, ticket: Ticket, placement: Placement) -> Ticket | None:
        """Returns the expected job that has a right to the room which this start would take."""
        if not (self.until and (ticket.gpus or ticket.request.resources)):
            return None
        books = self._books
        start = books.price(ticket, placement, math.inf)  # as the newest, it would give way first
        booked = [start]
        books.book(start)
        try:
            for follower in map(self._backlog.ticket, self.until):
                preempts = self._preempts(follower, ticket)
                borrow = preempts and books.may_borrow(follower)
                if room := books.fit(follower, nothing_kept, borrow):
                    booked.append(books.price(follower, room, 0.0))
                    books.book(booked[-1])
                elif self._is_kept_out(follower, start, borrow, preempts):
                    return follower
            return None
        finally:
            books.swap(booked, ())

    def _preempts(self, follower: Ticket, ticket: Ticket) -> bool:
        outranks = follower.queue == ticket.queue and follower.priority > ticket.priority
        return outranks and self._books.cluster.settings.preemption

    def _is_kept_out(self, follower: Ticket, start: Booking, borrow: bool, preempts: bool) -> bool:
        """Whether a follower that does not fit would evict that start, or wait for what it lent."""
        books = self._books
        if follower.queue == start.ticket.queue and not preempts:
            return False
        if preempts or _borrows(start):
            books.unbook(start)
            fits_without = books.fit(follower, nothing_kept, borrow)
            books.book(start)
            if fits_without:
                return True
        return would_reclaim(books, follower, start)


def _borrows(start: Booking) -> bool:
    if start.ticket.gpus:
        return start.borrows_gpus
    return not start.account.borrowed.isdisjoint(start.charge)
