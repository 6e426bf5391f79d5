"""Counts a group's jobs by status, without reading a large one from the store each time."""

from collections import Counter
from collections.abc import Callable

from dibs.control.state.bulk.steps import is_large
from dibs.model.job import JobRecord
from dibs.model.states import Status
from dibs.model.transaction import Changes
from dibs.store import Store, history


class GroupTallies:
    """Deleted jobs count too, and a retry stands in for its job."""

    def __init__(self, store: Store, committed_status: Callable[[JobRecord], Status]) -> None:
        self._store, self._committed_status = store, committed_status
        self._committed: dict[str, Counter[Status]] = {}  # of large groups

    def start(self, group_id: str) -> None:
        """Keeps count of a large group that has no jobs yet."""
        self._committed[group_id] = Counter()

    def count(self, group_id: str, changes: Changes) -> Counter[Status]:
        """Returns the counts as they will be once the changes are committed."""
        if (stored := self._committed.get(group_id)) is None:
            with self._store.read() as reader:
                stored = Counter(history.count_latest(reader, group_id))
            if is_large(stored.total()):
                self._committed[group_id] = stored
        self._add(counts := stored.copy(), group_id, changes)
        return +counts

    def take(self, changes: Changes) -> None:
        """Takes note of what a turn is about to commit."""
        if self._committed:
            for job_group in {job.group_id for job in changes.touched_jobs()}:
                if job_group in self._committed:
                    self._add(self._committed[job_group], job_group, changes)

    def _add(self, counts: Counter[Status], group_id: str, changes: Changes) -> None:
        now, replaced = {}, []
        for job in changes.touched_jobs():
            if job.group_id == group_id:
                now[job.id] = job.status
                counts[job.status] += 1
                if job.number not in changes.new_jobs:
                    counts[self._committed_status(job)] -= 1
                elif job.retry_of:
                    replaced.append(job.retry_of)
        if replaced:
            with self._store.read() as reader:
                now = history.statuses(reader, replaced) | now
            counts.subtract(now[job_id] for job_id in replaced if job_id in now)
