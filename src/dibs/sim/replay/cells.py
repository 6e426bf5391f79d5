"""A column of a trace, read as numbers, durations or GPU counts."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.model.units import parse_duration

T = TypeVar("T")

_MOST_GPUS = 1_000_000
_GROUPING = " '\u00a0\u202f\u2019"
_NO_LIMIT = ("", "unlimited", "partition_limit", "invalid", "none", "infinite")
# A duration as pandas, Python and PostgreSQL write it.
_INTERVAL = re.compile(r"(?:([0-9]+) days?,? )?([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")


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


def durations(column: Column, unit: float, from_slurm: bool) -> list[float]:
    return column.read(_duration_reader(column, unit, from_slurm))


def time_limits(column: Column, unit: float, from_slurm: bool) -> list[float | None]:
    read = _duration_reader(column, unit, from_slurm)
    return column.read(lambda cell: None if cell.lower() in _NO_LIMIT else read(cell) or None)


def _duration_reader(column: Column, unit: float, from_slurm: bool) -> Callable[[str], float]:
    numbers = column.numbers()

    def read(cell: str) -> float:
        if cell in numbers:
            return parse_duration(numbers[cell] * unit)
        if interval := _INTERVAL.fullmatch(cell):
            return parse_duration("{}d{}h{}m{}s".format(*interval.groups("0")))
        # Slurm leaves out the hours, where a spreadsheet would leave out the seconds.
        return parse_duration(f"00:{cell}" if from_slurm and cell.count(":") == 1 else cell)

    return read


def whole_numbers(column: Column, least: int = 0, most: int = _MOST_GPUS) -> list[int]:
    numbers = column.numbers()

    def read(cell: str) -> int:
        number = numbers.get(cell)
        if number is None or not (least <= number <= most and number.is_integer()):
            raise Invalid(f"{quote(cell)} is not a whole number from {least:,} to {most:,}")
        return int(number)

    return column.read(read)


def slurm_gpus(column: Column) -> list[int]:
    """Reads GPU counts: `gres/gpu=4,gres/gpu:a100=4` is four, and so is the older `gpu:a100:4`."""

    def read(cell: str) -> int:
        in_all, by_model = None, 0
        for item in filter(None, cell.split(",")):
            if not re.search("[=:]", item):
                raise Invalid(f"{quote(cell)} is not a list like cpu=8,gres/gpu=2")
            if re.match("(?:gres/)?gpu[=:]", item):
                if not (match := re.fullmatch(r"(?:gres/)?gpu(:.+)?[=:]([0-9]{1,6})", item)):
                    raise Invalid(f"{quote(item)} is not a count of GPUs")
                if match[1]:
                    by_model += int(match[2])
                else:
                    in_all = int(match[2])
        return by_model if in_all is None else in_all

    return column.read(read)
