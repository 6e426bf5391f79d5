"""Output as the lines that a terminal shows of it, where a progress bar is one line."""

import re
from collections.abc import Iterable, Iterator

ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]?|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)"
)
# A newline, or a move up by so many rows, as nested and multi-line progress bars make.
ROW_MOVE = re.compile(rb"\n|\x1b\[([0-9]{0,4})[AF]")
CURSOR_UP = re.compile(rb"\x1b\[([0-9]{0,4})[AF]")
LONGEST_MOVE_BYTES = 7

_TO_FIRST_COLUMN = re.compile(rb"\x1b\[[01]?G|\x08{8,}")
_ERASE = re.compile(rb"\x1b\[[02]?[KJ]")
_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]{0,32})?\Z|\x08{1,7}\Z")
_ROWS_IN_REACH = 100  # the furthest that the cursor goes up
_LONGEST_ROW_BYTES = 16 * 2**20  # of a longer row, the end is kept
_BYTES_IN_REACH = 2**20  # no progress bar moves up past so much
_MOST_STYLE_BYTES = 256


class TerminalRows:
    """Follows the cursor through output. A row that is drawn again keeps only its last drawing."""

    def __init__(self, reach: int = _ROWS_IN_REACH) -> None:
        self._reach = reach
        self._rows, self._at = [bytearray()], 0
        self._at_first_column = True
        self._styles = b""  # written at the first column, and so part of the next drawing
        self._held = b""  # the start of a sequence that the next chunk completes

    def feed(self, chunk: bytes) -> list[bytearray]:
        """Takes more output, and returns the rows that the cursor can no longer reach."""
        chunk = self._held + chunk
        unfinished = _UNFINISHED.search(chunk, max(0, len(chunk) - 40))
        cut = unfinished.start() if unfinished else len(chunk)
        chunk, self._held = chunk[:cut], chunk[cut:]
        if b"\x08" in chunk or (b"\x1b" in chunk and b"G" in chunk):
            chunk = _TO_FIRST_COLUMN.sub(b"\r", chunk)
        pieces = CURSOR_UP.split(chunk) if b"\x1b" in chunk else [chunk]
        self._write_lines(pieces[0])
        for count, text in zip(pieces[1::2], pieces[2::2], strict=True):
            highest = max(0, len(self._rows) - 1 - self._reach)
            self._at = max(highest, self._at - int(count or 1))
            self._at_first_column = True
            self._write_lines(text)
        settled = max(0, len(self._rows) - 1 - self._reach)
        above = sum(map(len, self._rows[settled : self._at]))
        while above > _BYTES_IN_REACH:
            above, settled = above - len(self._rows[settled]), settled + 1
        done, self._rows[:settled] = self._rows[:settled], []
        self._at -= settled
        return done

    def rest(self) -> bytes:
        """Returns the rows that are still in reach, with a newline between each two."""
        return b"\n".join(self._rows)

    def cursor(self) -> bytes:
        """Returns what must follow `rest`, if further output is to go on where this left off."""
        up = len(self._rows) - 1 - self._at
        move = b"\x1b[%dA" % up if up else b""
        if self._at_first_column:
            return move + b"\r" + self._styles + self._held
        return (move + b"\r" + self._rows[self._at] if up else b"") + self._held

    def _write_lines(self, text: bytes) -> None:
        first, *others = text.split(b"\n")
        self._write(first)
        for line in others:
            if self._styles:
                self._rows[self._at] += self._styles
            self._at, self._at_first_column, self._styles = self._at + 1, True, b""
            if self._at == len(self._rows):
                self._rows.append(bytearray())
            self._write(line)

    def _write(self, text: bytes) -> None:
        """Writes text that stays on its row."""
        end = len(text)
        start = text.rfind(b"\r") + 1
        while start and not _draws(text[start:end]):
            end = start - 1
            start = text.rfind(b"\r", 0, end) + 1
        drawing, row = text[start:end], self._rows[self._at]
        if not (start or self._at_first_column):
            row += drawing
        elif _draws(drawing):
            row[:] = self._styles + drawing
            self._at_first_column, self._styles = False, b""
        else:
            self._styles = (self._styles + drawing)[-_MOST_STYLE_BYTES:]
        del row[:-_LONGEST_ROW_BYTES]
        if end < len(text):
            self._at_first_column = True
            self._styles = text[text.rfind(b"\r") + 1 :][-_MOST_STYLE_BYTES:]


def _draws(text: bytes) -> bool:
    """Whether the text, written at the first column, replaces what its row showed."""
    if not text.startswith(b"\x1b"):
        return bool(text)
    return bool(ESCAPE.sub(b"", text) or _ERASE.search(text))


def shown_lines(chunks: Iterable[bytes], reach: int = _ROWS_IN_REACH) -> Iterator[bytes]:
    """Yields the lines that a terminal shows of the output, without their newlines.

    With a `reach` of 0, each line is yielded as soon as it ends.
    """
    rows = TerminalRows(reach)
    for chunk in chunks:
        yield from map(bytes, rows.feed(chunk))
    if rest := rows.rest():
        yield from rest.removesuffix(b"\n").split(b"\n")


def plain_text(line: bytes) -> str:
    """Returns a line's text, without its colours and other escape sequences."""
    return (ESCAPE.sub(b"", line) if b"\x1b" in line else line).decode(errors="replace")
