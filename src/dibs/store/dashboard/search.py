"""Searches jobs by name, command, values, error line, config, queue, user, id or number.

A group counts as one result.
"""

from collections import Counter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Result, Select, desc, func, or_, select, tuple_

from dibs.model.job import JobFilter
from dibs.model.job_numbers import read_number
from dibs.model.states import UNFINISHED, Status
from dibs.store.reader import Reader
from dibs.store.schema import jobs
from dibs.store.search_text import folded

_ESCAPE = "!"
_AT_A_TIME = 200


class JobSearch(Struct, frozen=True, kw_only=True):
    among: JobFilter
    words: tuple[str, ...] = ()
    commands_of: int | None = None  # the only user whose commands may be searched
    ended_since: float | None = None


class RankedEnd(NamedTuple):
    at: float
    number: int
    group_id: str | None


def count_by_status(reader: Reader, search: JobSearch) -> Counter[Status]:
    query = select(jobs.c.status, func.count()).where(*_conditions(reader, search))
    rows = _narrowed(reader, query.group_by(jobs.c.status), search.among)
    return Counter({Status(status): count for status, count in rows})


def unfinished_ids(reader: Reader, search: JobSearch) -> set[str]:
    query = select(jobs.c.id).where(*_conditions(reader, search))
    return set(_narrowed(reader, query, replace(search.among, statuses=UNFINISHED)).scalars())


def members(reader: Reader, search: JobSearch, most: int) -> list[int]:
    """Returns the numbers of the matching jobs in the search's group, in ascending order."""
    query = select(jobs.c.number).where(*_conditions(reader, search)).order_by(jobs.c.number)
    return list(_narrowed(reader, query.limit(most), search.among).scalars())


def last_to_end(reader: Reader, search: JobSearch, most: int) -> list[RankedEnd]:
    """Returns the last jobs to end, of each group one. It goes through all of a group's ends."""
    place, at_a_time = (jobs.c.completed_at, jobs.c.number), max(most, _AT_A_TIME)
    matching = select(*place, jobs.c.group_id).where(*_conditions(reader, search))
    ordered = matching.where(jobs.c.completed_at.is_not(None)).order_by(*map(desc, place))
    found: list[RankedEnd] = []
    seen, query = set[str](), ordered
    while len(found) < most:
        among = replace(search.among, outside_groups=frozenset(seen))
        rows = _narrowed(reader, query.limit(at_a_time), among).all()
        for at, number, group_id in rows:
            if group_id not in seen:
                found.append(RankedEnd(at, number, group_id))
            if group_id:
                seen.add(group_id)
        if len(rows) < at_a_time:
            break
        query = ordered.where(tuple_(*place) < tuple(rows[-1][:2]))
    return found[:most]


def _narrowed(
    reader: Reader, query: Select[*tuple[Any, ...]], among: JobFilter
) -> Result[*tuple[Any, ...]]:
    """Runs a query on the jobs of a filter, which SQLite is to find by status, end or group."""
    if among.within and among.within[1] is None:
        # Adding 0 keeps SQLite off the index that leads through all the jobs that a user has had.
        query = query.where(jobs.c.user_id + 0 == among.within[0])
        among = replace(among, within=None)
    return reader.narrowed(query, among)


def _conditions(reader: Reader, search: JobSearch) -> list[ColumnElement[bool]]:
    conditions = [_has(reader, word, search.commands_of) for word in search.words]
    if search.ended_since is not None:
        conditions.append(jobs.c.completed_at >= search.ended_since)
    return conditions


def _has(reader: Reader, word: str, commands_of: int | None) -> ColumnElement[bool]:
    # A row shows quotes, commas and an ellipsis that the job's own words lack.
    text = _literal(folded(word.removesuffix("...").strip("'\",") or word))
    in_command: ColumnElement[bool] = jobs.c.private_words.like(f"%{text}%", escape=_ESCAPE)
    if commands_of is not None:
        in_command &= jobs.c.user_id == commands_of
    in_title = jobs.c.public_words.like(f"%{text}%", escape=_ESCAPE)
    ids = (column.like(f"{text}%", escape=_ESCAPE) for column in (jobs.c.id, jobs.c.group_id))
    # SQLite's LIKE ignores case, and `ilike` would have it copy every name in lower case.
    is_user = jobs.c.user_name.like if reader.is_sqlite else jobs.c.user_name.ilike
    is_named = is_user(_literal(word), escape=_ESCAPE) | (jobs.c.queue == folded(word))
    return or_(is_named, *ids, *_has_number(word), in_title, in_command)


def _has_number(word: str) -> list[ColumnElement[bool]]:
    if not (wanted := read_number(word.removeprefix("#"))):
        return []
    in_group = jobs.c.group_number == wanted.number
    if wanted.array_index is None:
        return [in_group, jobs.c.number == wanted.number]
    return [in_group & (jobs.c.array_index == wanted.array_index)]


def _literal(text: str) -> str:
    return "".join(_ESCAPE + char if char in f"%_{_ESCAPE}" else char for char in text)
