"""Durations and Kubernetes quantities, read and written."""

import re
from typing import NewType

from dibs.model.errors import Invalid
from dibs.model.text import quote

# A quantity in thousandths, as Kubernetes holds them, so that sums are exact. A plain `int` of GPUs
# counts cards, and an `Amount` of GPUs says how much of them.
Amount = NewType("Amount", int)
UNIT = Amount(1000)

MAX_DURATION_SECONDS = 10 * 365 * 86400
_MAX_QUANTITY = (2**63 - 1) * UNIT
_MOST_GPUS = 1_000_000

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_WITH_UNITS = "".join(rf"(?:({_NUMBER})\s*{unit}\s*)?" for unit in _SECONDS_IN)
_LIKE_A_CLOCK = r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])"
_QUANTITY = rf"([+-]?)({_NUMBER})\s*(?:[eE]([+-]?[0-9]{{1,3}})|([A-Za-z]*))"

_PREFIXES = "KMGTPE"
_POWER_OF_TEN = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3} | {
    prefix: 3 * place for place, prefix in enumerate(_PREFIXES, 1) if prefix != "K"
}


def parse_duration(value: str | float) -> float:
    """Returns seconds, from a number or from `90s`, `2h30m`, `02:30:00` or `2-00:00:00`."""
    seconds = _read_duration(value) if isinstance(value, str) else value
    if not 0 <= seconds <= MAX_DURATION_SECONDS:
        raise Invalid(f"{quote(value)} is not a duration between 0s and 10 years")
    return float(seconds)


def _read_duration(value: str) -> float:
    text = value.strip().lower()
    if 0 < len(text) <= 64:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if match := re.fullmatch(_WITH_UNITS, text) or re.fullmatch(_LIKE_A_CLOCK, text):
            parts = zip(match.groups(), _SECONDS_IN.values(), strict=True)
            return sum(float(amount or 0) * seconds for amount, seconds in parts)
    raise Invalid(
        f"{quote(value)} is not a duration; write it like 90s, 45m, 2h30m, 1d, 02:30:00 "
        "or 2-00:00:00"
    )


def unit_warnings(option: str, value: object) -> list[str]:
    """Returns a warning if a duration is a bare number, which Slurm would read as minutes."""
    number = f"{value:.15g}" if isinstance(value, float) else str(value).strip()
    if not (re.fullmatch(_NUMBER, number) and float(number)):
        return []
    return [f"{option} has no unit, so it is {number} seconds; the units are s, m, h and d"]


def format_duration(seconds: float) -> str:
    """Writes a duration in its two largest units: `45s`, `2h30m`, `3d4h`."""
    if seconds < 9.95:
        return f"{round(max(seconds, 0.0), 1):g}s"
    left, parts = round(seconds), list[str]()
    for unit, size in _SECONDS_IN.items():
        amount, left = divmod(left, size)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return "".join(parts[:2])


def exact_duration(seconds: float) -> str:
    """Writes a duration with nothing rounded away: `3d`, `1d2h30m`, `0.05s`."""
    if seconds != int(seconds) or not seconds:
        return f"{seconds:.15g}s"
    left, parts = int(seconds), list[str]()
    for unit, size in _SECONDS_IN.items():
        amount, left = divmod(left, size)
        parts.append(f"{amount}{unit}" if amount else "")
    return "".join(parts)


def parse_quantity(value: str | float) -> int:
    """Returns the thousandths in `500m`, `1.5`, `1e3`, `16Gi` or `16GB`, rounded up."""
    text = str(value).strip()
    match = re.fullmatch(_QUANTITY, text) if len(text) <= 64 else None
    scale = match and ((1, int(match[3])) if match[3] else _scale_of(match[4]))
    if not match or not scale:
        raise Invalid(f"{quote(value)} is not a quantity; write it like 2, 1.5, 500m, 16Gi or 16GB")
    factor, power = scale
    whole, _, fraction = match[2].partition(".")
    amount = int(whole + fraction) * factor * UNIT
    power -= len(fraction)
    amount = -(-amount * int(10 ** max(power, 0)) // int(10 ** max(-power, 0)))
    if match[1] == "-" and amount:
        raise Invalid(f"{quote(value)} is negative")
    if amount > _MAX_QUANTITY:
        raise Invalid(f"{quote(value)} is too large")
    return amount


def _scale_of(suffix: str) -> tuple[int, int] | None:
    """Returns a suffix's factor and power of ten, or None if it is unknown."""
    if suffix in _POWER_OF_TEN:
        return 1, _POWER_OF_TEN[suffix]
    if suffix == "B":
        return 1, 0
    if match := re.fullmatch(f"([{_PREFIXES}])(I)?B?", suffix.upper()):
        place = _PREFIXES.index(match[1]) + 1
        return (1024**place, 0) if match[2] else (1, 3 * place)
    return None


def parse_size(value: str | float) -> int:
    """Returns the bytes in a quantity such as `16Gi`."""
    amount = parse_quantity(value)
    if isinstance(value, str) and value.strip().endswith("m"):
        digits = value.strip().removesuffix("m")
        raise Invalid(f"{quote(value)} means thousandths of a byte; write {digits}M or {digits}Mi")
    return -(-amount // UNIT)


def parse_gpus(value: str | float) -> Amount:
    """Returns the amount in `2`, `0.25` or `250m`: whole GPUs, or a part of one.

    A part is rounded down, so that three jobs of a third each fit on one card.
    """
    text = str(value).strip()
    match = re.fullmatch(_QUANTITY, text) if len(text) <= 64 else None
    if not match or match[4] not in (None, "", "m"):
        raise Invalid(f"{quote(value)} is not a count like 2, or a part of one GPU like 0.25")
    exact = round(float(text[:-1]) if match[4] else float(text) * UNIT, 6)
    if match[1] == "-" and float(match[2]):
        raise Invalid(f"{quote(value)} is negative")
    if exact > _MOST_GPUS * UNIT:
        raise Invalid(f"{quote(value)} is too large")
    if exact < 1 and float(match[2]):
        raise Invalid(f"{quote(value)} is less than 0.001, the smallest part of a GPU")
    if exact > UNIT and exact % UNIT:
        fewer = int(exact // UNIT)
        raise Invalid(
            f"{quote(value)} is more than one GPU, and so must be whole; ask for {fewer} or "
            f"{fewer + 1}"
        )
    return Amount(int(exact))


def format_size(size: int) -> str:
    """Writes a size for people, rounded: `79.6Gi`."""
    for place in range(len(_PREFIXES), 0, -1):
        if size >= 1024**place:
            return f"{round(size / 1024**place, 1):g}{_PREFIXES[place - 1]}i"
    return str(size)


def exact_size(size: int) -> str:
    """Writes a size in the largest unit that divides it: `20Gi`, `50G`."""
    units = [(1024**n, f"{prefix}i") for n, prefix in enumerate(_PREFIXES, 1)]
    units += [(1000**n, prefix) for n, prefix in enumerate(_PREFIXES, 1)]
    fitting = (each for each in units if size and size % each[0] == 0)
    unit, name = max(fitting, default=(1, ""))
    return f"{size // unit}{name}"


def describe_size(size: int) -> str:
    """Writes a size for a sentence, where a bare number would have no unit."""
    return format_size(size) if size >= 1024 else f"{size} byte{'' if size == 1 else 's'}"


def as_number(amount: int) -> int | float:
    """Returns thousandths as a number to show or send, which is an `int` if it is whole."""
    return amount / UNIT if amount % UNIT else amount // UNIT


def format_quantity(amount: int) -> str:
    """Writes a quantity so that it reads back exactly: `4`, `500m`, `16Gi`."""
    whole, thousandths = divmod(amount, UNIT)
    if thousandths:
        return f"{amount}m"
    if whole >= 2**20:
        for place in range(len(_PREFIXES), 1, -1):
            for base, mark in ((1024, "i"), (1000, "")):
                if whole % base**place == 0:
                    return f"{whole // base**place}{_PREFIXES[place - 1]}{mark}"
    return str(whole)


def round_down(amount: float, digits: int) -> float:
    """Rounds what is left of something, so that all of it can be had. A sum's error is forgiven."""
    scale = 10.0**digits
    return (amount * scale + 1e-6) // 1 / scale
