"""The unfinished jobs of each group, and which of them `max_parallel` lets through."""

import math
from collections.abc import Callable, Collection

from sortedcontainers import SortedList

from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import plural

_MOST_BLOCKERS = 5

_Turn = tuple[int, int, str]  # minus the priority, the order, the id


class _Group:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.unfinished: dict[str, None] = {}
        self.through: dict[str, int] = {}  # running, or in the scheduler's hands; with priorities
        self.least_priority = math.inf  # of any that has been let through
        self.turns: dict[str, _Turn] = {}
        self.line: SortedList[_Turn] = SortedList()

    def let_through(self, job_id: str, priority: int) -> None:
        self.through[job_id] = priority
        self.least_priority = min(self.least_priority, priority)

    def outranked(self, is_waiting: Callable[[str], bool]) -> str | None:
        """One that was let through but has yet to start, if the next in line is more urgent."""
        if (wanted := -self.line[0][0]) <= self.least_priority:
            return None
        below = [job for job, own in self.through.items() if own < wanted and is_waiting(job)]
        return min(reversed(below), key=self.through.__getitem__, default=None)


class Groups:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._to_review: set[str] = set()

    def unfinished(self, group_id: str) -> Collection[str]:
        group = self._groups.get(group_id)
        return group.unfinished if group else ()

    def track(self, job: JobRecord, ready: bool) -> bool:
        """True if it is ready, and its group lets it through."""
        assert job.group_id is not None
        assert job.spec.point is not None
        if (group := self._groups.get(job.group_id)) is None:
            group = self._groups[job.group_id] = _Group(job.spec.point.max_parallel or math.inf)
        group.unfinished[job.id] = None
        if turn := group.turns.pop(job.id, None):
            group.line.remove(turn)
        has_room = len(group.through) < group.limit and not group.line
        # One that is queued again keeps its place, unless the limit was lowered while it ran.
        keeps_place = job.id in group.through and len(group.through) <= group.limit
        if job.status is Status.RUNNING or (ready and (has_room or keeps_place)):
            if group.line:  # one of those may be more urgent
                self._to_review.add(job.group_id)
            group.let_through(job.id, job.effective_priority)
            return ready
        group.through.pop(job.id, None)
        self._to_review.add(job.group_id)
        if ready:
            group.turns[job.id] = -job.effective_priority, job.order, job.id
            group.line.add(group.turns[job.id])
        elif job.ended:
            del group.unfinished[job.id]
            if not group.unfinished:
                del self._groups[job.group_id]
        return False

    def has_room_for(self, job: JobRecord) -> bool:
        group = self._groups.get(job.group_id or "")
        return group is None or len(group.through) - (job.id in group.through) < group.limit

    def set_limit(self, group_id: str, limit: int) -> None:
        if group := self._groups.get(group_id):
            group.limit = limit
            self._to_review.add(group_id)

    def take_due(self, is_waiting: Callable[[str], bool]) -> list[str]:
        """The jobs that are let through now, and those that give way to them."""
        due = []
        while self._to_review:
            group = self._groups.get(self._to_review.pop())
            while group and group.line and len(group.through) <= group.limit:
                if len(group.through) == group.limit:
                    if (giving_way := group.outranked(is_waiting)) is None:
                        break
                    del group.through[giving_way]
                    due.append(giving_way)
                urgency, _, job_id = group.line.pop(0)
                del group.turns[job_id]
                group.let_through(job_id, -urgency)
                due.append(job_id)
        return due

    def lack(self, job: JobRecord) -> Reason | None:
        group = self._groups.get(job.group_id or "")
        if group is None or job.id not in group.turns:
            return None
        return Reason(
            ReasonCode.MAX_PARALLEL,
            f"its group, {job.group_id}, runs at most {plural(int(group.limit), 'job')} at a time",
            {"max_parallel": group.limit},
            tuple(job_id for job_id, _ in zip(group.through, range(_MOST_BLOCKERS), strict=False)),
        )
