"""A column of a trace, read as numbers, durations, GPU counts or times."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from dibs.model.errors import Invalid
from dibs.model.spreadsheets import Column
from dibs.model.text import quote
from dibs.model.units import UNIT, Amount, parse_duration, parse_gpus

_NO_LIMIT = ("", "unlimited", "partition_limit", "invalid", "none", "infinite")
# A duration as pandas, Python and PostgreSQL write it.
_INTERVAL = re.compile(r"(?:([0-9]+) days?,? )?([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")

_DAY = 86400
_LATEST = 1e11  # the year 5138, or 1973 in milliseconds
# For each --time-format of numbers: the seconds in one unit, and the Unix time of zero.
_UNITS = {"seconds": (1.0, 0), "milliseconds": (0.001, 0), "spreadsheet": (_DAY, -25569 * _DAY)}
_SPREADSHEET_DAYS = 36526, 55153  # 2000 to 2050
_ORDERS = {"%d %m", "%m %d"}
_DAY_FORMATS = [
    "%Y %m %d",
    *(f"{day} {year}" for day in sorted(_ORDERS) for year in ("%Y", "%y")),
    *(f"{day} {year}" for day in ("%d %b", "%b %d", "%d %B", "%B %d") for year in ("%Y", "%y")),
]
_WEEKDAY = re.compile(r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(?<=\d)(?:st|nd|rd|th)\b")
_CLOCK = re.compile(
    r"(?i)(?:[\sT]|\sat\s)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:Z|UTC|GMT)?(?:([+-])(\d\d):?(\d\d)?)?"
)
_ADVICE = "write it like 2026-01-31 14:30:00, or give --time-format"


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


def whole_numbers(column: Column, least: int, most: int) -> list[int]:
    numbers = column.numbers()

    def read(cell: str) -> int:
        number = numbers.get(cell)
        if number is None or not (least <= number <= most and number.is_integer()):
            raise Invalid(f"{quote(cell)} is not a whole number from {least:,} to {most:,}")
        return int(number)

    return column.read(read)


def gpu_amounts(column: Column) -> list[Amount]:
    """Reads whole GPUs, and parts of one such as `0.25`, `0,25` or `250m`."""
    numbers = column.numbers()

    def read(cell: str) -> Amount:
        try:
            return parse_gpus(f"{numbers[cell]:.15g}" if cell in numbers else cell)
        except Invalid:
            raise Invalid(
                f"{quote(cell)} is neither a whole number of GPUs, up to a million, nor a part of "
                "one from 0.001 up"
            ) from None

    return column.read(read)


def slurm_gpus(column: Column) -> list[Amount]:
    """Reads GPU counts: `gres/gpu=4,gres/gpu:a100=4` is four, and so is the older `gpu:a100:4`."""

    def read(cell: str) -> Amount:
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
        return Amount(UNIT * (by_model if in_all is None else in_all))

    return column.read(read)


def read_times(column: Column, time_format: str | None) -> list[float]:
    """Returns the column's times, in seconds. A date without a zone is taken as UTC."""
    if time_format and time_format not in _UNITS:
        return column.read(lambda cell: _by_pattern(cell, time_format))
    numbers = column.numbers()
    if time_format or len(numbers) * 2 >= len(set(column.cells)):
        return _numeric(column, numbers, time_format)
    if not numbers:
        with suppress(ValueError):
            return [_seconds(datetime.fromisoformat(cell)) for cell in column.cells]
    split = column.read(_split)
    days = _days(column, {day: cell for (day, _), cell in zip(split, column.cells, strict=True)})
    return [days[day] + seconds for day, seconds in split]


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _by_pattern(cell: str, pattern: str) -> float:
    try:
        return _seconds(datetime.strptime(cell, pattern))  # noqa: DTZ007
    except (ValueError, re.error):
        raise Invalid(f"{quote(cell)} is not a time of the form {quote(pattern)}") from None


def _numeric(column: Column, numbers: dict[str, float], time_format: str | None) -> list[float]:
    unit, origin = _UNITS[time_format or "seconds"]
    first, last = _SPREADSHEET_DAYS
    like_days = all(first <= number <= last for number in numbers.values())
    if like_days and not time_format:
        for cell, number in numbers.items():
            if not number.is_integer():
                raise column.error(
                    cell,
                    f"{quote(cell)} could be seconds or a spreadsheet's count of days; give "
                    "--time-format seconds or --time-format spreadsheet",
                )

    def read(cell: str) -> float:
        if cell not in numbers:
            raise Invalid(f"{quote(cell)} is not a number, as the other times are")
        if not abs(seconds := numbers[cell] * unit + origin) < _LATEST:
            raise Invalid(f"{quote(cell)} is too large a time; try --time-format milliseconds")
        return seconds if unit == 1 else round(seconds, 3)

    return column.read(read)


def _split(cell: str) -> tuple[str, float]:
    """Splits a date into the words of its day, and the seconds since that day began in UTC."""
    if not cell:
        raise Invalid("it is empty")
    day, seconds = cell, 0.0
    if clock := _CLOCK.search(cell):
        hours, minutes, rest, half, sign, zone_hours, zone_minutes = clock.groups("")
        if int(hours) > (12 if half else 23):
            raise Invalid(f"{quote(cell)} is not a time; {_ADVICE}")
        hour = int(hours) % 12 + (12 if half.lower() == "p" else 0) if half else int(hours)
        ahead = int(zone_hours or 0) * 60 + int(zone_minutes or 0)
        seconds = (hour * 60 + int(minutes) + (ahead if sign == "-" else -ahead)) * 60
        seconds += float(rest.replace(",", ".") or 0)
        day = f"{cell[: clock.start()]} {cell[clock.end() :]}"
    return " ".join(re.findall(r"\w+", _WEEKDAY.sub("", day))), seconds


def _days(column: Column, cells: dict[str, str]) -> dict[str, float]:
    """Returns when each day began. A day such as 13/01 settles whether 01/02 is in January.

    `cells` has a cell for each day, to name in an error.
    """
    readings: dict[str, dict[str, float]] = {day: {} for day in cells}
    for day, by_format in readings.items():
        for each in _DAY_FORMATS:
            with suppress(Invalid):
                by_format[each] = _by_pattern(day, each)
        if not by_format:
            raise column.error(cells[day], f"{quote(cells[day])} is not a time; {_ADVICE}")
    orders = ({each[:5] for each in by_format} & _ORDERS for by_format in readings.values())
    ruled_out = _ORDERS - _ORDERS.intersection(*filter(None, orders))
    days = {}
    for day, by_format in readings.items():
        meanings = {at for each, at in by_format.items() if each[:5] not in ruled_out}
        if len(meanings) != 1:
            raise column.error(
                cells[day],
                f"the column does not settle whether {quote(cells[day])} has the day or the month "
                "first; say which, as in --time-format '%d/%m/%Y %H:%M:%S'",
            )
        days[day] = meanings.pop()
    return days
