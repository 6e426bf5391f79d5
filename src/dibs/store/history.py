"""Queries over all jobs, deleted ones included, so that a clean-up changes no outcome.

Each query reads both the jobs and the tombstones that deleted jobs leave.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, CompoundSelect, Table, func, or_, select, union

from dibs.model.job import JobFilter
from dibs.model.states import ENDED, Status
from dibs.model.summary import JobSummary, cancelled_by, summary_of
from dibs.store.reader import Reader, not_retried
from dibs.store.rows import SUMMARY_FIELDS, fingerprint
from dibs.store.schema import jobs, tombstones

_TABLES = (jobs, tombstones)
_EVERYONE = JobFilter()
_IDS_AT_A_TIME = 1000

_Conditions = Callable[[Table], Iterable[ColumnElement[bool]]]


def job(reader: Reader, job_id: str, whose: JobFilter = _EVERYONE) -> JobSummary | None:
    return _newest(reader, lambda table: [table.c.id == job_id], whose)


def ends_among(reader: Reader, job_ids: list[str], user_id: int) -> list[tuple[str, Status, bool]]:
    """Returns the id and status of each of a user's jobs that has ended, and if it is deleted."""
    found = []
    for table in _TABLES:
        query = select(table.c.id, table.c.status).where(table.c.id.in_(job_ids))
        rows = reader.narrowed(query.where(*_owned(table, JobFilter(user_id=user_id))))
        found += [(i, Status(status), table is tombstones) for i, status in rows if status in ENDED]
    return found


def group_member(reader: Reader, group_id: str, whose: JobFilter) -> JobSummary | None:
    return _newest(reader, lambda table: [table.c.group_id == group_id], whose)


def numbered(reader: Reader, number: int, whose: JobFilter) -> JobSummary | None:
    return _newest(reader, lambda table: [table.c.number == number], whose)


def in_numbered_group(
    reader: Reader, number: int, array_index: int | None, whose: JobFilter
) -> JobSummary | None:
    """Returns the newest job of the group with this number, or the newest with that index."""

    def conditions(table: Table) -> list[ColumnElement[bool]]:
        at_index = [] if array_index is None else [table.c.array_index == array_index]
        return [table.c.group_number == number, *at_index]

    return _newest(reader, conditions, whose)


def newest_retry(reader: Reader, job_id: str) -> JobSummary | None:
    return _newest(reader, lambda table: [table.c.retry_of == job_id], _EVERYONE)


def retries_of(reader: Reader, job_ids: list[str]) -> dict[str, str]:
    """Returns the id of a retry of each of these jobs that has one."""
    queries = (select(t.c.retry_of, t.c.id).where(t.c.retry_of.in_(job_ids)) for t in _TABLES)
    return {old: new for query in queries for old, new in reader.narrowed(query)}


def newest_retries(reader: Reader, job_ids: list[str]) -> dict[str, JobSummary]:
    """Returns the newest retry of each of these jobs that has one."""
    retried = retries_of(reader, job_ids)
    return {job_id: retry for job_id in retried if (retry := newest_retry(reader, job_id))}


def statuses(reader: Reader, job_ids: Sequence[str]) -> dict[str, Status]:
    """Returns the status of each of these jobs, by id."""
    queries = (
        select(table.c.id, table.c.status).where(table.c.id.in_(job_ids[at : at + _IDS_AT_A_TIME]))
        for table in _TABLES
        for at in range(0, len(job_ids), _IDS_AT_A_TIME)
    )
    return {job_id: Status(s) for query in queries for job_id, s in reader.narrowed(query)}


def count_latest(reader: Reader, group_id: str) -> dict[Status, int]:
    """Counts a group's jobs by status, less those that a retry has replaced."""
    counts = dict.fromkeys(Status, 0)
    replaced = _replaced_in(group_id)
    for table in _TABLES:
        query = select(table.c.status, func.count()).group_by(table.c.status)
        for status, count in reader.narrowed(query.where(table.c.group_id == group_id)):
            counts[Status(status)] += count
        for status, count in reader.narrowed(query.where(table.c.id.in_(replaced))):
            counts[Status(status)] -= count
    return counts


def count_retried(reader: Reader, group_id: str) -> dict[Status, int]:
    """Counts, by status, a group's kept jobs that a retry has replaced."""
    old = jobs.alias()
    query = select(old.c.status, func.count()).where(old.c.id.in_(_replaced_in(group_id)))
    return {Status(status): n for status, n in reader.narrowed(query.group_by(old.c.status))}


def newest(reader: Reader, whose: JobFilter, most: int) -> list[JobSummary]:
    """Returns the newest jobs, newest first."""
    return _summaries(reader, lambda _: [], whose, most)


def newest_named(reader: Reader, name: str, whose: JobFilter) -> JobSummary | None:
    return _newest(reader, lambda table: [_is_named(table, name)], whose)


def rivals_for_name(
    reader: Reader, name: str, newest: JobSummary, whose: JobFilter, most: int
) -> list[JobSummary]:
    """Returns the older jobs of this name from which `newest` did not take it over.

    A job takes a name over from its owner's jobs that had ended when it was submitted.
    """

    def conditions(table: Table) -> list[ColumnElement[bool]]:
        row = table.c
        overlaps = row.completed_at.is_(None) | (row.completed_at > newest.queued_at)
        return [
            _is_named(table, name),
            row.id != newest.id,
            row.group_id.is_distinct_from(newest.named_id),
            overlaps | (row.user_id != newest.user_id),
            *not_retried(table),
        ]

    return _summaries(reader, conditions, whose, most)


def is_retried_as(reader: Reader, job_id: str, name: str) -> bool:
    """Returns whether a retry of the job has this name."""
    # The name is selected, not searched for, or SQLite would read every job that has it.
    queries = (select(_is_named(t, name)).where(t.c.retry_of == job_id) for t in _TABLES)
    return any(any(reader.narrowed(query).scalars()) for query in queries)


def ids_starting(
    reader: Reader, column: str, prefix: str, whose: JobFilter, most: int
) -> list[str]:
    """Returns up to `most` different values of the column `id` or `group_id`, in order."""
    found: set[str] = set()
    for table in _TABLES:
        ids = table.c[column]
        # A range uses the index, which LIKE would not. Ids are hexadecimal.
        query = select(ids).distinct().where(ids >= prefix, ids < prefix + "g")
        found.update(reader.narrowed(query.where(*_owned(table, whose)).limit(most)).scalars())
    return sorted(found)[:most]


def deleted_among(reader: Reader, numbers: Sequence[int]) -> list[JobSummary]:
    """Returns the deleted jobs among those with these consecutive numbers."""
    return _deleted(reader, [tombstones.c.number.between(numbers[0], numbers[-1])], len(numbers))


def first_submission(reader: Reader, user_id: int, after: int, ended_since: float) -> float | None:
    """Returns the earliest submission time of a user's jobs, past a number, that ended lately."""
    times = []
    for table in _TABLES:
        ended = table.c.status.in_(sorted(ENDED)), *_ended(table, user_id, after, ended_since)
        times.append(reader.narrowed(select(func.min(table.c.queued_at)).where(*ended)).scalar())
    return min((time for time in times if time is not None), default=None)


def failures(reader: Reader, user_id: int, after: int, ended_since: float) -> dict[int, str]:
    """Returns the ids, by number, of a user's jobs past a number that lately did not complete.

    It leaves out those that the user cancelled, and those that have been retried.
    """
    not_withdrawn = {
        jobs: jobs.c.error.is_distinct_from(cancelled_by("") + jobs.c.user_name),
        tombstones: ~tombstones.c.cancelled_by_owner,
    }
    found: dict[int, str] = {}
    for table in _TABLES:
        query = select(table.c.number, table.c.id).where(
            table.c.status.in_([Status.FAILED, Status.CANCELLED]),
            *_ended(table, user_id, after, ended_since),
            not_withdrawn[table],
            *not_retried(table),
        )
        found.update((number, job_id) for number, job_id in reader.narrowed(query))
    return found


def _replaced_in(group_id: str) -> CompoundSelect[Any]:
    retries = [table.alias().c for table in _TABLES]
    return union(*(select(each.retry_of).where(each.group_id == group_id) for each in retries))


def _ended(table: Table, user_id: int, after: int, since: float) -> list[ColumnElement[bool]]:
    return [table.c.user_id == user_id, table.c.number > after, table.c.completed_at >= since]


def _is_named(table: Table, name: str) -> ColumnElement[bool]:
    return jobs.c.name == name if table is jobs else tombstones.c.name_digest == fingerprint(name)


def _owned(table: Table, whose: JobFilter) -> list[ColumnElement[bool]]:
    """Returns the conditions for a filter's `user_id` and `within`."""
    conditions = []
    if whose.user_id is not None:
        # Adding 0 keeps SQLite off the index that begins with the user, who may have every job.
        conditions.append(table.c.user_id + 0 == whose.user_id)
    if whose.within is not None:
        user_id, team = whose.within
        of_team = [] if team is None else [table.c.team == team]
        conditions.append(or_(table.c.user_id == user_id, *of_team))
    return conditions


def _newest(reader: Reader, conditions: _Conditions, whose: JobFilter) -> JobSummary | None:
    return next(iter(_summaries(reader, conditions, whose, 1)), None)


def _summaries(
    reader: Reader, conditions: _Conditions, whose: JobFilter, most: int
) -> list[JobSummary]:
    """Returns the newest jobs that match, newest first."""
    kept = select(jobs.c.number).where(*conditions(jobs), *_owned(jobs, whose))
    numbers = reader.narrowed(kept.order_by(jobs.c.number.desc()).limit(most)).scalars().all()
    found = _deleted(reader, [*conditions(tombstones), *_owned(tombstones, whose)], most)
    if numbers:
        found += map(summary_of, reader.numbered(numbers))
    return sorted(found, key=lambda summary: -summary.number)[:most]


def _deleted(reader: Reader, conditions: list[ColumnElement[bool]], most: int) -> list[JobSummary]:
    query = select(*tombstones.c[SUMMARY_FIELDS]).where(*conditions)
    rows = reader.narrowed(query.order_by(tombstones.c.number.desc()).limit(most))
    found = ({**row, "status": Status(row["status"])} for row in rows.mappings())
    return [JobSummary(**fields, deleted=True) for fields in found]
