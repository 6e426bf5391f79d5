"""The unfinished jobs of each group, and which of them `max_parallel` lets through.

A job that is let through is running, or is offered to the scheduler.
"""

import math
from collections.abc import Callable, Collection
from itertools import islice

from sortedcontainers import SortedList

from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import plural

_MOST_BLOCKERS = 5

_LineKey = tuple[int, int, str]  # minus the priority, the order, the id


class _Group:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.unfinished: dict[str, None] = {}
        self.active: dict[str, int] = {}  # the priority of each job that has been let through
        self.least_priority = math.inf  # of any job that has ever been let through
        self.keys: dict[str, _LineKey] = {}
        self.line: SortedList[_LineKey] = SortedList()  # the jobs that only the limit keeps back

    def let_through(self, job_id: str, priority: int) -> None:
        self.active[job_id] = priority
        self.least_priority = min(self.least_priority, priority)

    def outranked(self, is_waiting: Callable[[str], bool]) -> str | None:
        """Returns an active job that has yet to start, if the next in line is more urgent."""
        if (wanted := -self.line[0][0]) <= self.least_priority:
            return None
        below = [job for job, own in self.active.items() if own < wanted and is_waiting(job)]
        return min(reversed(below), key=self.active.__getitem__, default=None)


class GroupTracker:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._to_review: set[str] = set()

    def unfinished(self, group_id: str) -> Collection[str]:
        group = self._groups.get(group_id)
        return group.unfinished if group else ()

    def track(self, job: JobRecord, ready: bool) -> bool:
        """Takes note of a change to a job. Returns True if it is ready and is let through."""
        assert job.group_id is not None
        assert job.spec.point is not None
        if (group := self._groups.get(job.group_id)) is None:
            group = self._groups[job.group_id] = _Group(job.spec.point.max_parallel or math.inf)
        group.unfinished[job.id] = None
        if key := group.keys.pop(job.id, None):
            group.line.remove(key)
        has_room = len(group.active) < group.limit and not group.line
        # A job that is queued again keeps its place, unless the limit was lowered while it ran.
        keeps_place = job.id in group.active and len(group.active) <= group.limit
        if job.status is Status.RUNNING or (ready and (has_room or keeps_place)):
            if group.line:  # a job in line may be more urgent
                self._to_review.add(job.group_id)
            group.let_through(job.id, job.effective_priority)
            return ready
        group.active.pop(job.id, None)
        self._to_review.add(job.group_id)
        if ready:
            group.keys[job.id] = -job.effective_priority, job.order, job.id
            group.line.add(group.keys[job.id])
        elif job.ended:
            del group.unfinished[job.id]
            if not group.unfinished:
                del self._groups[job.group_id]
        return False

    def has_room_for(self, job: JobRecord) -> bool:
        group = self._groups.get(job.group_id or "")
        return group is None or len(group.active) - (job.id in group.active) < group.limit

    def set_limit(self, group_id: str, limit: int) -> None:
        if group := self._groups.get(group_id):
            group.limit = limit
            self._to_review.add(group_id)

    def take_due(self, is_waiting: Callable[[str], bool]) -> list[str]:
        """Returns the jobs that are let through now, and those that give way to them."""
        due = []
        while self._to_review:
            group = self._groups.get(self._to_review.pop())
            while group and group.line and len(group.active) <= group.limit:
                if len(group.active) == group.limit:
                    if (giving_way := group.outranked(is_waiting)) is None:
                        break
                    del group.active[giving_way]
                    due.append(giving_way)
                minus_priority, _, job_id = group.line.pop(0)
                del group.keys[job_id]
                group.let_through(job_id, -minus_priority)
                due.append(job_id)
        return due

    def blocker(self, job: JobRecord) -> Reason | None:
        group = self._groups.get(job.group_id or "")
        if group is None or job.id not in group.keys:
            return None
        return Reason(
            ReasonCode.MAX_PARALLEL,
            f"its group, {job.group_id}, runs at most {plural(int(group.limit), 'job')} at a time",
            {"max_parallel": group.limit},
            tuple(islice(group.active, _MOST_BLOCKERS)),
        )
