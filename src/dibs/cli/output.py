"""Printing. Whatever a user wrote passes through `printable` on its way to a terminal.

Tables are laid out here because importing rich would take as long as all the rest of a command.
"""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import click

from dibs.model.text import printable

_GAP = "  "
_NARROWEST = 8
_COLOUR_OF = {
    "running": "cyan",
    "completed": "green",
    "free": "green",
    "failed": "red",
    "fault": "red",
    "timed_out": "red",
    "launch_failed": "red",
    "lost": "red",
    "pending": "yellow",
    "blocked": "yellow",
    "held": "yellow",
    "stopping": "magenta",
    "cancelled": "bright_black",
}
_COLOURED_COLUMNS = ("STATUS", "STATE", "OUTCOME")


def say(message: str) -> None:
    """A remark beside the result, which alone goes to standard output."""
    with suppress(OSError):
        print(f"dibs: {printable(message)}", file=sys.stderr, flush=True)


def line(text: str = "") -> None:
    print(printable(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def local_time(moment: str | None, full: bool = False) -> str:
    """In the reader's time zone; today's times leave out the date."""
    if moment is None:
        return "-"
    here = datetime.fromisoformat(moment).astimezone()
    if full:
        return here.strftime("%Y-%m-%d %H:%M:%S %z")
    today = here.date() == datetime.now().astimezone().date()
    return here.strftime("%H:%M:%S" if today else "%b %d %H:%M")


def print_fields(fields: Sequence[tuple[str, object]]) -> None:
    shown = [(name, value) for name, value in fields if value not in (None, "")]
    width = max(len(name) for name, _ in shown)
    for name, value in shown:
        print(_styled(name.ljust(width), bold=True) + _GAP + printable(str(value)))


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], elastic: Sequence[str] = ()
) -> None:
    """On a narrow terminal the `elastic` columns give way first, and then the last ones go."""
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(headings, *cells, strict=True)]
    if room := _terminal_width():
        widths = _fit(widths, [n for n, name in enumerate(headings) if name in elastic], room)
    laid_out = [_styled(_GAP.join(map(_pad, headings, widths)).rstrip(), bold=True)]
    for row in cells:
        padded = (
            _styled(_pad(cell, width), _COLOUR_OF.get(cell) if name in _COLOURED_COLUMNS else None)
            for name, cell, width in zip(headings, row, widths, strict=False)
        )
        laid_out.append(_GAP.join(padded).rstrip())
    print("\n".join(laid_out))


def _fit(widths: list[int], elastic: list[int], room: int) -> list[int]:
    def excess(some: list[int]) -> int:
        return sum(some) + len(_GAP) * (len(some) - 1) - room

    least = [min(w, _NARROWEST) if n in elastic else w for n, w in enumerate(widths)]
    while len(least) > 1 and excess(least) > 0:
        least.pop()
    widths = [min(width, room) for width in widths[: len(least)]]
    while excess(widths) > 0:
        widths[max((n for n in elastic if n < len(widths)), key=widths.__getitem__)] -= 1
    return widths


def _terminal_width() -> int | None:
    """None in a pipe, where nothing is cut unless COLUMNS asks for it."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal():
        return int(columns)
    with suppress(OSError, ValueError):
        return os.get_terminal_size(sys.stdout.fileno()).columns
    return None


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def _pad(text: str, width: int) -> str:
    if _width(text) > width:
        text = text[:width]
        while text and _width(text) > width - 1:
            text = text[:-1]
        text += "…" if (sys.stdout.encoding or "").lower().startswith("utf") else "~"
    return text + " " * (width - _width(text))


def _styled(text: str, colour: str | None = None, bold: bool = False) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if plain or not (colour or bold) or not sys.stdout.isatty():
        return text
    return click.style(text, fg=colour, bold=bold or None)
