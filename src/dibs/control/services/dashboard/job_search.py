"""Jobs that match a search: running, waiting in their order, then ended. A group is one row."""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.permissions import visibility_scope
from dibs.control.services.group_queries import GroupQueries
from dibs.control.services.queries import Queries, check_page
from dibs.control.state.census import JobKind
from dibs.model.errors import Invalid
from dibs.model.group import GroupRecord, GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import Level, User
from dibs.model.states import ENDED, UNFINISHED, Status
from dibs.model.summary import JobSummary
from dibs.model.units import parse_duration
from dibs.store import history
from dibs.store.dashboard import search as stored
from dibs.store.dashboard.search import JobSearch
from dibs.store.reader import Reader

_MOST_WORDS, _MOST_CHARACTERS = 200, 4096  # room for a command that is pasted in
_DEEPEST_ROW = 100_000
_IN_DIGEST = {Status.FAILED: 4, Status.COMPLETED: 8}


class Row(Struct, frozen=True):
    """One job, or one group. In a group's row, `job` is one of its jobs that match."""

    job: JobRecord
    group: GroupRecord | None = None
    retry: JobSummary | None = None  # the newest, of a job


class Listing(Struct, frozen=True):
    rows: list[Row]
    more: bool
    counts: dict[Status, int]  # of jobs that match but for their status


class Digest(Struct, frozen=True):
    """How jobs have ended lately: the counts, and the latest failures and completions."""

    counts: dict[Status, int]
    retried: int  # of the failed ones
    failures: list[Row]  # that nobody has retried
    completed: list[Row]


class Listings:
    def __init__(self, loop: ControlLoop, queries: Queries, groups: GroupQueries) -> None:
        self._loop, self._queries, self._groups = loop, queries, groups

    async def page(
        self, caller: User, wanted: JobFilter, text: str, since: str | None, limit: int, offset: int
    ) -> Listing:
        check_page(limit, offset)
        if offset > _DEEPEST_ROW:
            raise Invalid(f"a listing ends after {_DEEPEST_ROW:,} rows; narrow it instead")
        wanted = replace(wanted, statuses=wanted.statuses or frozenset(Status))
        search = self._search(caller, wanted, text, since)
        if replace(search.among, statuses=None) == JobFilter() and not (search.words or since):
            counts = self._loop.state.census.by_status()
        else:
            counts = await self._queries.read(lambda reader: stored.count_by_status(reader, search))
        # No query need look for a status that nothing has.
        present = frozenset(status for status in wanted.statuses or () if counts[status])
        # One row more than the page is fetched, to tell whether another page follows.
        live = await self._unfinished(caller, search, present & UNFINISHED, offset + limit + 1)
        room, skipped = offset + limit + 1 - len(live), max(0, offset - len(live))
        jobs = [*live[offset:], *await self._ended(search, present & ENDED, live, room, skipped)]
        return Listing(await self._rows(jobs[:limit], search), len(jobs) > limit, counts)

    async def digest(self, caller: User, user: str | None, since: str) -> Digest:
        search = self._search(caller, JobFilter(user=user), "", since)
        counts = await self._queries.read(lambda reader: stored.count_by_status(reader, search))

        async def last(status: Status, search: JobSearch) -> list[Row]:
            statuses = frozenset({status} if counts[status] else ())
            jobs = await self._ended(search, statuses, [], _IN_DIGEST[status], 0)
            return await self._rows(jobs, search)

        not_retried = replace(search, among=replace(search.among, latest=True))
        failures = await last(Status.FAILED, not_retried)
        left = await self._queries.read(lambda reader: stored.count_failed(reader, not_retried))
        retried = max(0, counts[Status.FAILED] - left)
        return Digest(counts, retried, failures, await last(Status.COMPLETED, search))

    async def sweep(self, caller: User, group_id: str) -> Row | None:
        within = visibility_scope(caller, self._loop.state.settings)
        wanted = JobFilter(group_id=group_id, within=within)
        members = await self._queries.read(lambda reader: reader.jobs(wanted, 1))
        return await self._row(members[0]) if members else None

    async def retries_of(self, jobs: list[JobRecord]) -> dict[str, JobSummary]:
        """Returns the newest retry of each of these jobs that has one."""
        if not (ids := [job.id for job in jobs if job.ended]):
            return {}
        return await self._queries.read(lambda reader: history.newest_retries(reader, ids))

    async def _row(self, job: JobRecord) -> Row:
        group = job.group_id and await self._groups.summary(GroupRef(job.group_id, job))
        return Row(job, group or None)

    def _search(self, caller: User, wanted: JobFilter, text: str, since: str | None) -> JobSearch:
        state, words = self._loop.state, tuple(dict.fromkeys(text.replace("\0", " ").split()))
        if len(words) > _MOST_WORDS or len(text) > _MOST_CHARACTERS:
            raise Invalid(
                f"a search takes at most {_MOST_WORDS} words, and {_MOST_CHARACTERS:,} characters"
            )
        return JobSearch(
            among=replace(wanted, within=visibility_scope(caller, state.settings)),
            words=words,
            commands_of=None if caller.level.reaches(Level.LEAD) else caller.id,
            ended_since=state.clock.wall() - parse_duration(since) if since else None,
        )

    async def _unfinished(
        self, caller: User, search: JobSearch, statuses: frozenset[Status], most: int
    ) -> list[JobRecord]:
        if not statuses:
            return []
        wanted = search.among
        hits: Container[str] | None = None
        if search.words:
            hits = await self._queries.read(lambda reader: stored.unfinished_ids(reader, search))
        await self._queries.nudge_forecast()

        def is_wanted(kind: JobKind) -> bool:
            return (
                kind.status in statuses
                and wanted.group_id in (None, kind.group_id)
                and wanted.queue in (None, kind.queue)
                and wanted.user in (None, kind.user)
            )

        return await self._queries.unfinished(caller, is_wanted, most, not wanted.group_id, hits)

    async def _ended(
        self,
        search: JobSearch,
        statuses: frozenset[Status],
        live: list[JobRecord],
        most: int,
        skipped: int,
    ) -> list[JobRecord]:
        if not (statuses and most):
            return []
        search = replace(search, among=replace(search.among, statuses=statuses))
        groups = {job.group_id for job in live if job.group_id}

        def find(reader: Reader) -> list[JobRecord]:
            if search.among.group_id:
                return reader.numbered(stored.members(reader, search, most)[skipped:])
            return reader.numbered(stored.last_to_end(reader, search, groups, most)[skipped:])

        found = await self._queries.read(find)
        listed = {job.id for job in live}  # some may have ended since they were listed
        return [job for job in found if job.id not in listed]

    async def _rows(self, jobs: list[JobRecord], search: JobSearch) -> list[Row]:
        rows = [Row(job) if search.among.group_id else await self._row(job) for job in jobs]
        retries = await self.retries_of([row.job for row in rows if not row.group])
        return [replace(row, retry=retries.get(row.job.id)) for row in rows]
