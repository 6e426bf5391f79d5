"""Refuses a change after which jobs would wait for themselves.

An edit can close such a circle. So can a retry, which takes on its group's dependents and its turn.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from dibs.control.jobs.staging import Overtaken
from dibs.control.state.bulk.changes import Unsettled
from dibs.control.state.bulk.steps import Steps, is_large, map_in_steps
from dibs.control.state.live import State
from dibs.control.state.prerequisites.namesakes import PlaceInLine, place_in_line_of
from dibs.control.state.view import StateView
from dibs.model.errors import Rejected
from dibs.model.job import Dependency, JobRecord
from dibs.model.text import quote

# What a job can wait for: a job or a group, by its id; all of a tuple of dependencies, by its
# identity, since a sweep's jobs share it; or all the namesakes ahead of a place.
_Awaited = str | int | PlaceInLine
# What a job that waits for nothing stands for in a search, so that it counts towards a step.
_NOTHING = ""
# A commit searches for at most this many steps, which take about 50 ms.
_STEPS_IN_COMMIT = 80


def check(state: StateView, *parts: Sequence[JobRecord]) -> Steps["CircleCheck"]:
    """Refuses trials, of one job or of some of one group's, that would close a circle."""
    circles = CircleCheck()
    for trials in parts:
        yield from map_in_steps(trials, circles.add)
    yield from circles.search(state)
    return circles


class CircleCheck:
    """A search of what jobs wait for, in which trials stand in for the jobs that are to change."""

    def __init__(self) -> None:
        self._group_id: str | None = None
        self._place: PlaceInLine | None = None  # of any trial, since they share owner and place
        # What the trials wait for: each of them, those of each name, and all of them.
        self._by_id: dict[str, tuple[_Awaited, ...]] = {}
        self._by_name: dict[str, dict[_Awaited, None]] = {}
        self._of_all: dict[_Awaited, None] = {}
        self._dependencies: dict[int, tuple[Dependency, ...]] = {}
        self._wait_changes: dict[str | int, int] = {}  # as they were when the search began
        self._reached: set[str | int] = set()  # the groups and owners whose changes could matter

    def add(self, trial: JobRecord) -> None:
        if self._place is None:
            self._group_id, self._place = trial.group_id, place_in_line_of(trial)
        self._by_id[trial.id] = own = self._awaited_by(trial)
        for each in own:
            self._of_all[each] = self._by_name.setdefault(trial.spec.name or "", {})[each] = None

    def search(self, state: StateView) -> Steps[None]:
        """Refuses if a circle can be reached from the trials. It goes depth first."""
        self._wait_changes, self._reached = dict(state.prerequisites.wait_changes), set()
        unsettled, looked_at = _unsettled(state), 0
        path: dict[_Awaited, None] = {}
        cleared: set[_Awaited] = {_NOTHING}
        branches = [iter(self._of_all)]
        while branches:
            if (awaited := next(branches[-1], None)) is None:
                branches.pop()
                if path:
                    cleared.add(path.popitem()[0])
            elif awaited in path:
                raise _refusal([*path, awaited], self._place)
            elif awaited not in cleared:
                path[awaited] = None
                branches.append(self._follow(state, awaited, unsettled))
            if is_large(looked_at := looked_at + 1):
                looked_at = 0
                yield

    def confirm(self, state: State, awaits: Iterable[Dependency]) -> None:
        """Refuses, in the turn that makes the change, what has become a circle since the search.

        `awaits` are the dependencies that the change gives the jobs, as those now stand.
        It raises Overtaken if that would take a long search, which must be made between turns.
        """
        lists = (self._dependencies[each] for each in self._of_all if isinstance(each, int))
        if not {each for own in lists for each in own}.issuperset(awaits):
            raise Overtaken("what it is to follow")
        changes = state.prerequisites.wait_changes
        if any(changes[key] != self._wait_changes.get(key, 0) for key in self._reached):
            for _ in islice(self.search(state), _STEPS_IN_COMMIT, None):
                raise Overtaken("what it is to wait for")
        if self._place and self._of_all:  # jobs that wait for nothing are in no circle
            changes[self._place.owner_id] += 1
            if self._group_id:
                changes[self._group_id] += 1

    def _awaited_by(self, job: JobRecord) -> tuple[_Awaited, ...]:
        """Returns what a job waits for. A running one counts, since it may be queued again."""
        namesakes = (place_in_line_of(job),) if job.spec.one_at_a_time else ()
        if not job.awaits:
            return namesakes
        self._dependencies[id(job.awaits)] = job.awaits
        return id(job.awaits), *namesakes

    def _follow(
        self, state: StateView, awaited: _Awaited, unsettled: Mapping[str | int, int]
    ) -> Iterator[_Awaited]:
        """Yields what must end before something that is awaited can."""
        if isinstance(awaited, int):
            yield from (each.on for each in self._dependencies[awaited])
        elif isinstance(awaited, PlaceInLine):
            _require_settled(unsettled, awaited.owner_id)
            self._reached.add(awaited.owner_id)
            yield from self._ahead_of(state, awaited)
        elif awaited in self._by_id:
            yield from self._by_id[awaited]
        elif job := state.jobs.get(awaited):
            _require_settled(unsettled, job.group_id)
            self._reached.add(job.group_id or job.user_id)
            yield from self._awaited_by(job)
        else:
            _require_settled(unsettled, awaited)
            self._reached.add(awaited)
            if awaited == self._group_id:
                yield from self._of_all
            yield from self._of_others(state, state.unfinished_ids(awaited))

    def _ahead_of(self, state: StateView, position: PlaceInLine) -> Iterator[_Awaited]:
        own = self._place
        if own and own.owner_id == position.owner_id and own.place < position.place:
            yield from self._by_name.get(position.name, ())
        if found := state.prerequisites.namesakes.just_ahead(position):
            earlier, job_ids = found
            yield from self._of_others(state, job_ids)
            yield earlier

    def _of_others(self, state: StateView, job_ids: Iterable[str]) -> Iterator[_Awaited]:
        """Yields what those of the jobs wait for that no trial stands in for."""
        for job in map(state.jobs.get, list(job_ids)):  # some may end between two steps
            if job and (job.awaits or job.spec.one_at_a_time) and job.id not in self._by_id:
                yield from self._awaited_by(job)
            else:
                yield _NOTHING


def _unsettled(state: StateView) -> dict[str | int, int]:
    """Returns the changes that may yet make jobs wait, by their group and by its owner."""
    found: dict[str | int, int] = {}
    for group_id, change_id in state.bulk.changing_waits().items():
        found[group_id] = change_id
        if member := next(iter(state.unfinished_ids(group_id)), None):
            found[state.jobs[member].user_id] = change_id
    return found


def _require_settled(unsettled: Mapping[str | int, int], key: str | int | None) -> None:
    if key is not None and key in unsettled:
        raise Unsettled(unsettled[key])


def _refusal(path: list[_Awaited], own: PlaceInLine | None) -> Rejected:
    """Returns the refusal for a path from a trial into a circle. It shows nobody else's names."""
    first, second, *rest = path
    if isinstance(first, PlaceInLine):
        wish = f"take its turn among the jobs named {quote(first.name)}"
    elif own and rest and isinstance(rest[0], PlaceInLine) and rest[0].owner_id == own.owner_id:
        wish = f"follow {second}, which waits for the earlier jobs named {quote(rest[0].name)}"
    else:
        wish = f"follow {second}"
    return Rejected(f"it cannot {wish}: each would wait for the other")
