"""The order among one user's unfinished jobs of the same name, which `one_at_a_time` goes by.

The jobs of a group take their turn together, since `max_parallel` says how many of those may run.
It is the order of submission, which no move in the queue changes: a job that was put behind a
namesake that follows it would never start.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping
from operator import attrgetter

from msgspec import Struct

from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import quote

_Name = tuple[int, str]  # with its owner's id
_Place = tuple[int, str]  # the number and the id of a job, or of its group
_place_of_turn = attrgetter("place")


class PlaceInLine(Struct, frozen=True, gc=False):
    """Where a job stands among its namesakes."""

    owner_id: int
    name: str
    place: _Place


class _Turn:
    """The jobs that share a place in the line of a name: one job, or those of a group."""

    __slots__ = ("job_ids", "name", "place")

    def __init__(self, name: _Name, place: _Place) -> None:
        self.name, self.place = name, place
        self.job_ids: dict[str, None] = {}


class Namesakes:
    """Keeps a line for every name, since making them for a first `one_at_a_time` job is slow."""

    def __init__(self, jobs: Mapping[str, JobRecord]) -> None:
        self._jobs = jobs
        self._takers: set[str] = set()  # the unfinished jobs that are `one_at_a_time`
        self._lines: dict[_Name, list[_Turn]] = {}
        self._turn_of: dict[str, _Turn] = {}
        # The takers that run: the turn of each, and how many each turn of a name has.
        self._runs_in: dict[str, _Turn] = {}
        self._running: dict[_Name, Counter[_Turn]] = {}
        self._due: dict[_Turn, None] = {}

    @property
    def any_takes_turns(self) -> bool:
        """Whether any unfinished job is `one_at_a_time`."""
        return bool(self._takers)

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns False if it must wait for a namesake."""
        takes_turns = job.spec.one_at_a_time and not job.ended
        self._move(job)
        if not (takes_turns or job.id in self._takers):
            return True
        (self._takers.add if takes_turns else self._takers.discard)(job.id)
        runs = takes_turns and job.status is Status.RUNNING
        self._note_run(job.id, self._turn_of.get(job.id) if runs else None)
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
        is_later = self._turn_before(_name_of(job), _place_of(job)) is None
        what = f"what runs of {ahead}" if is_later and ahead not in self._jobs else ahead
        message = f"jobs named {quote(job.spec.name)} run one at a time, and {what} must end first"
        remedy = f"dibs edit {job.group_id or job.id} --side-by-side"
        is_queued = job.id in self._jobs
        return Reason(ReasonCode.DEPENDENCY, message, {}, (ahead,), remedy if is_queued else None)

    def just_ahead(self, position: PlaceInLine) -> tuple[PlaceInLine, Collection[str]] | None:
        """Returns the place and the ids of the namesakes whose turn is the one before."""
        turn = self._turn_before((position.owner_id, position.name), position.place)
        return (PlaceInLine(*turn.name, turn.place), turn.job_ids) if turn else None

    def _turn_before(self, name: _Name, place: _Place) -> _Turn | None:
        line = self._lines.get(name, [])
        return line[nth - 1] if (nth := bisect_left(line, place, key=_place_of_turn)) else None

    def _ahead_of(self, job: JobRecord) -> str | None:
        """Returns the namesake just before a job, or else a later one that has the turn."""
        name, own = _name_of(job), _place_of(job)
        if earlier := self._turn_before(name, own):
            return earlier.place[1]
        # An edit or a group's retry can put a job ahead of one that has started.
        return next((t.place[1] for t in self._running.get(name, ()) if t.place != own), None)

    def _note_run(self, job_id: str, turn: _Turn | None) -> None:
        """Notes the turn in which a taker now runs, if any."""
        if (before := self._runs_in.get(job_id)) is turn:
            return
        if before:
            del self._runs_in[job_id]
            self._count_run(before, -1)
        if turn:
            self._runs_in[job_id] = turn
            self._count_run(turn, 1)

    def _count_run(self, turn: _Turn, more: int) -> None:
        running = self._running.setdefault(turn.name, Counter())
        ran_before = turn in running
        running[turn] += more
        if not running[turn]:
            del running[turn]
        if not running:
            del self._running[turn.name]
        # The first in line waits for as long as others run out of turn.
        line = self._lines.get(turn.name)
        if ran_before != (turn in running) and line and line[0] is not turn:
            self._due[line[0]] = None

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
        nth = bisect_left(line, place, key=_place_of_turn)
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
        del line[nth := bisect_left(line, turn.place, key=_place_of_turn)]
        if not line:
            del self._lines[turn.name]
        elif nth == 0:
            self._due[line[0]] = None


def awaits_namesake(job: JobRecord, other: JobRecord) -> bool:
    """Whether a job must wait for the other because of their name."""
    takes_turns = job.spec.one_at_a_time and _name_of(job) == _name_of(other)
    return takes_turns and _place_of(other) < _place_of(job)


def place_in_line_of(job: JobRecord) -> PlaceInLine:
    return PlaceInLine(*_name_of(job), _place_of(job))


def _name_of(job: JobRecord) -> _Name:
    return job.user_id, job.spec.name or ""


def _place_of(job: JobRecord) -> _Place:
    if job.group_id and job.group_number:
        return job.group_number, job.group_id
    return job.number, job.id
