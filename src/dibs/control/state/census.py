"""Sorts the committed jobs into kinds, so that counting them need not go through the backlog."""

from collections.abc import Iterable, Mapping
from itertools import chain

from msgspec import Struct

from dibs.control.state.bulk.tallies import GroupTallies
from dibs.model.group import GroupRecord
from dibs.model.job import JobFilter, JobRecord
from dibs.model.resources import Target
from dibs.model.states import ENDED, Status
from dibs.model.transaction import Changes
from dibs.store import Store

_MOST_MEMOS = 256


class JobKind(Struct, frozen=True, gc=False):
    """What unfinished jobs share if every count and every listing treats them alike."""

    user_id: int
    user: str
    team: str | None
    group_id: str | None
    queue: str
    target: Target
    status: Status
    held: bool


class GroupMemo:
    """Room for a group as it was read. It is current until a job is added, fails or goes."""

    group: GroupRecord | None = None


class SettledPast:
    """Stands for the stored ends. It is current until one changes, or is added before `until`."""

    until = 0.0


_Members = dict[str, JobRecord]


class JobCensus:
    def __init__(self, unfinished: Iterable[JobRecord], store: Store) -> None:
        self._store = store
        self._ended: dict[Status, int] | None = None  # counted when someone first asks
        self.kinds: dict[JobKind, _Members] = {}
        self._kinds_in_group: dict[str, dict[JobKind, _Members]] = {}
        self._kind_of: dict[str, JobKind] = {}
        self.tallies = GroupTallies(store, lambda job: self._kind_of.get(job.id, job).status)
        self._interned: dict[JobKind, JobKind] = {}
        self._memos: dict[str, GroupMemo] = {}
        self._past: SettledPast | None = None
        for job in unfinished:
            self._sort(job)

    def take(self, changes: Changes) -> None:
        """Takes note of what a turn is about to commit."""
        self.tallies.take(changes)
        if self._past and self._unsettles(changes, self._past.until):
            self._past = None
        for job in chain(changes.new_jobs.values(), changes.changed_jobs.values()):
            is_new = job.number in changes.new_jobs
            if self._ended and job.ended and (is_new or job.id in self._kind_of):
                self._ended[job.status] += 1
            if self._memos and (is_new or job.status in (Status.FAILED, Status.CANCELLED)):
                self._memos.pop(job.group_id or "", None)
            self._sort(job)
        if self._memos and not changes.erased_payloads.keys() <= changes.changed_jobs.keys():
            self._memos.clear()  # environments have expired, and only their jobs' numbers are known
        for job in changes.deleted_jobs:
            self._memos.pop(job.group_id or "", None)
        if self._ended and changes.deleted_jobs:
            deleted = {job.id: job for job in changes.deleted_jobs}
            # Two purges that overlap may both delete a job, which must be subtracted only once.
            with self._store.read() as reader:
                stored = reader.end_times(list(deleted))
            for job in deleted.values():
                self._ended[job.status] -= job.id in stored or job.number in changes.new_jobs

    def by_status(self) -> dict[Status, int]:
        """Counts all the jobs that are kept. Call it only between turns."""
        if self._ended is None:
            with self._store.read() as reader:
                stored = reader.count_by_status(JobFilter(statuses=ENDED))
            self._ended = {status: stored[status] for status in ENDED}
        return count_by_status(self.kinds) | self._ended

    def kind_of(self, job_id: str) -> JobKind | None:
        return self._kind_of.get(job_id)

    def kinds_in(self, group_id: str) -> Mapping[JobKind, _Members]:
        return self._kinds_in_group.get(group_id, {})

    def memo(self, group_id: str) -> GroupMemo:
        """Returns the group's current memo, which is an empty one if the last is out of date."""
        self._memos[group_id] = memo = self._memos.pop(group_id, None) or GroupMemo()
        if len(self._memos) > _MOST_MEMOS:
            del self._memos[next(iter(self._memos))]
        return memo

    def settle(self, until: float) -> SettledPast:
        """Returns the current past, which from now on reaches to this time of the wall clock."""
        self._past = past = self._past or SettledPast()
        past.until = max(past.until, until)
        return past

    def _unsettles(self, changes: Changes, until: float) -> bool:
        """Returns whether ended jobs go, change or are retried, or a job ends before `until`."""
        return (
            bool(changes.deleted_jobs)
            or any(job.retry_of for job in changes.new_jobs.values())
            or any(
                job.id not in self._kind_of and number not in changes.new_jobs
                for number, job in changes.changed_jobs.items()
            )
            or any(
                job.completed_at is not None and job.completed_at < until
                for job in changes.touched_jobs()
            )
        )

    def _sort(self, job: JobRecord) -> None:
        old, spec = self._kind_of.get(job.id), job.spec
        if job.ended:
            if old:
                self._remove(job.id, old)
            return
        whose = job.user_id, job.user, job.team, job.group_id
        kind = JobKind(*whose, spec.queue, spec.request.target, job.status, job.held)
        if old and old != kind:
            self._remove(job.id, old)
        self._kind_of[job.id] = kind = self._interned.setdefault(kind, kind)
        if (members := self.kinds.get(kind)) is None:
            members = self.kinds[kind] = {}
            if job.group_id:
                self._kinds_in_group.setdefault(job.group_id, {})[kind] = members
        members[job.id] = job

    def _remove(self, job_id: str, kind: JobKind) -> None:
        members = self.kinds[kind]
        del members[job_id], self._kind_of[job_id]
        if not members:
            del self.kinds[kind], self._interned[kind]
            if kind.group_id:
                del self._kinds_in_group[kind.group_id][kind]
                if not self._kinds_in_group[kind.group_id]:
                    del self._kinds_in_group[kind.group_id]


def count_by_status(kinds: Mapping[JobKind, Mapping[str, JobRecord]]) -> dict[Status, int]:
    counts = dict.fromkeys(Status, 0)
    for kind, members in kinds.items():
        counts[kind.status] += len(members)
    return counts
