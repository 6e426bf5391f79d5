"""The waiting jobs, in rank order."""

import math
from collections.abc import Iterable, Iterator

from msgspec import Struct
from sortedcontainers import SortedList

from dibs.model.resources import Request
from dibs.scheduler.changes import Ticket

BOOST_STEP = 10
BOOST_CEILING = 30

# Looking for a short job to backfill with stops after this many different time limits.
_MOST_LIMITS_TRIED = 50


class Place(Struct, frozen=True, order=True, gc=False):
    """Sorts the job that goes first to the front."""

    minus_rank: int
    order: int
    job_id: str


class Shape(Struct, frozen=True, gc=False):
    """Jobs of one shape meet the same obstacles, so trying the first tries them all."""

    queue: str
    user_id: int
    request: Request
    replicas: int
    priority: int
    preemptible: bool


def shape_of(t: Ticket) -> Shape:
    return Shape(t.queue, t.user_id, t.request, t.replicas, t.priority, t.preemptible)


class Front(Struct, frozen=True):
    """What a decision needs to know of a queue's waiting jobs."""

    heads: list[Place]  # the first of each shape, in order
    all_need_gpus: bool


class _Line:
    def __init__(self) -> None:
        self.places: SortedList[Place] = SortedList()
        self.by_time_limit: SortedList[tuple[float, Place]] = SortedList()


class _Entry(Struct, frozen=True, gc=False):
    ticket: Ticket
    place: Place
    next_boost: float | None
    line: _Line | None  # a held job stands in none


class Backlog:
    def __init__(self, threshold_seconds: float) -> None:
        self._threshold = threshold_seconds
        self._now = -math.inf
        self._entries: dict[str, _Entry] = {}
        self._everyone: SortedList[Place] = SortedList()
        self._lines: dict[str, dict[Shape, _Line]] = {}  # by queue
        self._fronts: dict[str, Front] = {}
        self._boosts: SortedList[tuple[float, str]] = SortedList()

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return (place.job_id for place in self._everyone)

    def ticket(self, job_id: str) -> Ticket:
        return self._entries[job_id].ticket

    def place(self, job_id: str) -> Place:
        return self._entries[job_id].place

    def rank(self, job_id: str) -> int:
        return -self.place(job_id).minus_rank

    def position(self, job_id: str) -> int:
        return self._everyone.index(self.place(job_id)) + 1

    def has_jobs_of(self, user_id: int) -> bool:
        """Held ones aside."""
        return any(shape.user_id == user_id for lines in self._lines.values() for shape in lines)

    def queues(self) -> Iterable[str]:
        return self._lines.keys()

    def front(self, queue: str) -> Front:
        if (front := self._fronts.get(queue)) is None:
            lines = self._lines.get(queue, {})
            heads = sorted([line.places[0] for line in lines.values()])
            front = self._fronts[queue] = Front(heads, all(shape.request.gpus for shape in lines))
        return front

    def head(self, shape: Shape) -> Place | None:
        line = self._lines.get(shape.queue, {}).get(shape)
        return line.places[0] if line else None

    def first_shorter(self, job_id: str, seconds: float) -> Place | None:
        """The first job of that job's shape whose time limit is at most `seconds`."""
        line, found, at = self._entries[job_id].line, list[Place](), 0
        assert line is not None
        while at < len(line.by_time_limit) and len(found) < _MOST_LIMITS_TRIED:
            limit, place = line.by_time_limit[at]
            if limit > seconds:
                break
            found.append(place)
            at = line.by_time_limit.bisect_left((math.nextafter(limit, math.inf), place))
        return min(found, default=None)

    def next_boost(self) -> float:
        return self._boosts[0][0] if self._boosts else math.inf

    def add(self, ticket: Ticket) -> None:
        rank, next_boost = self._boosted(ticket)
        place, line = Place(-rank, ticket.order, ticket.id), None
        self._everyone.add(place)
        if ticket.waiting_since is not None:
            lines, shape = self._lines.setdefault(ticket.queue, {}), shape_of(ticket)
            line = lines.get(shape) or lines.setdefault(shape, _Line())
            line.places.add(place)
            self._fronts.pop(ticket.queue, None)
            if ticket.time_limit is not None:
                line.by_time_limit.add((ticket.time_limit, place))
        if next_boost is not None:
            self._boosts.add((next_boost, ticket.id))
        self._entries[ticket.id] = _Entry(ticket, place, next_boost, line)

    def remove(self, job_id: str) -> Ticket:
        entry = self._entries.pop(job_id)
        ticket, place, line = entry.ticket, entry.place, entry.line
        self._everyone.remove(place)
        if line:
            line.places.remove(place)
            self._fronts.pop(ticket.queue, None)
            if ticket.time_limit is not None:
                line.by_time_limit.remove((ticket.time_limit, place))
            if not line.places:
                del self._lines[ticket.queue][shape_of(ticket)]
                if not self._lines[ticket.queue]:
                    del self._lines[ticket.queue]
        if entry.next_boost is not None:
            self._boosts.remove((entry.next_boost, job_id))
        return ticket

    def advance(self, now: float) -> None:
        """Moves up the jobs whose next boost has come."""
        self._now = now
        while self.next_boost() <= now:
            self.add(self.remove(self._boosts[0][1]))

    def set_threshold(self, seconds: float) -> None:
        if seconds != self._threshold:
            self._threshold = seconds
            for job_id in list(self._entries):
                self.add(self.remove(job_id))

    def starves_at(self, ticket: Ticket) -> float:
        """When it will have waited one whole threshold."""
        if ticket.waiting_since is None:
            return math.inf
        return ticket.waiting_since + self._threshold - ticket.waited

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
