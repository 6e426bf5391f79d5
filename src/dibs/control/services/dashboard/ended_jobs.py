"""Counts and ranks the ended jobs that match a search.

A page repeats its search at each change, so only what has ended since the last time is read again.
"""

from collections import Counter
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.queries import Queries
from dibs.control.state.census import SettledPast
from dibs.model.states import Status
from dibs.store.dashboard import search as stored
from dibs.store.dashboard.search import JobSearch, RankedEnd
from dibs.store.reader import Reader

# An end is stored a moment after it happened, so the latest ones cannot count as settled.
_SETTLING_SECONDS = 1.0
_MOST_MEMOS, _MOST_ROWS_KEPT = 128, 500

K = TypeVar("K")
V = TypeVar("V")


class _Counts(Struct, frozen=True):
    """The counts of the jobs that ended from `since`, and before `until`."""

    since: float
    until: float
    counts: Counter[Status]


class _Ranking(Struct, frozen=True):
    """The last ends from `since`. It has seen all that came before `until`, and perhaps more."""

    since: float
    until: float
    ends: list[RankedEnd]


class _Memos:
    def __init__(self, past: SettledPast) -> None:
        self.past = past
        self.counts: dict[tuple[JobSearch, float | None], _Counts] = {}
        self.rankings: dict[tuple[JobSearch, float | None, int], _Ranking] = {}


class EndedJobs:
    """A `period` is of seconds up to now, and None means all time."""

    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries
        self._memos = _Memos(SettledPast())

    async def count(self, search: JobSearch, period: float | None) -> Counter[Status]:
        memos, since, until = self._settle(period)
        known = memos.counts.get((search, period))
        if known is None or not known.since <= since <= known.until:
            known = _Counts(since, since, Counter())

        def read(reader: Reader) -> tuple[Counter[Status], Counter[Status]]:
            def between(start: float, end: float | None) -> Counter[Status]:
                if start == end:
                    return Counter()
                return stored.count_by_status(reader, _ending(search, start, end))

            settled = known.counts + between(known.until, until) - between(known.since, since)
            return settled, between(until, None)

        settled, latest = await self._queries.read(read)
        _keep(memos.counts, (search, period), _Counts(since, until, settled))
        return settled + latest

    async def last(self, search: JobSearch, period: float | None, most: int) -> list[RankedEnd]:
        """Returns the last jobs to end, of each group one."""
        memos, since, until = self._settle(period)
        known = memos.rankings.get((search, period, most))
        if known is None or not known.since <= since <= known.until:
            known = _Ranking(since, since, [])

        def read(reader: Reader) -> list[RankedEnd]:
            new = stored.last_to_end(reader, _ending(search, known.until, None), most)
            firsts: dict[str | int, RankedEnd] = {}
            for end in sorted([*new, *known.ends], reverse=True):
                if end.at >= since:
                    firsts.setdefault(end.group_id or end.number, end)
            return list(firsts.values())[:most]

        ends = await self._queries.read(read)
        if len(ends) <= _MOST_ROWS_KEPT:
            _keep(memos.rankings, (search, period, most), _Ranking(since, until, ends))
        return ends

    def _settle(self, period: float | None) -> tuple[_Memos, float, float]:
        """Returns the memos that still hold, the period's start, and the end of what is settled."""
        state = self._loop.state
        now = state.clock.wall()
        past = state.census.settle(now - _SETTLING_SECONDS)
        if self._memos.past is not past:
            self._memos = _Memos(past)
        since = now - period if period is not None else 0.0
        return self._memos, since, max(since, past.until)


def _ending(search: JobSearch, since: float, before: float | None) -> JobSearch:
    return replace(search, among=replace(search.among, ended_before=before), ended_since=since)


def _keep(memos: dict[K, V], key: K, memo: V) -> None:
    """Stores a memo, and drops the one that was least recently used if there are too many."""
    memos.pop(key, None)
    memos[key] = memo
    if len(memos) > _MOST_MEMOS:
        del memos[next(iter(memos))]
