"""Keeps jobs out of blackouts: maintenance windows, drains, and cards that are booked ahead.

A drain that is in force closes its node or card. Any other blackout is written into the request of
each waiting job that would run into it, as `off_limits`, by a timer. Such a job then has a shape of
its own, and fitting, reservations and eviction treat the place as one that does not suit it.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from dibs.model.node import Node
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.messages import Blackout, SchedJob

# A job without a time limit tries to avoid all blackouts, and then this many of the first.
_FIRST_AVOIDED = (4, 1)
_MOST_STALE_TIMERS = 1000


class Interruption(NamedTuple):
    """When a running job must be told to stop, to be gone when a blackout starts."""

    at: float
    blackout: Blackout
    expected: bool  # False if its time limit should have ended it by then


class Blackouts:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self.all: tuple[Blackout, ...] = ()  # those that are not over, the earliest first
        self.now = -math.inf
        self._next_edge = math.inf  # when one next starts or ends
        self._places: dict[Blackout, frozenset[str]] = {}  # of those that close no node yet
        self._of_booking: dict[str, Blackout] = {}
        # Those blackouts in order, and the places of the first none, one, two... of them.
        self._upcoming: list[Blackout] = []
        self._first_places = [frozenset[str]()]
        self._timers: list[float] = []  # a heap, in which some are out of date
        self._jobs_due: dict[float, dict[str, None]] = {}  # the jobs of a sweep share one timer
        self._due: dict[str, float] = {}  # when each waiting job's `off_limits` next grows

    def set(self, blackouts: tuple[Blackout, ...], nodes: Mapping[str, Node]) -> None:
        """Replaces the blackouts. Afterwards, `close` each node and `mark` each waiting job."""
        live = (each for each in blackouts if each.ends > self.now)
        self.all = tuple(sorted(live, key=lambda each: each.starts))
        edges = (each.starts if each.starts > self.now else each.ends for each in self.all)
        self._next_edge = min(edges, default=math.inf)
        self._of_booking = {each.for_job: each for each in self.all if each.for_job}
        self._places = {
            each: frozenset(each.gpus or filter(each.is_on, [each.node] if each.node else nodes))
            for each in self.all
            if not self.is_in_force(each)
        }
        self._upcoming, self._timers, self._due, self._jobs_due = list(self._places), [], {}, {}
        ahead = list(accumulate(self._places.values(), lambda before, more: before | more))
        self._first_places = [frozenset(), *ahead]
        first = (ahead[count - 1] for count in _FIRST_AVOIDED if count < len(ahead))
        # Where no node is without a window, a job can still keep off the cards that are taken.
        cards = frozenset(uuid for each in self._places for uuid in each.gpus)
        self._allocations.best_avoided = list(
            filter(None, dict.fromkeys([*ahead[-1:], *first, cards]))
        )

    def note_new_node(self) -> None:
        """Has a window of every node worked out anew: once, however many nodes join together."""
        if any(each.node is None for each in self._places):
            self._next_edge = self.now

    def is_in_force(self, blackout: Blackout) -> bool:
        """Whether the blackout has closed its nodes or cards. A booking's never does."""
        return blackout.starts <= self.now and not blackout.for_job

    def has_edge_by(self, now: float) -> bool:
        return self._next_edge <= now

    @property
    def marks_jobs(self) -> bool:
        """Whether any blackout is of the kind that is written into waiting jobs' requests."""
        return bool(self._places)

    def next_change(self) -> float:
        while self._timers and self._timers[0] not in self._jobs_due:
            heapq.heappop(self._timers)
        return min(self._next_edge, self._timers[0] if self._timers else math.inf)

    def take_due(self) -> list[str]:
        """Returns the jobs that must be marked again. Some may no longer wait."""
        due: list[str] = []
        while self._timers and self._timers[0] <= self.now:
            due += self._jobs_due.pop(heapq.heappop(self._timers), ())
        return due

    def cancel_timer(self, job_id: str) -> None:
        due = self._due.pop(job_id, math.inf)
        if job_id in (jobs := self._jobs_due.get(due, {})):
            del jobs[job_id]
            if not jobs:
                del self._jobs_due[due]

    def close(self, node: Node) -> Node:
        """Returns the node as the drains in force leave it. The one that ends last is named."""
        here = (each for each in self.all if self.is_in_force(each) and each.is_on(node.name))
        for each in sorted(here, key=lambda each: -each.ends):
            if not each.gpus:
                node = replace(node, closed=node.closed or each.what)
                continue
            devices = (
                replace(d, drained=d.drained or each.what) if d.uuid in each.gpus else d
                for d in node.devices
            )
            node = replace(node, devices=tuple(devices))
        return node

    def mark(self, job: SchedJob) -> SchedJob:
        """Returns a waiting job with the places that are off limits now, and sets its timer."""
        off_limits = frozenset[str]()
        if self._places and not job.in_cloud:
            if own := self._of_booking.get(job.id):
                off_limits = self._off_limits_to_booking(job, own)
            else:
                off_limits = self._first_places[count := self._count_in_the_way(job)]
                self._set_timer(job, count)
        return with_off_limits(job, off_limits)

    def in_the_way(self, job: SchedJob) -> list[Blackout]:
        """Returns the blackouts not yet in force that the job would run into, if it started."""
        if own := self._of_booking.get(job.id):  # it ends with its own, however late it starts
            return [each for each in self._upcoming if each is not own and each.overlaps(own)]
        return self._upcoming[: self._count_in_the_way(job)]

    def is_too_slow(self, victim: Allocation, claimant: SchedJob) -> bool:
        """Whether a blackout would bar the claimant from a victim's room before that is empty."""
        if not self._places or claimant.id in self._of_booking:
            return False
        empty_at = self.now + victim.job.grace
        return any(
            self.now < too_late_from(claimant, each) <= empty_at and _is_under(victim, each)
            for each in self._places
        )

    def interruption(self, job: SchedJob) -> Interruption | None:
        """Returns the first stop that a blackout requires of a running job."""
        allocation = self._allocations.by_job.get(job.id)
        if allocation is None:
            return None
        for each in self.all:
            if each.is_drain or each.for_job == job.id or not _is_under(allocation, each):
                continue
            if not runs_into(job, allocation.started_at, each):
                if not each.for_job:
                    return Interruption(each.starts, each, expected=False)
            elif not each.for_job or (job.preemptible and not self._fits_beside(allocation, each)):
                return Interruption(each.starts - job.grace, each, expected=True)
        return None

    def ahead_of(self, job_id: str) -> list[Blackout]:
        """Returns the windows and bookings on a running job's nodes and cards."""
        allocation = self._allocations.by_job.get(job_id)
        others = (each for each in self.all if not each.is_drain and each.for_job != job_id)
        return [each for each in others if allocation and _is_under(allocation, each)]

    def _fits_beside(self, allocation: Allocation, booking: Blackout) -> bool:
        """Whether bookings of parts of a card leave room for a job, after those with more right."""
        if booking.amount == UNIT:
            return False
        taken, victims = dict.fromkeys(booking.gpus, 0), set[str]()
        for each in self._of_booking.values():
            if each.starts <= booking.starts < each.ends:
                victims.update(each.victims)
                for uuid in taken.keys() & each.gpus:
                    taken[uuid] += each.amount

        def right_to_stay(a: Allocation) -> tuple[bool, bool, float, int]:
            return a.job.preemptible, a.job.id in victims, a.started_at, a.job.order

        here = self._allocations.running_on([booking.node or ""])
        for other in sorted(here, key=right_to_stay):
            grants = (grant for slot in other.placement for grant in slot.grants)
            after = {uuid: taken[uuid] + amount for uuid, amount in grants if uuid in taken}
            fits = all(amount <= UNIT for amount in after.values())
            if other is allocation:
                return fits
            stays = fits or not other.job.preemptible
            if stays and runs_into(other.job, other.started_at, booking):
                taken |= after
        return False

    def _off_limits_to_booking(self, job: SchedJob, own: Blackout) -> frozenset[str]:
        """Returns the places in a booking's way. Its own cards are not, if others book parts."""
        places = (
            self._places[each].difference(own.gpus if each.for_job else ())
            for each in self.in_the_way(job)
        )
        return frozenset[str]().union(*places)

    def _count_in_the_way(self, job: SchedJob) -> int:
        """Returns how many of the first blackouts a job that started now would run into."""
        return bisect_right(self._upcoming, self.now, key=lambda each: too_late_from(job, each))

    def _set_timer(self, job: SchedJob, in_the_way: int) -> None:
        self.cancel_timer(job.id)
        if in_the_way < len(self._upcoming):
            due = self._due[job.id] = too_late_from(job, self._upcoming[in_the_way])
            if due not in self._jobs_due:
                self._jobs_due[due] = {}
                heapq.heappush(self._timers, due)
                if len(self._timers) > 2 * len(self._jobs_due) + _MOST_STALE_TIMERS:
                    self._timers = sorted(self._jobs_due)
            self._jobs_due[due][job.id] = None


def with_off_limits(job: SchedJob, off_limits: frozenset[str]) -> SchedJob:
    if off_limits == job.request.off_limits:
        return job
    return replace(job, request=replace(job.request, off_limits=off_limits))


def runs_into(job: SchedJob, started_at: float, blackout: Blackout) -> bool:
    """Whether a job that started then could still be there when the blackout starts."""
    return started_at > blackout.starts - (job.max_runtime + job.grace)


def too_late_from(job: SchedJob, blackout: Blackout) -> float:
    """Returns from when a job may not start before the blackout.

    One without a time limit needs only its grace, since it can be stopped and queued again.
    """
    if job.time_limit is None and job.preemptible:
        return blackout.starts - job.least_grace  # at which it would be stopped at once
    last_start = blackout.starts - (job.max_runtime + job.least_grace)
    return min(math.nextafter(last_start, math.inf), blackout.starts)


def _is_under(allocation: Allocation, blackout: Blackout) -> bool:
    if blackout.gpus:
        return any(uuid in blackout.gpus for uuid in allocation.gpus)
    return any(map(blackout.is_on, allocation.by_node))
