"""Jobs that match a search: running, waiting in their order, then ended. A group is one row."""

from collections import Counter
from collections.abc import Container
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.permissions import sees_jobs_of, visibility_scope
from dibs.control.services.dashboard.ended_jobs import EndedJobs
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
        self._ended = EndedJobs(loop, queries)

    async def page(
        self, caller: User, wanted: JobFilter, text: str, since: str | None, limit: int, offset: int
    ) -> Listing:
        check_page(limit, offset)
        if offset > _DEEPEST_ROW:
            raise Invalid(f"a listing ends after {_DEEPEST_ROW:,} rows; narrow it instead")
        search, period = self._search(caller, replace(wanted, statuses=None), text), _period(since)
        counts = await self._count(caller, search, period)
        # No query need look for a status that nothing has.
        present = frozenset(status for status in wanted.statuses or Status if counts[status])
        most = offset + limit + 1  # one more than is shown, to tell whether another page follows
        live = await self._unfinished(caller, _having(present & UNFINISHED, search), most)
        ended = await self._ended_after(live, _having(present & ENDED, search), period, most)
        jobs = [*live[offset:], *await self._load(ended[max(0, offset - len(live)) :])]
        return Listing(await self._rows(jobs[:limit], search), len(jobs) > limit, counts)

    async def digest(self, caller: User, user: str | None, since: str) -> Digest:
        search, period = self._search(caller, JobFilter(user=user), ""), _period(since)
        counts = await self._count(caller, search, period)

        async def last(status: Status, search: JobSearch) -> list[Row]:
            search = _having(frozenset({status} if counts[status] else ()), search)
            numbers = await self._ended_after([], search, period, _IN_DIGEST[status])
            return await self._rows(await self._load(numbers), search)

        failed = replace(search.among, statuses=frozenset({Status.FAILED}), latest=True)
        not_retried, retried = replace(search, among=failed), counts[Status.FAILED]
        if retried:
            retried = max(0, retried - (await self._ended.count(not_retried, period)).total())
        failures = await last(Status.FAILED, not_retried)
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

    def _search(self, caller: User, wanted: JobFilter, text: str) -> JobSearch:
        words = tuple(dict.fromkeys(text.replace("\0", " ").split()))
        if len(words) > _MOST_WORDS or len(text) > _MOST_CHARACTERS:
            raise Invalid(
                f"a search takes at most {_MOST_WORDS} words, and {_MOST_CHARACTERS:,} characters"
            )
        return JobSearch(
            among=replace(wanted, within=visibility_scope(caller, self._loop.state.settings)),
            words=words,
            commands_of=None if caller.level.reaches(Level.LEAD) or not words else caller.id,
        )

    def _in_period(self, search: JobSearch, period: float | None) -> JobSearch:
        if period is None:
            return search
        return replace(search, ended_since=self._loop.state.clock.wall() - period)

    async def _count(
        self, caller: User, search: JobSearch, period: float | None
    ) -> dict[Status, int]:
        """Counts the matching jobs in each status. Only ended ones lie in a period."""
        if search.among == JobFilter() and not search.words and period is None:
            return self._loop.state.census.by_status()
        if search.among.group_id:
            counts = await self._count_stored(self._in_period(search, period))
        else:
            counts = Counter() if period is not None else await self._count_live(caller, search)
            counts += await self._ended.count(_having(ENDED, search), period)
        return {status: counts[status] for status in Status}

    async def _count_live(self, caller: User, search: JobSearch) -> Counter[Status]:
        if search.words:
            return await self._count_stored(_having(UNFINISHED, search))
        settings = self._loop.state.settings

        def is_counted(kind: JobKind) -> bool:
            is_seen = sees_jobs_of(caller, kind.user_id, kind.team, settings)
            return is_seen and _matches(search.among, kind)

        return Counter(self._queries.count_unfinished(is_counted))

    async def _count_stored(self, search: JobSearch) -> Counter[Status]:
        return await self._queries.read(lambda reader: stored.count_by_status(reader, search))

    async def _unfinished(self, caller: User, search: JobSearch, most: int) -> list[JobRecord]:
        if not (wanted := search.among).statuses:
            return []
        hits: Container[str] | None = None
        if search.words:
            hits = await self._queries.read(lambda reader: stored.unfinished_ids(reader, search))
        await self._queries.nudge_forecast()
        is_wanted = partial(_matches, wanted)
        return await self._queries.unfinished(caller, is_wanted, most, not wanted.group_id, hits)

    async def _ended_after(
        self, live: list[JobRecord], search: JobSearch, period: float | None, most: int
    ) -> list[int]:
        """Returns the numbers of the ended jobs that follow the `live` ones, for `most` rows."""
        if not search.among.statuses or len(live) == most:
            return []
        if search.among.group_id:
            search = self._in_period(search, period)
            numbers = await self._queries.read(lambda reader: stored.members(reader, search, most))
        else:
            groups = {job.group_id for job in live if job.group_id}
            ends = await self._ended.last(search, period, most)
            numbers = [end.number for end in ends if end.group_id not in groups]
        listed = {job.number for job in live}  # some may have ended since they were listed
        return [number for number in numbers if number not in listed][: most - len(live)]

    async def _load(self, numbers: list[int]) -> list[JobRecord]:
        return await self._queries.read(lambda reader: reader.numbered(numbers)) if numbers else []

    async def _rows(self, jobs: list[JobRecord], search: JobSearch) -> list[Row]:
        rows = [Row(job) if search.among.group_id else await self._row(job) for job in jobs]
        retries = await self.retries_of([row.job for row in rows if not row.group])
        return [replace(row, retry=retries.get(row.job.id)) for row in rows]


def _period(since: str | None) -> float | None:
    return parse_duration(since) if since else None


def _having(statuses: frozenset[Status], search: JobSearch) -> JobSearch:
    return replace(search, among=replace(search.among, statuses=statuses))


def _matches(wanted: JobFilter, kind: JobKind) -> bool:
    return (
        (wanted.statuses is None or kind.status in wanted.statuses)
        and wanted.group_id in (None, kind.group_id)
        and wanted.queue in (None, kind.queue)
        and wanted.user in (None, kind.user)
    )
