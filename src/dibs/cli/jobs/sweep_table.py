"""What `dibs list` prints of a sweep's values and results, and any listing as CSV."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dibs.cli.output import line, print_table
from dibs.client.connection import Connection
from dibs.client.jobs import Job
from dibs.model.errors import Invalid
from dibs.model.job_results import flattened, value_text
from dibs.model.sweep_table import (
    FIELDS,
    ColumnKind,
    TableColumn,
    TableRow,
    columns_of,
    csv_text,
    sort_keys,
    table_csv,
)
from dibs.model.text import plural, printable

_MOST_RESULTS = 8
_LONGEST_CELL = 40
_LONGEST_NUMBER = 16
_DIGITS = 6
_SERVER_FILTERS = {"status", "cause", "sort"}


def print_members(
    jobs: Sequence[Job], headings: Sequence[str], rows: Sequence[Sequence[object]], sort: str | None
) -> None:
    """Prints the rows of a plain listing, with values and results in place of names and dates."""
    table = [_table_row(job) for job in jobs]
    columns = columns_of(table)
    results = [column for column in columns if column.kind is ColumnKind.RESULT]
    with suppress(Invalid):  # none of the jobs that are shown has what they are sorted by
        first = [column for column, _ in sort_keys(columns, sort)] if sort else []
        results.sort(key=lambda column: column not in first)
    shown = [column for column in columns if column.kind is ColumnKind.VALUE]
    shown += results[:_MOST_RESULTS]
    before, after = ["ID", "STATUS"], ["GPUS", "RAN", "NOTE"]
    names = [_heading(column, headings) for column in shown]
    cells = [
        [
            *(row[headings.index(name)] for name in before),
            *(_cell(column, own) for column in shown),
            *(row[headings.index(name)] for name in after),
        ]
        for row, own in zip(rows, table, strict=True)
    ]
    # A number that is cut short would read as another, so only the columns of text may shrink.
    elastic = [
        name
        for name, column in zip(names, shown, strict=True)
        if any(
            isinstance(cell := column.of(row), str) and len(cell) > _LONGEST_NUMBER for row in table
        )
    ]
    print_table([*before, *names, *after], cells, elastic, wrapped="NOTE")
    if left := len(results[_MOST_RESULTS:]):
        line(f"The results have {plural(left, 'more key')}; --format csv has all, and -o chooses.")


def print_whole_group(connection: Connection, group_id: str, filters: Mapping[str, object]) -> bool:
    """Prints a group as the server writes it in CSV, unless that cannot apply these filters."""
    stated = {name: value for name, value in filters.items() if value}
    if not stated.keys() <= _SERVER_FILTERS:
        return False
    with connection.stream(f"/api/v1/groups/{group_id}/table", stated) as (_, chunks):
        sys.stdout.buffer.writelines(chunks)
    return True


def print_jobs_csv(jobs: Sequence[Job]) -> None:
    rows = [_table_row(job) for job in jobs]
    sys.stdout.buffer.write(table_csv(columns_of(rows), rows).encode())


def print_fields_csv(fields: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    sys.stdout.buffer.write(csv_text(fields, rows).encode())


def value_named(job: Job, name: str) -> object:
    """Returns a swept value or a key of the result, by its column's name."""
    result = (job.get("result") or {}) | flattened(job.get("result") or {})
    if name.startswith("result."):
        return result.get(name.removeprefix("result."))
    return job["values"].get(name, result.get(name))


def _table_row(job: Job) -> TableRow:
    fields: dict[str, Any] = {name: job.get(name) for name in FIELDS}
    return TableRow(**fields, values=job["values"], result=flattened(job.get("result") or {}))


def _heading(column: TableColumn, taken: Sequence[str]) -> str:
    return printable(f"{column.kind}.{column.key}" if column.name in taken else column.name)


def _cell(column: TableColumn, row: TableRow) -> str | None:
    if (value := column.of(row)) is None:
        return None
    text = value_text(value, _DIGITS)
    if len(text) <= _LONGEST_CELL or column.kind is ColumnKind.VALUE:
        return text
    return f"{value:.{_DIGITS}g}" if isinstance(value, int) else f"{text[: _LONGEST_CELL - 3]}..."
