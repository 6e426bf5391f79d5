"""Chooses the jobs of a listing among many thousands."""

from collections.abc import Collection

from msgspec.structs import replace
from sqlalchemy import ColumnElement, or_, select, tuple_

from dibs.model.job import JobFilter, JobRecord
from dibs.model.selection import JobSelection
from dibs.model.states import ENDED
from dibs.store.reader import Reader
from dibs.store.schema import jobs


def ended_jobs(
    reader: Reader, selection: JobSelection, within: tuple[int, str | None] | None, most: int
) -> list[JobRecord]:
    """Returns the first of the selected jobs that have ended, in the order of their numbers."""
    if selection.ended_since is None:
        return []
    # Adding 0 keeps SQLite off the indexes that would lead it through every job.
    order = jobs.c.number + 0
    ended = jobs.c.completed_at + 0 if selection.numbers else jobs.c.completed_at
    query = select(jobs.c.number).where(order > selection.after, ended >= selection.ended_since)
    if selection.user_ids:
        query = query.where((jobs.c.user_id + 0).in_(sorted(selection.user_ids)))
    if selection.names:
        query = query.where(jobs.c.name.in_(sorted(selection.names)))
    if selection.numbers:
        query = query.where(_has_number(selection))
    among = JobFilter(statuses=None if selection.numbers else ENDED, within=within)
    return reader.numbered(
        reader.narrowed(query.order_by(order).limit(most), among).scalars().all()
    )


def newest_folded(
    reader: Reader, wanted: JobFilter, shown: Collection[str], most: int
) -> list[JobRecord]:
    """Returns the newest jobs that match: one for each group that is not `shown`."""
    columns = jobs.c.number, jobs.c.group_id, jobs.c.group_number, jobs.c.retry_of
    query = select(*columns).order_by(jobs.c.number.desc()).limit(most)
    found, seen, among = list[int](), set(shown), wanted
    while len(found) < most:
        rows = reader.narrowed(query, among).all()
        for number, group_id, _, _ in rows:
            if group_id not in seen:
                found.append(number)
            if group_id:
                seen.add(group_id)
        if len(rows) < most:
            break
        number, group_id, group_number, retry_of = rows[-1]
        # A group's first jobs follow its own number, unless a migration gave it that.
        if group_id and not retry_of and group_number < number:
            among = replace(wanted, number_below=group_number)
        else:
            among = replace(wanted, number_below=number, outside_groups=frozenset(seen))
    return reader.numbered(found[:most])


def ids_by_number(reader: Reader, selection: JobSelection) -> list[str]:
    """Returns the ids of the unfinished jobs that a selection's numbers name."""
    query = select(jobs.c.id).where(_has_number(selection), jobs.c.completed_at.is_(None))
    return list(reader.narrowed(query.where(jobs.c.number + 0 > selection.after)).scalars())


def _has_number(selection: JobSelection) -> ColumnElement[bool]:
    whole = [each.number for each in selection.numbers if each.array_index is None]
    indexed = [tuple(each) for each in selection.numbers if each.array_index is not None]
    in_arrays = jobs.c.group_number.in_({number for number, _ in indexed})
    at_index = in_arrays & tuple_(jobs.c.group_number, jobs.c.array_index).in_(indexed)
    return or_(jobs.c.number.in_(whole), jobs.c.group_number.in_(whole), at_index)
