"""Jobs as a table with a column for each swept name and each key of their results."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

from dibs.model.errors import Invalid
from dibs.model.job_results import Result, value_text
from dibs.model.text import did_you_mean, listing, quote, spreadsheet_text, wire_to_bytes

# No digit is ever given back, or a long text of digits would take quadratic time.
_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_CSV_RESULTS = 500
_ROWS_IN_A_PIECE = 200
# Without this at its start, Excel reads a file that is not ASCII in its machine's legacy encoding.
EXCEL_MARK = "\ufeff"
_UNSUCCESSFUL = ("failed", "cancelled")


class TableRow(NamedTuple):
    job_id: str
    name: str | None
    status: str
    duration_seconds: float | None
    exit_code: int | None
    error_line: str | None
    result_error: str | None
    values: dict[str, str]
    result: Result  # flattened


class ColumnKind(StrEnum):
    FIELD = "field"
    VALUE = "values"
    RESULT = "result"


class TableColumn(NamedTuple):
    """A column. Its name is its key, unless that would clash, and then has its kind before it."""

    name: str
    kind: ColumnKind
    key: str

    def of(self, row: TableRow) -> Any:
        if self.kind is ColumnKind.FIELD:
            return getattr(row, self.key)
        return (row.result if self.kind is ColumnKind.RESULT else row.values).get(self.key)


FIELDS = {name: TableColumn(name, ColumnKind.FIELD, name) for name in TableRow._fields[:-2]}
# The headings of `dibs list` are names too, by which people will sort.
_ALIASES = {"id": FIELDS["job_id"], "ran": FIELDS["duration_seconds"]}
_ALIASES["duration"] = _ALIASES["ran"]
_TAKEN = {*FIELDS, "other_results"}


def columns_of(rows: Iterable[TableRow]) -> list[TableColumn]:
    """Returns the columns of the swept names, and then of the results, commonest first."""
    swept: dict[str, str] = {}
    keys = Counter[str]()
    for row in rows:
        swept |= row.values
        keys.update(row.result.keys())
    columns = [TableColumn(f"values.{k}" if k in _TAKEN else k, ColumnKind.VALUE, k) for k in swept]
    for key, _ in keys.most_common():
        # A minus at its start would mean something else to --sort.
        clashes = key in _TAKEN or key in swept or key.startswith(("values.", "result.", "-"))
        name = f"result.{key}" if clashes or not key.strip() else key
        columns.append(TableColumn(name, ColumnKind.RESULT, key))
    return columns


def keys_meant_by(sort: str) -> set[str]:
    """Returns every key of a value or a result that a text like `lr,-loss` could name."""
    names = {word.removeprefix("-") for word in (sort, *map(str.strip, sort.split(",")))}
    names |= {name.lower() for name in names}
    return names | {name.removeprefix(f"{kind}.") for name in names for kind in ColumnKind}


def sort_keys(
    columns: Sequence[TableColumn], sort: str, rows: Iterable[TableRow] = ()
) -> list[tuple[TableColumn, bool]]:
    """Returns the columns that a text like `lr,-loss` names, each with whether it descends.

    If one is missing, the error names a job among `rows` whose result could not be kept.
    """
    known = _ALIASES | FIELDS | {f"{c.kind}.{c.key}": c for c in columns}
    known |= {column.name: column for column in columns}
    keys = []
    for word in [sort] if sort.removeprefix("-") in known else map(str.strip, sort.split(",")):
        name = word.removeprefix("-")
        if (column := known.get(name) or known.get(name.lower())) is None:
            raise Invalid(_no_such_column(name, columns, rows))
        keys.append((column, name != word))
    return keys


def _no_such_column(name: str, columns: Sequence[TableColumn], rows: Iterable[TableRow]) -> str:
    names = [column.name for column in columns]
    has_results = any(column.kind is ColumnKind.RESULT for column in columns)
    if not has_results and (bad := next((row for row in rows if row.result_error), None)):
        hint = f"; no job has a usable result. That of {bad.job_id}: {bad.result_error}"
    elif not has_results:
        hint = "; no job has a result, which is a JSON object in the file that DIBS_RESULT names"
    else:
        hint = did_you_mean(name, names) or f"; there are {listing([*map(quote, names)], 12)}"
    return f"there is no value or result {quote(name)} to sort by{hint}"


def as_number(value: object) -> float | None:
    """Returns the number that a value is or, like every swept value, spells."""
    if isinstance(value, str):
        number = float(value) if _NUMBER.fullmatch(value) else math.inf
        return number if math.isfinite(number) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def sorted_rows(
    rows: Iterable[TableRow], keys: Sequence[tuple[TableColumn, bool]]
) -> list[TableRow]:
    """Sorts rows. Either way numbers come first, then text, and last the rows that have nothing.

    The result of a job that did not complete comes after those of all that did.
    """
    ordered = list(rows)
    for column, descends in reversed(keys):
        tiers: list[list[tuple[Any, TableRow]]] = [[] for _ in range(5)]
        for row in ordered:
            tier = 2 if column.kind is ColumnKind.RESULT and row.status in _UNSUCCESSFUL else 0
            if (value := column.of(row)) is None:
                tiers[-1].append((0, row))
            elif column.key != "job_id" and (number := as_number(value)) is not None:
                tiers[tier].append((number, row))
            else:
                tiers[tier + 1].append((value_text(value), row))
        for pairs in tiers:
            pairs.sort(key=lambda pair: pair[0], reverse=descends)
        ordered = [row for pairs in tiers for _, row in pairs]
    return ordered


def table_csv(columns: Sequence[TableColumn], rows: Iterable[TableRow]) -> str:
    return _with_mark("".join(table_csv_pieces(columns, rows)))


def table_csv_pieces(columns: Sequence[TableColumn], rows: Iterable[TableRow]) -> Iterator[str]:
    """Yields the table as CSV, without `EXCEL_MARK`. Of very many keys the rarest share a cell."""
    job_id, name, status, *later = FIELDS.values()
    most = sum(column.kind is ColumnKind.VALUE for column in columns) + _MOST_CSV_RESULTS
    shown = [job_id, name, status, *columns[:most], *later]
    headings, others = [column.name for column in shown], {column.key for column in columns[most:]}

    def cells(row: TableRow) -> list[object]:
        found = [column.of(row) for column in shown]
        if others:
            found.append({key: row.result[key] for key in row.result if key in others} or None)
        return found

    return _csv_pieces([*headings, "other_results"] if others else headings, map(cells, rows))


def csv_text(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns CSV in which a spreadsheet finds numbers to be numbers, and runs no text."""
    return _with_mark("".join(_csv_pieces(headings, rows)))


def _csv_pieces(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    rows, portion = iter(rows), list[Sequence[object]]([headings])
    while portion:
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(map(_csv_cell, row) for row in portion)
        yield out.getvalue()
        portion = list(islice(rows, _ROWS_IN_A_PIECE))


def _with_mark(text: str) -> str:
    return text if text.isascii() else EXCEL_MARK + text


def _csv_cell(value: object) -> object:
    if value is None or type(value) in (int, float):
        return value
    text = value_text(value)
    if text.isascii() and (text.isalnum() or _NUMBER.fullmatch(text)):
        return text
    text = wire_to_bytes(text.replace("\r\n", "\n")).decode(errors="backslashreplace")
    # The output may go to a terminal, which would act on control characters.
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return spreadsheet_text(text)
