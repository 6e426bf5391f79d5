"""The order among one user's unfinished jobs of the same name, which `one_at_a_time` goes by."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Mapping

from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.text import quote

_Name = tuple[int, str]  # with its owner's id
_Place = tuple[int, str]  # a job's order, and its id


class Namesakes:
    """It keeps no lines, and so costs nothing, while no job is `one_at_a_time`."""

    def __init__(self, jobs: Mapping[str, JobRecord], running: Callable[[], Iterable[str]]) -> None:
        self._jobs, self._running = jobs, running
        self._takers: set[str] = set()  # the unfinished jobs that are `one_at_a_time`
        self._lines: dict[_Name, list[_Place]] = {}
        self._places: dict[str, tuple[_Name, _Place]] = {}
        self._due: dict[str, None] = {}

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns False if it must wait for a namesake."""
        takes_turns = job.spec.one_at_a_time and not job.ended
        if not (takes_turns or self._takers):
            return True
        if not self._takers:
            for other in self._jobs.values():
                self._enter(other)
        (self._takers.add if takes_turns else self._takers.discard)(job.id)
        self._leave(job.id)
        self._enter(job)
        self._due.pop(job.id, None)
        if not self._takers:
            self._lines, self._places, self._due = {}, {}, {}
        return not takes_turns or self._ahead_of(job) is None

    def take_due(self) -> list[str]:
        """Returns the jobs that may have gained or lost their turn."""
        due, self._due = self._due, {}
        return [job_id for job_id in due if job_id in self._takers]

    def blocker(self, job: JobRecord) -> Reason | None:
        if not job.spec.one_at_a_time or (ahead := self._ahead_of(job)) is None:
            return None
        message = f"jobs named {quote(job.spec.name)} run one at a time, and {ahead} must end first"
        remedy = f"dibs edit {job.id} --side-by-side" if job.id in self._jobs else None
        return Reason(ReasonCode.DEPENDENCY, message, blockers=(ahead,), remedy=remedy)

    def earlier(self, job: JobRecord) -> list[str]:
        """Returns the namesakes that a job waits for, back to one that waits for the rest."""
        if not job.spec.one_at_a_time:
            return []
        name, own = _name_of(job), (job.order, job.id)
        if self._takers:
            line = self._lines.get(name, [])
        else:  # the job is a dry run, or an edit that has yet to be made
            line = sorted((j.order, j.id) for j in self._jobs.values() if _name_of(j) == name)
        found = []
        for nth in reversed(range(bisect_left(line, own))):
            found.append(line[nth][1])
            if found[-1] in self._takers:
                break
        return found

    def _ahead_of(self, job: JobRecord) -> str | None:
        """Returns the namesake just before a job, or else a later one that has the turn."""
        if earlier := self.earlier(job):
            return earlier[0]
        name = _name_of(job)
        # An edit can put a job ahead of one that has started.
        later = (each for each in self._running() if each in self._takers and each != job.id)
        return next((each for each in later if self._places[each][0] == name), None)

    def _enter(self, job: JobRecord) -> None:
        if job.spec.name and not job.ended:
            name, place = self._places[job.id] = _name_of(job), (job.order, job.id)
            line = self._lines.setdefault(name, [])
            if line and place < line[0]:
                self._due[line[0][1]] = None
            insort(line, place)

    def _leave(self, job_id: str) -> None:
        if found := self._places.pop(job_id, None):
            name, place = found
            line = self._lines[name]
            del line[bisect_left(line, place)]
            if line:
                self._due[line[0][1]] = None
            else:
                del self._lines[name]


def _name_of(job: JobRecord) -> _Name:
    return job.user_id, job.spec.name or ""
