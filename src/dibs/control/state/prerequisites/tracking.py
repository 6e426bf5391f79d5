"""Tracks what each pending job still awaits: other jobs, a time, `max_parallel`.

A job that lacks a prerequisite is in the backlog as a held job is, and earns no boost.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Protocol

from msgspec import Struct
from sortedcontainers import SortedList, SortedSet

from dibs.control.state.clock import Clock
from dibs.control.state.prerequisites.dependents import Dependents
from dibs.control.state.prerequisites.namesakes import Namesakes
from dibs.model.job import GROUP_PREFIX, JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.start_times import Moment, Window
from dibs.model.states import Status
from dibs.model.text import listing, plural

# The wall clock is read at least this often, in case it jumps or the machine sleeps.
_LONGEST_SLEEP_SECONDS = 30.0
_MOST_BLOCKERS = 5
_LineKey = tuple[int, int, str]  # minus the priority, the order, the id


class MemberIds(Protocol):
    """Ids of jobs, oldest first."""

    def __len__(self) -> int: ...
    def __contains__(self, job_id: object, /) -> bool: ...
    def __iter__(self) -> Iterator[str]: ...
    def __reversed__(self) -> Iterator[str]: ...


class Prerequisites:
    def __init__(self, clock: Clock, namesakes: Namesakes, dependents: Dependents) -> None:
        self.calendar, self.groups, self.namesakes = Calendar(clock), GroupTracker(), namesakes
        self.dependents = dependents
        self.newly_ended: list[JobRecord] = []  # whose dependents have yet to be dealt with
        # How many edits and retries have changed whom jobs wait for, by group and by owner.
        self.wait_changes: Counter[str | int] = Counter()

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns True if it is pending and awaits nothing."""
        if job.ended and (job.id in self.dependents or job.group_id in self.dependents):
            self.newly_ended.append(job)
        if job.awaits or job.awaits_list:
            self.dependents.track(job)
        on_time, has_turn = self.calendar.track(job), self.namesakes.track(job)
        ready = job.status is Status.PENDING and not job.held and not job.awaits
        ready = ready and on_time and has_turn
        return self.groups.track(job, ready) if job.group_id else ready

    def is_awaited(self, job: JobRecord, jobs: Mapping[str, JobRecord]) -> bool:
        """Whether the job's completion could free or end another, apart from `max_parallel`."""
        if job.id in self.dependents or (job.spec.name and self.namesakes.any_takes_turns):
            return True
        if not job.group_id or job.group_id not in self.dependents:
            return False
        # A group does not end while its newest job waits, and that one counts as awaited.
        newest = jobs[next(reversed(self.groups.unfinished(job.group_id)))]
        return newest is job or newest.status is Status.RUNNING

    def withdraw(self, job: JobRecord) -> None:
        self.calendar.forget(job)
        self.dependents.forget(job)
        if job.group_id:
            self.groups.track(job, ready=False)

    def blocker(self, job: JobRecord) -> Reason | None:
        """Returns the first prerequisite that the job lacks, as a reason, if it lacks any."""
        other_jobs = _dependency_blocker(job) or self.namesakes.blocker(job)
        return other_jobs or self.calendar.blocker(job) or self.groups.blocker(job)


def _dependency_blocker(job: JobRecord) -> Reason | None:
    if not job.awaits:
        return None
    wanted: dict[str, list[str]] = {"complete": [], "end": [], "fail": []}
    for each in job.awaits:
        verb = "fail" if each.failure else "end" if each.any_end else "complete"
        if not each.on.startswith(GROUP_PREFIX):
            wanted[verb].append(each.on)
        elif each.failure:
            wanted["end"].append(f"every job of {each.on}")
            wanted["fail"].append("one of them")
        else:
            wanted[verb].append(f"every job of {each.on}")
    clauses = (f"{listing(names)} must {verb}" for verb, names in wanted.items() if names)
    blockers = tuple(dependency.on for dependency in job.awaits)
    return Reason(ReasonCode.DEPENDENCY, f"{', and '.join(clauses)} first", blockers=blockers)


class _Phase(Struct):
    """A stretch of time through which a window stays open, or closed."""

    is_open: bool
    since: float
    until: float
    job_ids: dict[str, None]


class Calendar:
    """The jobs that wait for a start time or a window. Only these follow the wall clock."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarms: SortedSet[tuple[float, str]] = SortedSet()
        self._phases: dict[Window, _Phase] = {}

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns False if it must wait for its time."""
        not_before, window = job.spec.not_before, job.spec.window
        if not (not_before or window):
            return True
        self.forget(job)
        if job.status is not Status.PENDING:
            return True
        if not_before and not_before.at > self._clock.wall():
            self._alarms.add((not_before.at, job.id))
            return False
        if window is None:
            return True
        if window not in self._phases:
            self._phases[window] = self._phase_now(window, {})
        self._phases[window].job_ids[job.id] = None
        return self._phases[window].is_open

    def forget(self, job: JobRecord) -> None:
        if not_before := job.spec.not_before:
            self._alarms.discard((not_before.at, job.id))
        if (window := job.spec.window) and (phase := self._phases.get(window)):
            phase.job_ids.pop(job.id, None)
            if not phase.job_ids:
                del self._phases[window]

    def take_due(self) -> list[str]:
        """Returns the jobs whose start time has come, or whose window has opened or closed."""
        wall, due = self._clock.wall(), list[str]()
        if self._alarms and self._alarms[0][0] <= wall:
            count = self._alarms.bisect_left((math.nextafter(wall, math.inf), ""))
            due += [job_id for _, job_id in self._alarms[:count]]
            # Deleting takes a step for each, so a sweep's alarms go by keeping the others.
            if count > len(self._alarms) // 2:
                self._alarms = SortedSet(self._alarms[count:])
            else:
                del self._alarms[:count]
        for window, phase in self._phases.items():
            if not phase.since <= wall < phase.until:
                self._phases[window] = self._phase_now(window, phase.job_ids)
                if self._phases[window].is_open != phase.is_open:
                    due += phase.job_ids
        return due

    def seconds_to_next(self) -> float | None:
        alarm = self._alarms[0][0] if self._alarms else math.inf
        soonest = min([alarm, *(phase.until for phase in self._phases.values())])
        if soonest == math.inf:
            return None
        return min(soonest - self._clock.wall(), _LONGEST_SLEEP_SECONDS)

    def blocker(self, job: JobRecord) -> Reason | None:
        not_before, window, wall = job.spec.not_before, job.spec.window, self._clock.wall()
        earliest = max(wall, not_before.at) if not_before else wall
        if window and not window.is_open(earliest):
            opens = Moment(window.next_change(earliest), window.zone)
            message = f"it may only start in its window of {window}, which opens on {opens}"
            return Reason(ReasonCode.WINDOW, message, {"earliest": opens.at})
        if earliest > wall:
            message = f"it may not start before {not_before}"
            return Reason(ReasonCode.NOT_BEFORE, message, {"earliest": earliest})
        return None

    def _phase_now(self, window: Window, job_ids: dict[str, None]) -> _Phase:
        wall = self._clock.wall()
        return _Phase(window.is_open(wall), wall, window.next_change(wall), job_ids)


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
    """Each group's unfinished jobs, and which of them `max_parallel` lets run or be scheduled."""

    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._to_review: set[str] = set()

    def unfinished(self, group_id: str) -> MemberIds:
        group = self._groups.get(group_id)
        return group.unfinished if group else {}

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

    def kept_back(self, group_id: str | None) -> Iterator[str] | None:
        """Returns the jobs that only the group's limit keeps back, in order; or None for none."""
        group = self._groups.get(group_id or "")
        return (key[2] for key in group.line) if group and group.line else None

    def is_at_limit(self, group_id: str, running: Collection[str]) -> bool:
        """Whether each end lets one more job through, and all that are let through are running."""
        group = self._groups[group_id]
        return len(group.active) == group.limit and all(job in running for job in group.active)

    def has_room_for(self, job: JobRecord) -> bool:
        group = self._groups.get(job.group_id or "")
        return group is None or len(group.active) - (job.id in group.active) < group.limit

    def set_limit(self, group_id: str, limit: int, running: Iterable[str]) -> None:
        """Sets a group's limit, and forgets where its waiting jobs stand."""
        if group := self._groups.get(group_id):
            group.limit, group.keys, group.line = limit, {}, SortedList()
            group.active = {each: group.active[each] for each in running if each in group.active}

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
