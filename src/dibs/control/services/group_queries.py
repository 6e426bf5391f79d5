"""Questions about sweeps and arrays, and the listing in which each is one row."""

import time

from msgspec.structs import replace

from dibs.control.jobs.outcomes import group_result
from dibs.control.loop.runner import ControlLoop
from dibs.control.permissions import visibility_scope
from dibs.control.services.queries import Queries, check_page
from dibs.control.state.census import count_by_status
from dibs.model.errors import NotFound
from dibs.model.failure_causes import by_cause
from dibs.model.group import GroupRecord, GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import User
from dibs.model.states import ENDED, Status
from dibs.store import history
from dibs.store.reader import Reader
from dibs.store.selection import newest_folded
from dibs.store.sweep_rows import error_lines, have_environments


class GroupQueries:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries

    async def summary(self, group: GroupRef) -> GroupRecord:
        """Returns a group with its counts. They are read again only after a setback or a retry."""
        memo = self._loop.state.census.memo(group.id)
        if memo.group is None:
            memo.group = await self._queries.read(lambda reader: _read_group(reader, group))
        census = self._loop.state.census
        kinds, counts = census.kinds_in(group.id), memo.group.counts
        if census.memo(group.id) is memo:
            # Since it was read, jobs have only moved between waiting and running, or completed.
            setbacks = {status: counts[status] for status in (Status.FAILED, Status.CANCELLED)}
            size, counts = sum(counts.values()), count_by_status(kinds) | setbacks
            counts[Status.COMPLETED] = size - sum(counts.values())
        held = sum(len(jobs) for kind, jobs in kinds.items() if kind.held)
        member = self._representative(group.id) or self._as_it_ended(group.member)
        return replace(memo.group, member=member, counts=counts, held=held)

    async def wait(self, group: GroupRef, seconds: float) -> GroupRecord:
        """Returns the group once all of its jobs have ended, or when the time is up."""
        deadline = time.monotonic() + seconds
        while not self._loop.state.has_ended(group.id):
            # Its newest job tends to end last, so the others' ends wake nobody.
            newest = next(reversed(self._loop.state.unfinished_ids(group.id)), None)
            if newest is None:
                await self._loop.await_admitted(lambda admission: admission.group_id == group.id)
            elif not await self._queries.await_end(newest, deadline):
                break
        if (found := await self.summary(group)).deleted == sum(found.counts.values()):
            raise NotFound(f"{group.id} was deleted")
        return found

    async def in_queue_order(self, caller: User, limit: int) -> list[JobRecord | GroupRecord]:
        """Lists unfinished jobs, then ended ones. A group is one row, where its first job is."""
        check_page(limit, 0)
        await self._queries.nudge_forecast()
        live = await self._queries.unfinished(caller, lambda _: True, limit, folded=True)
        firsts = {job.group_id or job.id: job for job in live}
        within = visibility_scope(caller, self._loop.state.settings)
        shown = {job.group_id for job in live if job.group_id}
        ended, room = JobFilter(statuses=ENDED, within=within), limit - len(live)
        more = await self._queries.read(lambda reader: newest_folded(reader, ended, shown, room))
        for job in more:
            firsts.setdefault(job.group_id or job.id, job)
        return [
            await self.summary(GroupRef(job.group_id, job)) if job.group_id else job
            for job in firsts.values()
        ]

    def _representative(self, group_id: str) -> JobRecord | None:
        """Returns the job that stands for a group that has unfinished ones.

        That is the first that waits and is not held, or else the first that is, or one that runs.
        """
        state = self._loop.state
        if not (kinds := state.census.kinds_in(group_id)):
            return None
        best = min((kind.status is Status.RUNNING, kind.held) for kind in kinds)
        ids = state.unfinished_ids(group_id)
        jobs = map(state.jobs.__getitem__, reversed(ids) if best[0] else ids)
        return next(job for job in jobs if (job.status is Status.RUNNING, job.held) == best)

    def _as_it_ended(self, member: JobRecord) -> JobRecord:
        """Returns a job of a group that has ended, which may have been read before that."""
        return member if member.ended else self._loop.state.find(member.id) or member


def _read_group(reader: Reader, group: GroupRef) -> GroupRecord:
    result = group_result(reader, group.id)
    retried = history.count_retried(reader, group.id)
    causes = by_cause(error_lines(reader, group.id)) if result.counts[Status.FAILED] else []
    setback = Status.FAILED if result.counts[Status.FAILED] else Status.CANCELLED
    is_whole = bool(result.counts[setback]) and have_environments(reader, group.id, setback)
    counts, deleted = result.counts, result.deleted
    return GroupRecord(group.id, group.member, counts, deleted, 0, retried, causes, is_whole)
