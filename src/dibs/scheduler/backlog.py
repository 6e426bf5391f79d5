"""The waiting jobs, in rank order."""

from collections.abc import Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from dibs.model.resources import Request
from dibs.scheduler.changes import Ticket

BOOST_STEP = 10
BOOST_CEILING = 30


class Place(NamedTuple):
    """Sorts the job that goes first to the front."""

    minus_rank: int
    order: int
    job_id: str


class Shape(NamedTuple):
    """Jobs of one shape meet the same obstacles, so trying the first tries them all."""

    queue: str
    user_id: int
    request: Request


class _Entry(NamedTuple):
    ticket: Ticket
    place: Place
    next_boost: float | None


def shape_of(ticket: Ticket) -> Shape:
    return Shape(ticket.queue, ticket.user_id, ticket.request)


class Backlog:
    def __init__(self, threshold_seconds: float) -> None:
        self._threshold = threshold_seconds
        self._now = float("-inf")
        self._entries: dict[str, _Entry] = {}
        self._everyone: SortedList[Place] = SortedList()
        self._lines: dict[Shape, SortedList[Place]] = {}  # held jobs stand in no line
        self._boosts: SortedList[tuple[float, str]] = SortedList()

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return (place.job_id for place in self._everyone)

    def ticket(self, job_id: str) -> Ticket:
        return self._entries[job_id].ticket

    def rank(self, job_id: str) -> int:
        return -self._entries[job_id].place.minus_rank

    def position(self, job_id: str) -> int:
        return self._everyone.index(self._entries[job_id].place) + 1

    def position_of_newcomer(self, ticket: Ticket) -> int:
        return self._everyone.bisect_left(Place(-ticket.priority, ticket.order, ticket.id)) + 1

    def heads(self) -> list[Place]:
        """The first job of each shape."""
        return [line[0] for line in self._lines.values()]

    def has_jobs_of(self, user_id: int) -> bool:
        """Held ones aside."""
        return any(shape.user_id == user_id for shape in self._lines)

    def head(self, shape: Shape) -> Place | None:
        line = self._lines.get(shape)
        return line[0] if line else None

    def add(self, ticket: Ticket) -> None:
        rank, next_boost = self._boosted(ticket)
        place = Place(-rank, ticket.order, ticket.id)
        self._entries[ticket.id] = _Entry(ticket, place, next_boost)
        self._everyone.add(place)
        if ticket.waiting_since is not None:
            shape = shape_of(ticket)
            if shape not in self._lines:
                self._lines[shape] = SortedList()
            self._lines[shape].add(place)
        if next_boost is not None:
            self._boosts.add((next_boost, ticket.id))

    def remove(self, job_id: str) -> Ticket:
        ticket, place, next_boost = self._entries.pop(job_id)
        self._everyone.remove(place)
        if ticket.waiting_since is not None:
            shape = shape_of(ticket)
            self._lines[shape].remove(place)
            if not self._lines[shape]:
                del self._lines[shape]
        if next_boost is not None:
            self._boosts.remove((next_boost, job_id))
        return ticket

    def advance(self, now: float) -> None:
        """Moves up the jobs whose next boost has come."""
        self._now = now
        while self._boosts and self._boosts[0][0] <= now:
            self.add(self.remove(self._boosts[0][1]))

    def set_threshold(self, seconds: float) -> None:
        if seconds != self._threshold:
            self._threshold = seconds
            for job_id in list(self._entries):
                self.add(self.remove(job_id))

    def _boosted(self, ticket: Ticket) -> tuple[int, float | None]:
        """The job's rank now, and when it next rises."""
        rank, wait_needed = ticket.priority, self._threshold
        while rank < BOOST_CEILING:
            if wait_needed > ticket.waited:
                if ticket.waiting_since is None:
                    return rank, None
                due = ticket.waiting_since + wait_needed - ticket.waited
                if due > self._now:
                    return rank, due
            rank = min(rank + BOOST_STEP, BOOST_CEILING)
            wait_needed += self._threshold
        return rank, None
