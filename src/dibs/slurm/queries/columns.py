"""The format strings of `squeue` and `sinfo`: `-o "%.10i %j"`, and `-O jobid:.10,name`."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from dibs.model.text import printable
from dibs.slurm import console
from dibs.slurm.queries.arguments import Arguments

_SHORT = re.compile(r"%(?:%|(\.?)([0-9]{0,5})(.?))", re.DOTALL)
_LONG = re.compile(r"([^:]*)(?::(\.?)([0-9]{0,5})(.*))?", re.DOTALL)
_USUAL_WIDTH = 20


class ColumnField(NamedTuple):
    letter: str  # for -o, if it has one
    names: str  # for -O, in lower case and between blanks
    heading: str
    value: Callable[[Any], Any]
    order: Callable[[Any], Any] | None = None  # to sort by, where that is not its value
    is_cut: bool = True  # whether a value that is too wide loses its end


class FormatColumn(NamedTuple):
    """A field, or else only text. A width of 0 is as wide as each value."""

    field: ColumnField | None
    width: int = 0
    is_right: bool = False
    suffix: str = ""

    def laid_out(self, text: str, is_cut: bool = True) -> str:
        if width := self.width:
            text = text[:width] if is_cut else text
            text = text.rjust(width) if self.is_right else text.ljust(width)
        return text + self.suffix


def short_format(text: str, fields: Sequence[ColumnField], subject: str) -> list[FormatColumn]:
    """Returns the columns of `-o`. As in Slurm, an unknown field is named and stays as written."""
    by_letter = {field.letter: field for field in fields if field.letter}
    if text == "%all":
        *others, last = by_letter.values()
        return [*(FormatColumn(field, suffix="|") for field in others), FormatColumn(last)]
    columns, end = [], 0
    for found in _SHORT.finditer(text):
        columns.append(FormatColumn(None, suffix=text[end : found.start()]))
        end = found.end()
        if field := by_letter.get(found[3]):
            columns.append(FormatColumn(field, int(found[2] or 0), bool(found[1])))
        elif found[0] == "%%":
            columns.append(FormatColumn(None, suffix="%"))
        else:
            console.error(f"Invalid {subject} format specification: {found[0]}")
            columns.append(FormatColumn(None, suffix=found[0]))
    return _joined([*columns, FormatColumn(None, suffix=text[end:])])


def long_format(text: str, fields: Sequence[ColumnField], subject: str) -> list[FormatColumn]:
    """Returns the columns of `-O`. As in Slurm, an unknown field is named and left out."""
    by_name = {name: field for field in fields for name in field.names.split()}
    if text.lower() == "all":
        return short_format("%all", fields, subject)
    columns = []
    for found in filter(None, map(_LONG.fullmatch, filter(None, text.split(",")))):
        if not (field := by_name.get(found[1].strip().lower())):
            console.error(f"Invalid {subject} format specification: {found[1]}")
        elif found[3] is None:
            columns.append(FormatColumn(field, _USUAL_WIDTH))
        else:
            columns.append(FormatColumn(field, int(found[3] or 0), bool(found[2]), found[4]))
    return columns


def _joined(columns: Iterable[FormatColumn]) -> list[FormatColumn]:
    """Makes each text the suffix of the column before it, which halves the work for each row."""
    joined: list[FormatColumn] = []
    for column in columns:
        if joined and column.field is None:
            joined[-1] = joined[-1]._replace(suffix=joined[-1].suffix + column.suffix)
        else:
            joined.append(column)
    return joined


def sort_rows(rows: list[Any], keys: str, fields: Sequence[ColumnField]) -> None:
    """Sorts by a list like `P,-t`, in which a letter is a field's and `-` reverses it."""
    by_letter = {field.letter: field for field in fields if field.letter}
    for sign, letter in reversed(re.findall(r"([-+#]?)%?([^-+,%])", keys)):
        if field := by_letter.get(letter):
            rows.sort(key=field.order or field.value, reverse=sign == "-")
        else:
            console.error(f"Invalid sort specification: {letter}")


def print_tables(
    arguments: Arguments, look: Callable[[], tuple[Sequence[FormatColumn], Iterable[Any]]]
) -> None:
    """Prints the columns and rows that `look` gives: once or, with `--iterate`, for ever."""
    pause, has_heading = arguments.pause, not arguments.has("noheader")
    while True:
        columns, rows = look()
        if has_heading and (pause or arguments.has("long")):
            print(time.ctime())
        _print_table(columns, rows, has_heading)
        if not pause:
            return
        print(flush=True)
        time.sleep(pause)


def _print_table(columns: Sequence[FormatColumn], rows: Iterable[Any], has_heading: bool) -> None:
    if has_heading:
        print("".join(each.laid_out(each.field.heading if each.field else "") for each in columns))
    sys.stdout.writelines("".join([_cell(each, row) for each in columns]) + "\n" for row in rows)


def _cell(column: FormatColumn, row: Any) -> str:
    if not (field := column.field):
        return column.suffix
    return column.laid_out(printable(str(field.value(row))), field.is_cut)
