"""The order among one user's unfinished jobs of the same name, which `one_at_a_time` goes by.

The jobs of a group take their turn together, since `max_parallel` says how many of those may run.
It is the order of submission, which no move in the queue changes: a job that was put behind a
namesake that follows it would never start.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter

from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.text import quote

_Name = tuple[int, str]  # with its owner's id
_Place = tuple[int, str]  # the number and the id of a job, or of its group
_place_in_line = attrgetter("place")


class _Turn:
    """The jobs that share a place in the line of a name: one job, or those of a group."""

    __slots__ = ("job_ids", "name", "place")

    def __init__(self, name: _Name, place: _Place) -> None:
        self.name, self.place = name, place
        self.job_ids: dict[str, None] = {}


class Namesakes:
    """It keeps a line for every name, since making them for a first `one_at_a_time` job is slow."""

    def __init__(self, jobs: Mapping[str, JobRecord], running: Callable[[], Iterable[str]]) -> None:
        self._jobs, self._running = jobs, running
        self._takers: set[str] = set()  # the unfinished jobs that are `one_at_a_time`
        self._lines: dict[_Name, list[_Turn]] = {}
        self._turn_of: dict[str, _Turn] = {}
        self._due: dict[_Turn, None] = {}

    @property
    def any_takes_turns(self) -> bool:
        """Whether any unfinished job is `one_at_a_time`."""
        return bool(self._takers)

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns False if it must wait for a namesake."""
        takes_turns = job.spec.one_at_a_time and not job.ended
        (self._takers.add if takes_turns else self._takers.discard)(job.id)
        self._move(job)
        if job.spec.one_at_a_time and job.attempts:
            line = self._lines.get(_name_of(job))
            if line and line[0].place != _place_of(job):
                self._due[line[0]] = None  # it ran out of turn, and may have stopped
        return not takes_turns or self._ahead_of(job) is None

    def take_due(self) -> list[str]:
        """Returns the jobs that may have gained or lost their turn."""
        due, self._due = self._due, {}
        if not self._takers:
            return []
        return [job_id for turn in due for job_id in turn.job_ids if job_id in self._takers]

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
        line = self._lines.get(_name_of(job), [])
        for nth in reversed(range(bisect_left(line, _place_of(job), key=_place_in_line))):
            yield line[nth].place[1]
            if next(iter(line[nth].job_ids)) in self._takers:
                return

    def _ahead_of(self, job: JobRecord) -> str | None:
        """Returns the namesake just before a job, or else a later one that has the turn."""
        if earlier := next(self.earlier(job), None):
            return earlier
        # An edit or a group's retry can put a job ahead of one that has started.
        name, own = _name_of(job), _place_of(job)
        running = (self._turn_of[each] for each in self._running() if each in self._takers)
        return next((t.place[1] for t in running if t.name == name and t.place != own), None)

    def _move(self, job: JobRecord) -> None:
        """Puts a job where it now belongs, which is nowhere if it has ended or has no name."""
        belongs = job.spec.name and not job.ended
        if turn := self._turn_of.get(job.id):
            if belongs and turn.name[1] == job.spec.name:
                return
            self._leave(job.id)
        if belongs:
            self._enter(job.id, _name_of(job), _place_of(job))

    def _enter(self, job_id: str, name: _Name, place: _Place) -> None:
        line = self._lines.setdefault(name, [])
        nth = bisect_left(line, place, key=_place_in_line)
        if nth == len(line) or line[nth].place != place:
            if line and nth == 0:
                self._due[line[0]] = None
            line.insert(nth, _Turn(name, place))
        self._turn_of[job_id] = line[nth]
        line[nth].job_ids[job_id] = None

    def _leave(self, job_id: str) -> None:
        turn = self._turn_of.pop(job_id)
        del turn.job_ids[job_id]
        if turn.job_ids:
            return
        line = self._lines[turn.name]
        del line[nth := bisect_left(line, turn.place, key=_place_in_line)]
        if not line:
            del self._lines[turn.name]
        elif nth == 0:
            self._due[line[0]] = None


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
