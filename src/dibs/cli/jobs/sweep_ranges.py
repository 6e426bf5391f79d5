"""Expands the ranges among a sweep's values, such as `1..5`, as a shell expands `{1..5}`."""

import re

import click

from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.model.text import quote

_WHOLE = "-?[0-9]{1,18}"
_RANGE = re.compile(rf"({_WHOLE})\.\.({_WHOLE})(?:\.\.({_WHOLE}))?")
# Numbers with two dots or more between them, or a step after them, were surely meant as a range.
_LIKE_A_RANGE = re.compile(r"[-+.]?[0-9][-+0-9.e: ]*", re.IGNORECASE)


def expand(name: str, values: list[str]) -> list[str]:
    expanded: list[str] = []
    for value in values:
        if found := _RANGE.fullmatch(value.strip()):
            expanded += _numbers(name, MAX_BATCH_JOBS - len(expanded), *found.groups("1"))
        elif ".." in value and _LIKE_A_RANGE.fullmatch(value.strip()):
            raise click.BadParameter(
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
        raise click.BadParameter(f"the range of {quote(name)} has a step of 0")
    direction = 1 if int(first) <= int(last) else -1
    numbers = range(int(first), int(last) + direction, stride * direction)
    if len(numbers) > room:
        raise click.BadParameter(
            f"{quote(name)} has over {MAX_BATCH_JOBS:,} values, the most jobs that a sweep may hold"
        )
    is_padded = any(re.match("-?0[0-9]", end) for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 1
    return [f"{number:0{width}}" for number in numbers]
