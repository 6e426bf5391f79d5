"""The order among one user's unfinished jobs of the same name, which `one_at_a_time` goes by.

The jobs of a group take their turn together, since `max_parallel` says how many of those may run.
It is the order of submission, which no move in the queue changes: a job that was put behind a
namesake that follows it would never start.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping

from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.text import quote

_Name = tuple[int, str]  # with its owner's id
_Place = tuple[int, str]  # the number and the id of a job, or of its group


class Namesakes:
    """It keeps no lines, and so costs nothing, while no job is `one_at_a_time`."""

    def __init__(self, jobs: Mapping[str, JobRecord], running: Callable[[], Iterable[str]]) -> None:
        self._jobs, self._running = jobs, running
        self._takers: set[str] = set()  # the unfinished jobs that are `one_at_a_time`
        self._lines: dict[_Name, list[_Place]] = {}
        self._members: dict[tuple[_Name, _Place], dict[str, None]] = {}
        self._places: dict[str, tuple[_Name, _Place]] = {}
        self._due: dict[tuple[_Name, _Place], None] = {}

    @property
    def are_tracked(self) -> bool:
        """Whether any unfinished job is `one_at_a_time`."""
        return bool(self._takers)

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns False if it must wait for a namesake."""
        takes_turns = job.spec.one_at_a_time and not job.ended
        if not (takes_turns or self._takers):
            return True
        if not self._takers:
            for other in self._jobs.values():
                self._move(other)
        (self._takers.add if takes_turns else self._takers.discard)(job.id)
        self._move(job)
        line = self._lines.get(name := _name_of(job))
        if line and job.spec.one_at_a_time and job.attempts and line[0] != _place_of(job):
            self._due[name, line[0]] = None  # it ran out of turn, and may have stopped
        if not self._takers:
            self._lines, self._members, self._places, self._due = {}, {}, {}, {}
        return not takes_turns or self._ahead_of(job) is None

    def take_due(self) -> list[str]:
        """Returns the jobs that may have gained or lost their turn."""
        due, self._due = self._due, {}
        return [job for key in due for job in self._members.get(key, ()) if job in self._takers]

    def blocker(self, job: JobRecord) -> Reason | None:
        if not job.spec.one_at_a_time or (ahead := self._ahead_of(job)) is None:
            return None
        message = f"jobs named {quote(job.spec.name)} run one at a time, and {ahead} must end first"
        remedy = f"dibs edit {job.group_id or job.id} --side-by-side"
        is_queued = job.id in self._jobs
        return Reason(ReasonCode.DEPENDENCY, message, {}, (ahead,), remedy if is_queued else None)

    def earlier(self, job: JobRecord) -> Iterator[str]:
        """Yields the jobs and groups that a job waits for, back to one that waits for the rest."""
        if not job.spec.one_at_a_time:
            return
        name = _name_of(job)
        if self._takers:
            line = self._lines.get(name, [])
        else:  # the job is a dry run, or an edit that has yet to be made
            line = sorted({_place_of(j) for j in self._jobs.values() if _name_of(j) == name})
        for nth in reversed(range(bisect_left(line, _place_of(job)))):
            yield line[nth][1]
            if next(iter(self._members.get((name, line[nth]), ())), None) in self._takers:
                return

    def earlier_than_any(self, jobs: Iterable[JobRecord]) -> set[str]:
        """Returns the jobs and groups that some of these wait for, which are all of one group."""
        by_name = {job.spec.name: job for job in jobs if job.spec.one_at_a_time}
        if len(by_name) <= 1:
            return {each for job in by_name.values() for each in self.earlier(job)}
        # A search for each name might go through all jobs each time.
        one = next(iter(by_name.values()))
        others = (j for j in self._jobs.values() if j.group_id != one.group_id)
        places = {
            _place_of(j) for j in others if j.spec.name in by_name and j.user_id == one.user_id
        }
        return {place[1] for place in places if place < _place_of(one)}

    def _ahead_of(self, job: JobRecord) -> str | None:
        """Returns the namesake just before a job, or else a later one that has the turn."""
        if earlier := next(self.earlier(job), None):
            return earlier
        # An edit or a group's retry can put a job ahead of one that has started.
        name, own = _name_of(job), _place_of(job)
        running = (self._places[each] for each in self._running() if each in self._takers)
        return next((place[1] for named, place in running if named == name and place != own), None)

    def _move(self, job: JobRecord) -> None:
        """Puts a job where it now belongs, which is nowhere if it has ended or has no name."""
        now = (_name_of(job), _place_of(job)) if job.spec.name and not job.ended else None
        if (before := self._places.pop(job.id, None)) != now:
            if before:
                self._leave(job.id, *before)
            if now:
                self._enter(job.id, *now)
        if now:
            self._places[job.id] = now

    def _enter(self, job_id: str, name: _Name, place: _Place) -> None:
        if (name, place) not in self._members:
            line = self._lines.setdefault(name, [])
            if line and place < line[0]:
                self._due[name, line[0]] = None
            insort(line, place)
        self._members.setdefault((name, place), {})[job_id] = None

    def _leave(self, job_id: str, name: _Name, place: _Place) -> None:
        del self._members[name, place][job_id]
        if self._members[name, place]:
            return
        line = self._lines[name]
        del self._members[name, place], line[nth := bisect_left(line, place)]
        if not line:
            del self._lines[name]
        elif nth == 0:
            self._due[name, line[0]] = None


def awaits_namesake(job: JobRecord, other: JobRecord) -> bool:
    """Whether a job must wait for the other, which may be a trial of an edit or of a retry."""
    takes_turns = job.spec.one_at_a_time and _name_of(job) == _name_of(other)
    # A new job has a number below zero while it is checked, and will come last.
    return takes_turns and (0, "") < _place_of(other) < _place_of(job)


def _name_of(job: JobRecord) -> _Name:
    return job.user_id, job.spec.name or ""


def _place_of(job: JobRecord) -> _Place:
    if job.group_id and job.group_number:
        return job.group_number, job.group_id
    return job.number, job.id
