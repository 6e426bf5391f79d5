"""Finds the jobs that await a job or a group."""

from collections.abc import Collection, Iterator

from dibs.model.job import JobRecord


class Dependents:
    """The jobs of a sweep that share an `awaits_list` are entered once, under that name."""

    def __init__(self, jobs: dict[str, JobRecord]) -> None:
        self._jobs = jobs
        # Ids of jobs and names of lists, by what they await. Some may await it no longer.
        self._entries: dict[str, dict[str, None]] = {}
        self._sharers: dict[str, dict[str, JobRecord]] = {}  # the unfinished jobs, by list

    def __contains__(self, awaited: object) -> bool:
        return awaited in self._entries

    def track(self, job: JobRecord) -> None:
        if job.ended or not job.awaits:
            self.forget(job)
            return
        if job.awaits_list not in self._sharers:
            for dependency in job.awaits:
                self._entries.setdefault(dependency.on, {})[job.awaits_list or job.id] = None
        if job.awaits_list:
            self._sharers.setdefault(job.awaits_list, {})[job.id] = job

    def forget(self, job: JobRecord) -> None:
        if job.awaits_list and (sharers := self._sharers.get(job.awaits_list)):
            sharers.pop(job.id, None)
            if not sharers:
                del self._sharers[job.awaits_list]

    def of(self, awaited: str) -> Iterator[Collection[JobRecord]]:
        """Yields the unfinished jobs that may await it, in sets whose `awaits` are the same."""
        for name in self._entries.get(awaited, ()):
            if sharers := self._sharers.get(name):
                yield sharers.values()
            # An edit may have given it a shared list since, under whose name it is then found.
            elif (job := self._jobs.get(name)) and not job.awaits_list:
                yield (job,)

    def prune(self, awaited: str) -> None:
        """Drops the entries of ended jobs, so that a group's next end need not pass them again."""
        entries = self._entries.get(awaited, {})
        for name in [n for n in entries if n not in self._sharers and n not in self._jobs]:
            del entries[name]

    def take(self, awaited: str) -> list[Collection[JobRecord]]:
        """Returns what `of` yields, and forgets that any job awaits it."""
        found = list(self.of(awaited))
        self._entries.pop(awaited, None)
        return found
