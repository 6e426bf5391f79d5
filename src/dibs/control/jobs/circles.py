"""Refuses a change after which jobs would wait for themselves.

An edit can close such a circle. So can a retry, which takes on its group's dependents and its turn.
"""

from collections.abc import Iterable, Sequence

from dibs.control.state.bulk.changes import Unsettled
from dibs.control.state.prerequisites.namesakes import awaits_namesake
from dibs.control.state.view import StateView
from dibs.model.errors import Rejected
from dibs.model.job import Dependency, JobRecord


class CircleCheck:
    """Checks one job, or some of one group's, as they are about to be.

    They can be added in steps. It keeps one of those that are alike, so the check itself is quick.
    """

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._group_id: str | None = None
        self._by_name: dict[str | None, JobRecord] = {}
        self._takers: dict[str | None, JobRecord] = {}  # likewise, those that are `one_at_a_time`
        self._awaits: dict[int, tuple[Dependency, ...]] = {}  # by identity, since jobs share them

    def add(self, trial: JobRecord) -> None:
        self._ids.add(trial.id)
        self._group_id, self._by_name[trial.spec.name] = trial.group_id, trial
        self._awaits[id(trial.awaits)] = trial.awaits
        if trial.spec.one_at_a_time:
            self._takers[trial.spec.name] = trial

    def refuse_names(self, state: StateView) -> None:
        """Refuses the jobs' names, or `one_at_a_time`, if namesakes would wait for each other."""
        namesakes = state.prerequisites.earlier_namesakes(self._takers.values())
        awaits = [*map(Dependency, namesakes), *(d for own in self._awaits.values() for d in own)]
        # One of a group's jobs may follow another.
        self.refuse_following(state, [each for each in awaits if each.on not in self._ids])

    def refuse_following(self, state: StateView, awaits: Sequence[Dependency]) -> None:
        """Refuses `awaits` if any of those waits for one of the jobs, however indirectly."""
        seen = set[str]()
        for first in awaits:
            ahead = [first.on]
            while ahead:
                if (awaited := ahead.pop()) in seen:
                    continue
                job = state.jobs.get(awaited)
                if self._is_or_awaits_one(awaited, job):
                    raise Rejected(f"it cannot follow {first.on}: each would wait for the other")
                seen.add(awaited)
                ahead += self._worth_following(state.unfinished_in(awaited))
                if job:
                    if job.awaits_list not in seen:
                        seen.add(job.awaits_list or job.id)
                        ahead += (each.on for each in job.awaits)
                    ahead += state.prerequisites.earlier_namesakes([job])
        for change_id, edited in state.bulk.restating_dependencies().items():
            # What those are about to await may close a circle.
            if any(each in edited for each in seen):
                raise Unsettled(change_id)

    def _is_or_awaits_one(self, its_id: str, job: JobRecord | None) -> bool:
        """Whether a job or a group is among the jobs, or is a namesake that must wait for one."""
        if its_id in self._ids or its_id == self._group_id:
            return True
        namesake = job and self._by_name.get(job.spec.name)
        return bool(job and namesake and awaits_namesake(job, namesake))

    def _worth_following(self, members: list[JobRecord]) -> Iterable[str]:
        """Returns the ids of the members that can close a circle, with one for those alike."""
        return {
            (job.awaits_list or id(job.awaits), job.spec.one_at_a_time and job.spec.name): job.id
            for job in members
            if job.awaits or job.spec.one_at_a_time
        }.values()
