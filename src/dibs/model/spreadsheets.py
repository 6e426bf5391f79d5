"""Reads CSV as spreadsheets save it: with any delimiter, titles, totals and local numbers."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from dibs.model.errors import Invalid
from dibs.model.text import quote

T = TypeVar("T")
Row = tuple[int, list[str]]  # with its line number

_DELIMITERS = ",;\t|"
_MOST_ROWS_ABOVE_HEADER = 50
# Such as `Total`, `Grand Total:` or `vision Average`.
_TOTAL_LABEL = re.compile(r"(?i)(.* )?((sub)?total[es]?|sum|summe|gesamt\w*|average|mean):?")
_GROUPING = " '\u00a0\u202f\u2019"


def rows_of(text: str, delimiter: str, source: str) -> Iterator[Row]:
    """Yields the rows that are not blank, each with its line number."""
    # sacct quotes nothing, so a job's name may hold a lone quotation mark.
    unquoted = delimiter == "|" and not text.startswith('"')
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"{source}, line {line}: {error}; is a quotation mark left open?") from None


def top_rows(text: str, source: str) -> Iterator[tuple[str, int, list[str]]]:
    """Yields each row that could be the header, under each delimiter, with that and its line."""
    for delimiter in _DELIMITERS:
        for line, cells in islice(rows_of(text, delimiter, source), _MOST_ROWS_ABOVE_HEADER):
            yield delimiter, line, cells


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name.casefold())) or [""]


def plain_name(name: str) -> str:
    """Returns a column's name without case, spaces or punctuation."""
    return "".join(words_of(name))


def is_total_label(cell: str) -> bool:
    return _TOTAL_LABEL.fullmatch(cell) is not None


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_GROUPING}][0-9]{{3}})+"
    return re.compile(rf"([+-]?)({whole})?(?:[{decimal}]([0-9]*))?([eE][+-]?[0-9]{{1,2}})?")


_WITH_POINT, _WITH_COMMA = _number_pattern(".", ","), _number_pattern(",", ".")


class Column(NamedTuple):
    source: str
    name: str
    cells: Sequence[str]
    lines: Sequence[int]
    delimiter: str

    def error(self, cell: str, message: str) -> Invalid:
        """Returns an error that names the first line on which the column holds that cell."""
        line = self.lines[self.cells.index(cell)]
        return Invalid(f"{self.source}, line {line}: column {quote(self.name)}: {message}")

    def read(self, reader: Callable[[str], T]) -> list[T]:
        values = {}
        for cell in dict.fromkeys(self.cells):
            try:
                values[cell] = reader(cell)
            except Invalid as error:
                raise self.error(cell, str(error) if cell else "it is empty") from None
        return [values[cell] for cell in self.cells]

    def numbers(self) -> dict[str, float]:
        """Returns the cells that are numbers. The whole column decides what a comma means."""
        cells = dict.fromkeys(self.cells)
        by_point = _numbers_among(cells, _WITH_POINT)
        if self.delimiter != ";" and not any("," in cell for cell in cells):
            return by_point
        by_comma = _numbers_among(cells, _WITH_COMMA)
        if len(by_point) == len(by_comma) and self.delimiter != ",":
            for cell, number in by_point.items():
                if (other := by_comma.get(cell, number)) != number:
                    raise self.error(
                        cell,
                        f"{quote(cell)} could be {number:g} or {other:g}; save the file with "
                        "commas between its columns, or without thousands separators",
                    )
        return by_comma if len(by_comma) > len(by_point) else by_point


def _numbers_among(cells: dict[str, None], pattern: re.Pattern[str]) -> dict[str, float]:
    numbers = {}
    for cell in cells:
        if len(cell) <= 64 and (match := pattern.fullmatch(cell)) and (match[2] or match[3]):
            sign, whole, fraction, power = match.groups("")
            digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
            numbers[cell] = float(f"{sign}0{digits}.{fraction}{power}")
    return numbers
