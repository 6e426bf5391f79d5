"""The options that make one submission a sweep or an array."""

import re
from typing import NoReturn

import click

from dibs.cli.common import TEXT, F
from dibs.cli.job_options import max_parallel_option
from dibs.model.text import quote

_CLOSERS = {"[": "]", "{": "}", "(": ")"}
# A quote that follows a letter or a digit is an apostrophe, or an inch.
_QUOTED = r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'(?:\\.|(?<=\w)'(?=\w)|[^'\\])*')"""
_TOKEN = rf"""{_QUOTED}|(?P<mark>[][(){{}},]|(?<!\w)['"])|."""


def _axes(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[str]] | None:
    axes: dict[str, list[str]] = {}
    for entry in given:
        name, _, listed = entry.partition("=")
        if not name or not listed:
            raise click.BadParameter(f"{quote(entry)} is not like lr=1e-3,3e-4")
        if name in axes:
            raise click.BadParameter(f"{quote(name)} is given twice; put its values in one list")
        if listed.endswith(",") and not listed.endswith("\\,"):
            raise click.BadParameter(
                f"{quote(entry)} ends in a comma; put no space after one, and an empty value first"
            )
        try:
            axes[name] = _split(name, listed, escapable=",")
        except click.BadParameter:
            # Where all brackets pair up, their backslashes are the value's own, as in a regex.
            axes[name] = _split(name, listed, escapable=",()[]{}'\"")
    return axes or None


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
    raise click.BadParameter(
        f"{quote(name)} cannot be split into values: {cause}; write \\{mark} for a plain one"
    )


def sweep_options(command: F) -> F:
    for option in (
        max_parallel_option,
        click.option("--array", metavar="0-99", type=TEXT, help="A job for each {index}."),
        click.option(
            "--sweep",
            metavar="NAME=A,B,...",
            type=TEXT,
            multiple=True,
            callback=_axes,
            help="A job for each combination, with {NAME} filled in.",
        ),
    ):
        command = option(command)
    return command
