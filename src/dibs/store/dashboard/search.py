"""Finding jobs by their words, with a group standing once."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, func, or_, select

from dibs.model.job import JobFilter
from dibs.model.states import UNFINISHED, Status
from dibs.store.reader import Reader
from dibs.store.rows import to_json
from dibs.store.schema import jobs

_ESCAPE = "!"
_AT_A_TIME = 200


class Search(Struct, frozen=True, kw_only=True):
    among: JobFilter
    words: tuple[str, ...] = ()
    commands_of: int | None = None  # the only user whose commands may be searched
    ended_since: float | None = None


def count_by_status(reader: Reader, search: Search) -> dict[Status, int]:
    query = select(jobs.c.status, func.count()).where(*_conditions(search)).group_by(jobs.c.status)
    rows = reader.narrowed(query, replace(search.among, statuses=None))
    return dict.fromkeys(Status, 0) | {Status(status): count for status, count in rows}


def unfinished_ids(reader: Reader, search: Search) -> set[str]:
    query = select(jobs.c.id).where(*_conditions(search))
    return set(reader.narrowed(query, replace(search.among, statuses=UNFINISHED)).scalars())


def newest(reader: Reader, search: Search, shown: Collection[str], most: int) -> list[int]:
    """Jobs' numbers. `shown` are groups to leave out."""
    if search.ended_since is not None:
        return _last_to_end(reader, search, most)
    found: list[int] = []
    seen, below = set(shown), None
    query = select(jobs.c.number, jobs.c.group_id).where(*_conditions(search))
    page = query.order_by(jobs.c.number.desc()).limit(max(most, _AT_A_TIME))
    while len(found) < most:
        among = replace(search.among, outside_groups=frozenset(seen), number_below=below)
        rows = reader.narrowed(page, among).all()
        for below, group_id in rows:
            if group_id not in seen:
                found.append(below)
            if group_id and not among.group_id:
                seen.add(group_id)
        if len(rows) < max(most, _AT_A_TIME):
            break
    return found[:most]


def _last_to_end(reader: Reader, search: Search, most: int) -> list[int]:
    row = jobs.c.id if search.among.group_id else func.coalesce(jobs.c.group_id, jobs.c.id)
    query = select(func.max(jobs.c.number)).where(*_conditions(search)).group_by(row)
    latest = query.order_by(func.max(jobs.c.completed_at).desc(), func.max(jobs.c.number).desc())
    return list(reader.narrowed(latest.limit(most), search.among).scalars())


def _conditions(search: Search) -> list[ColumnElement[bool]]:
    conditions = [_has(word, search.commands_of) for word in search.words]
    if search.ended_since is not None:
        conditions.append(jobs.c.completed_at >= search.ended_since)
    return conditions


def _has(word: str, commands_of: int | None) -> ColumnElement[bool]:
    def like(column: ColumnElement[str], pattern: str) -> ColumnElement[bool]:
        return column.ilike(pattern, escape=_ESCAPE)

    # A spec is JSON, in which these names cannot stand unescaped inside a string.
    plain, in_json = _literal(word), _literal(to_json(word)[1:-1])
    in_command = like(jobs.c.spec, f'{{"command":[%{in_json}%],"cwd":%')
    in_config = like(jobs.c.spec, f'%"config":{{"name":"%{in_json}%"time!_limit":%')
    if commands_of is not None:
        in_command &= jobs.c.user_id == commands_of
    ids = (like(column, f"{plain}%") for column in (jobs.c.id, jobs.c.group_id))
    return or_(
        like(jobs.c.name, f"%{plain}%"), like(jobs.c.user_name, plain), *ids, in_command, in_config
    )


def _literal(text: str) -> str:
    return "".join(_ESCAPE + char if char in f"%_{_ESCAPE}" else char for char in text)
