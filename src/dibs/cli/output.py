"""Printing. Whatever a user wrote passes through `printable` on its way to a terminal.

Tables are laid out here because importing rich would take as long as all the rest of a command.
"""

import json
import os
import select
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime

import click

from dibs.model.text import printable

_GAP = "  "
_NARROWEST = 8
_NARROWEST_WRAP = 36
_COLOUR_OF = {
    "running": "cyan",
    "shared": "cyan",
    "completed": "green",
    "free": "green",
    "failed": "red",
    "fault": "red",
    "IDLE": "red",
    "ok": "green",
    "warn": "yellow",
    "fail": "red",
    "timed_out": "red",
    "launch_failed": "red",
    "stopped": "red",
    "lost": "red",
    "pending": "yellow",
    "blocked": "yellow",
    "held": "yellow",
    "stopping": "magenta",
    "evicted": "magenta",
    "cancelled": "bright_black",
}
_NEVER_WRAPPED = (
    "Command",
    "Directory",
    "Snapshot of",
    "Log",
    "Output",
    "socket",
    "fingerprint",
    "home",
    "database",
    "config_dir",
)
_COLOURED_COLUMNS = ("STATUS", "STATE", "OUTCOME")

_outlets: list[Callable[[str], None]] = []


def say(*messages: str) -> None:
    """Prints remarks to standard error, since standard output is only for the result."""
    with suppress(OSError):
        for message in messages:
            if _outlets:
                _outlets[-1](message)
            else:
                print(f"dibs: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def saying_through(outlet: Callable[[str], None]) -> Iterator[None]:
    """Hands every thread's remarks to `outlet`, while a job's terminal has the screen."""
    _outlets.append(outlet)
    try:
        yield
    finally:
        _outlets.remove(outlet)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def line(text: str = "") -> None:
    print(printable(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_result(result: object, as_json: bool, sentence: str) -> None:
    """Prints a command's result as JSON, or else the sentence that sums it up."""
    return print_json(result) if as_json else line(sentence)


def local_time(moment: str | None, full: bool = False) -> str:
    """Formats a time in the reader's zone. Today's times leave out the date."""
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
    room = terminal_width()
    for name, value in shown:
        text = printable(str(value))
        # A path or a command is left whole, to be copied.
        if room and name not in _NEVER_WRAPPED:
            text = _wrap(text, width + len(_GAP), room, True)
        print(styled(name.ljust(width), bold=True) + _GAP + text)


def print_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    elastic: Sequence[str] = (),
    wrapped: str | None = None,
) -> None:
    print("\n".join(lay_out_table(headings, rows, terminal_width(), elastic, wrapped)))


def lay_out_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    room: int | None,
    elastic: Sequence[str] = (),
    wrapped: str | None = None,
    widest: Mapping[str, int] | None = None,
) -> list[str]:
    """Returns a table's lines. If `room` is short, `elastic` columns are cut, and the last ones go.

    The `wrapped` column, which is the last, is never cut: what does not fit goes on below.
    """
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(headings, *cells, strict=True)]
    if widest:
        widths = [min(w, widest.get(name, w)) for name, w in zip(headings, widths, strict=True)]
    if room:
        giving = [n for n, name in enumerate(headings) if name in elastic]
        widths = _fit(widths[:-1] if wrapped else widths, giving, room)

    def lay_out(row: Sequence[str], coloured: bool) -> str:
        padded = [
            styled(
                _pad(cell, width),
                _COLOUR_OF.get(cell) if coloured and name in _COLOURED_COLUMNS else None,
            )
            for name, cell, width in zip(headings, row, widths, strict=False)
        ]
        if room and wrapped:
            padded.append(_wrap(row[-1], sum(widths) + len(_GAP) * len(widths), room, coloured))
        return _GAP.join(padded).rstrip().replace(f"{_GAP}\n", "\n")

    return [styled(lay_out(headings, False), bold=True), *(lay_out(r, True) for r in cells)]


def cut(text: str, room: int | None) -> str:
    """Returns the text as one printable line, no wider than `room`."""
    return _pad(printable(text), room).rstrip() if room else printable(text)


def can_draw() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def _wrap(text: str, column: int, room: int, below_if_need_be: bool) -> str:
    """Wraps a cell: beside the other columns if there is room, and else on lines of its own."""
    if _width(text) <= room - column:
        return text
    from textwrap import wrap

    if room - column >= _NARROWEST_WRAP:
        return f"\n{' ' * column}".join(wrap(text, room - column))
    lines = wrap(text, max(1, room - len(_GAP) * 2)) if below_if_need_be else []
    return "".join(f"\n{_GAP * 2}{part}" for part in lines)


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


def terminal_width() -> int | None:
    """Returns the width to fit. It is None in a pipe, unless COLUMNS is set."""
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
        text += "…" if can_draw() else "~"
    return text + " " * (width - _width(text))


def styled(text: str, colour: str | None = None, bold: bool = False) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if plain or not (colour or bold) or not sys.stdout.isatty():
        return text
    return click.style(text, fg=colour, bold=bold or None)
