"""Reads a sweep as it is typed, in a terminal or in the dashboard: `lr=0.1,0.2`, `seed=1..5`."""

import re
from collections.abc import Iterable
from typing import NoReturn

from dibs.model.errors import Invalid
from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.model.text import quote

_WHOLE = "-?[0-9]{1,18}"
_RANGE = re.compile(rf"({_WHOLE})\.\.({_WHOLE})(?:\.\.({_WHOLE}))?")
# Numbers with two dots or more between them, or a step after them, were surely meant as a range.
_LIKE_A_RANGE = re.compile(r"[-+.]?[0-9][-+0-9.e: ]*", re.IGNORECASE)
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
# A quote that follows a letter or a digit is an apostrophe, or an inch.
_QUOTED = r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'(?:\\.|(?<=\w)'(?=\w)|[^'\\])*')"""
_TOKEN = rf"""{_QUOTED}|(?P<mark>[][(){{}},]|(?<!\w)['"])|."""


def read_axes(entries: Iterable[str]) -> dict[str, list[str]]:
    """Returns the values of each name."""
    axes: dict[str, list[str]] = {}
    count = 0
    for entry in entries:
        name, _, listed = entry.partition("=")
        if not name or not listed:
            raise Invalid(f"{quote(entry)} is not like lr=1e-3,3e-4")
        if name in axes:
            raise Invalid(f"{quote(name)} is given twice; put its values in one list")
        if listed.endswith(",") and not listed.endswith("\\,"):
            raise Invalid(
                f"{quote(entry)} ends in a comma; put no space after one, and an empty value first"
            )
        try:
            values = _split(name, listed, escapable=",")
        except Invalid:
            # Where all brackets pair up, their backslashes are the value's own, as in a regex.
            values = _split(name, listed, escapable=",()[]{}'\"")
        axes[name] = expand(name, values)
        # There are at least this many combinations, so many long ranges are never all spelled out.
        if (count := count + len(axes[name]) - 1) >= MAX_BATCH_JOBS:
            raise Invalid(f"these make over {MAX_BATCH_JOBS:,} jobs, the most in a sweep")
    return axes


def _split(name: str, listed: str, escapable: str) -> list[str]:
    """Splits at the commas outside brackets and quotes, which stay in the values."""
    values: list[list[str]] = [[]]
    opened: list[str] = []
    tokens = re.compile(rf"\\(?P<escaped>[{re.escape(escapable)}])|{_TOKEN}", re.DOTALL)
    for token in tokens.finditer(listed):
        mark = token["mark"]
        if mark == "," and not opened:
            values.append([])
            continue
        if mark in ("'", '"'):
            _refuse(name, f"its {mark} is never closed", mark)
        if mark in _CLOSERS:
            opened.append(mark)
        elif mark in _CLOSERS.values() and not (opened and _CLOSERS[opened.pop()] == mark):
            _refuse(name, f"its {mark} closes no bracket of its kind", mark)
        values[-1].append(token["escaped"] or token[0].replace("\\,", ","))
    if opened:
        _refuse(name, f"its {opened[-1]} is never closed", opened[-1])
    return ["".join(value) for value in values]


def _refuse(name: str, cause: str, mark: str) -> NoReturn:
    raise Invalid(
        f"{quote(name)} cannot be split into values: {cause}; write \\{mark} for a plain one"
    )


def expand(name: str, values: list[str]) -> list[str]:
    """Spells out the ranges among the values, as a shell does `{1..5}`."""
    expanded: list[str] = []
    for value in values:
        if found := _RANGE.fullmatch(value.strip()):
            expanded += _numbers(name, MAX_BATCH_JOBS - len(expanded), *found.groups("1"))
        elif ".." in value and _LIKE_A_RANGE.fullmatch(value.strip()):
            raise Invalid(
                f"{quote(value)} is not a range of whole numbers, like 1..5 or 0..100..10; list "
                "the values, or write \\.. for two plain dots"
            )
        else:
            expanded.append(value.replace("\\..", "..") if _is_escaped(value) else value)
    return expanded


def _is_escaped(value: str) -> bool:
    """Whether a backslash only keeps the value from being a range. A regex keeps its own."""
    return _LIKE_A_RANGE.fullmatch(value.replace("\\..", "..")) is not None


def _numbers(name: str, room: int, first: str, last: str, step: str) -> list[str]:
    if not (stride := abs(int(step))):
        raise Invalid(f"the range of {quote(name)} has a step of 0")
    direction = 1 if int(first) <= int(last) else -1
    numbers = range(int(first), int(last) + direction, stride * direction)
    if len(numbers) > room:
        raise Invalid(
            f"{quote(name)} has over {MAX_BATCH_JOBS:,} values, the most jobs that a sweep may hold"
        )
    is_padded = any(re.match("-?0[0-9]", end) for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 1
    return [f"{number:0{width}}" for number in numbers]
