"""Questions about sweeps and arrays, and the listing in which each is one row."""

import time
from itertools import islice

from dibs.control.jobs.outcomes import group_result
from dibs.control.loop.runner import ControlLoop
from dibs.control.permissions import visibility_scope
from dibs.control.services.queries import Queries, check_page
from dibs.model.errors import NotFound
from dibs.model.group import GroupRecord, GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import User
from dibs.model.states import ENDED, Status
from dibs.store.reader import Reader


class GroupQueries:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries

    async def summary(self, group: GroupRef) -> GroupRecord:
        member = self._representative(group.id) or group.member
        return await self._queries.read(lambda reader: _summary(reader, group.id, member))

    async def wait(self, group: GroupRef, seconds: float) -> GroupRecord:
        """Returns the group once all of its jobs have ended, or when the time is up."""
        deadline = time.monotonic() + seconds
        while unfinished := self._loop.state.unfinished_ids(group.id):
            if (left := deadline - time.monotonic()) <= 0:
                break
            try:
                await self._queries.wait(next(iter(unfinished)), lambda _: False, left)
            except NotFound:  # it was purged, which ends it too
                continue
        if (found := await self.summary(group)).deleted == sum(found.counts.values()):
            raise NotFound(f"{group.id} was deleted")
        return found

    async def in_queue_order(self, caller: User, limit: int) -> list[JobRecord | GroupRecord]:
        """Lists unfinished jobs, then ended ones. A group is one row, where its first job is."""
        check_page(limit, 0)
        await self._queries.nudge_forecast()
        firsts: dict[str, JobRecord] = {}
        for job in self._queries.unfinished():
            if len(firsts) == limit:
                break
            key = job.group_id or job.id
            if key not in firsts and self._queries.may_see(caller, job):
                firsts[key] = self._representative(key) or job
        within = visibility_scope(caller, self._loop.state.settings)

        def complete(reader: Reader) -> list[JobRecord | GroupRecord]:
            below = None
            while len(firsts) < limit:
                seen = frozenset(job.group_id for job in firsts.values() if job.group_id)
                wanted = JobFilter(
                    statuses=ENDED, within=within, outside_groups=seen, number_below=below
                )
                page = reader.jobs(wanted, limit)
                for job in page:
                    firsts.setdefault(job.group_id or job.id, job)
                if len(page) < limit:
                    break
                below = page[-1].number
            return [
                _summary(reader, job.group_id, job) if job.group_id else job
                for job in islice(firsts.values(), limit)
            ]

        return await self._queries.read(complete)

    def _representative(self, group_id: str) -> JobRecord | None:
        """Returns the job that stands for a group: the first that waits, or else one that runs."""
        state, found = self._loop.state, None
        for job_id in state.unfinished_ids(group_id):
            if (found := state.jobs[job_id]).status is not Status.RUNNING:
                break
        return found


def _summary(reader: Reader, group_id: str, member: JobRecord) -> GroupRecord:
    result = group_result(reader, group_id)
    return GroupRecord(group_id, member, result.counts, result.deleted)
