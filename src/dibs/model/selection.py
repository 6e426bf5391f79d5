"""A choice of jobs by their numbers, owners, names and ends."""

from msgspec import Struct

from dibs.model.job import JobRecord
from dibs.model.job_numbers import Numbered


class JobSelection(Struct, frozen=True, kw_only=True):
    """Which jobs are meant. An empty set narrows nothing."""

    numbers: frozenset[Numbered] = frozenset()  # of jobs, of groups, or of an array's jobs
    user_ids: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()
    ended_since: float | None = None  # None leaves out every job that has ended
    after: int = 0  # only jobs with a higher number

    def takes(self, job: JobRecord) -> bool:
        """Whether it selects this unfinished job."""
        aliases = (job.number, None), (job.group_number, None), (job.group_number, job.array_index)
        return (
            job.number > self.after
            and (not self.user_ids or job.user_id in self.user_ids)
            and (not self.names or job.spec.name in self.names)
            and (not self.numbers or not self.numbers.isdisjoint(aliases))
        )
