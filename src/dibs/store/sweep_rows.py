"""The queries that go through all of a sweep's jobs, and so decode only what they need of each."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from msgspec import DecodeError, Raw, Struct, json
from msgspec.structs import replace
from sqlalchemy import func, select

from dibs.model.job import JobFilter
from dibs.model.job_results import flattened
from dibs.model.states import ENDED, Status
from dibs.model.sweep_table import TableRow
from dibs.store.reader import Reader
from dibs.store.schema import attempts, jobs

_NULL = Raw(b"null")
_LONGEST_VALUE_BYTES = 1000
_AT_A_TIME = 200


class _Point(Struct):
    values: tuple[tuple[str, str], ...] = ()


class _Spec(Struct):
    point: _Point | None = None


class _Failure(Struct):
    error_line: str | None = None


class _Remains(_Failure):
    result: Raw = _NULL
    result_error: str | None = None


_SPECS = json.Decoder(_Spec)
_FAILURES, _REMAINS = json.Decoder(list[_Failure]), json.Decoder(list[_Remains])
_BY_KEY = json.Decoder(dict[str, Raw])
_WITH_ATTEMPTS = jobs.outerjoin(attempts, attempts.c.job_number == jobs.c.number)
_NOTHING = _Remains()


def error_lines(reader: Reader, group_id: str) -> Iterator[tuple[str, str]]:
    """Yields the id and the error line of a group's failed jobs that no retry has replaced."""
    query = select(jobs.c.id, jobs.c.error, attempts.c.detail, attempts.c.parts)
    # The status is hidden from the planner, or SQLite would go through every failed job.
    query = query.select_from(_WITH_ATTEMPTS).where(jobs.c.status + "" == Status.FAILED.value)
    query = query.order_by(jobs.c.number, attempts.c.number)
    rows = reader.narrowed(query, JobFilter(group_id=group_id, latest=True))
    for job_id, (error, detail, parts) in {row[0]: row[1:] for row in rows}.items():
        yield job_id, _error_line(error, detail, _FAILURES.decode(parts)[0] if parts else _NOTHING)


def have_environments(reader: Reader, group_id: str, status: Status) -> bool:
    """Whether a group keeps unreplaced jobs of this status, and each still has its environment."""
    shortest = func.min(func.length(jobs.c.payload_digest))
    query = select(shortest).where(jobs.c.status + "" == status.value)
    return bool(reader.narrowed(query, JobFilter(group_id=group_id, latest=True)).scalar())


def table_rows(
    reader: Reader, wanted: JobFilter, now: float, whole: bool, only: Sequence[int] | None = None
) -> Iterator[tuple[int, TableRow]]:
    """Yields the jobs with their numbers, oldest first, whatever statuses the filter names.

    Unless they are to be `whole`, a result's long lists and texts are cut short. `only` has the
    numbers of some that match, if just those are needed.
    """
    of_job = jobs.c.number, jobs.c.id, jobs.c.name, jobs.c.status, jobs.c.error, jobs.c.spec
    of_attempt = attempts.c.started_at, attempts.c.ended_at, attempts.c.exit_code, attempts.c.parts
    query = select(*of_job, *of_attempt, attempts.c.detail).select_from(_WITH_ATTEMPTS)
    query = query.order_by(jobs.c.number, attempts.c.number)
    if only is not None:
        query, wanted = query.where(jobs.c.number.in_(only)), JobFilter()
    rows = chain.from_iterable(
        reader.narrowed(query, replace(wanted, statuses=None)).partitions(_AT_A_TIME)
    )
    for number, its_attempts in groupby(rows, itemgetter(0)):
        ran = None
        for row in its_attempts:
            _, job_id, name, status, error, spec, started_at, ended_at, code, parts, detail = row
            if started_at is not None:
                ran = round((ran or 0.0) + max(0.0, (ended_at or now) - started_at), 3)
        replicas = _REMAINS.decode(parts) if parts and status in ENDED else [_NOTHING]
        wrote = next((r for r in replicas if r.result != _NULL or r.result_error), _NOTHING)
        shown = TableRow(
            job_id,
            name,
            status,
            ran,
            code if status in ENDED else None,
            _error_line(error, detail, replicas[0]) if status == Status.FAILED else None,
            wrote.result_error,
            _values(spec),
            flattened((json.decode(wrote.result) if whole else _abridged(wrote.result)) or {}),
        )
        yield number, shown


def _abridged(raw: Raw) -> Any:
    """Decodes JSON, but gives only the start of a long value, such as a curve, and that as text."""
    if len(raw) <= _LONGEST_VALUE_BYTES:
        return json.decode(raw)
    start = bytes(memoryview(raw)[:_LONGEST_VALUE_BYTES]).decode(errors="ignore")
    if start.startswith("{"):
        return {key: _abridged(value) for key, value in _BY_KEY.decode(raw).items()}
    return start if start.startswith("[") else json.decode(raw)[:_LONGEST_VALUE_BYTES]


def _error_line(error: str | None, detail: str | None, first: _Failure) -> str:
    """Returns what `JobRecord.error_line` would of a failed job."""
    return (first.error_line if detail == error else None) or error or Status.FAILED.value


def _values(spec: str) -> dict[str, str]:
    try:
        point = _SPECS.decode(spec).point
    except DecodeError:
        return {}
    return dict(point.values) if point else {}
