"""The user's screen while it shows a job's terminal."""

import os
import re
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dibs.cli.output import write_all
from dibs.model.text import printable
from dibs.terminal_modes import TerminalModes

# These modes have a terminal report its focus, its colours or its size, at once and from then on.
_REPORTING = rb"\x1b\[\?(?:1004|2031|2048)h"
# What must not be shown a second time: a terminal would type its answer into the job, or would
# ring, or overwrite the clipboard.
_ONCE_ONLY = re.compile(
    rb"\x1b\[(?:[>=]?[0-9;]*c|\??[0-9;]*n|\??[0-9;]*\$[pu]|>[0-9]*q|[0-9;]+t|\?[0-9;]*[mSu]|[01]?x)"
    rb"|\x1b\](?:52;|[0-9;]*\?)[^\x07\x1b]*(?:\x07|\x1b\\)"
    rb"|\x1b(?:P[$+]q|_)[^\x1b]*\x1b\\"
    rb"|(?P<kept>\x1b\][^\x07\x1b]*\x07)"
    rb"|\x1bZ|[\x05\x07]|" + _REPORTING
)
# The end of some output that stops in the middle of an escape sequence, or of a character.
_UNFINISHED = re.compile(
    rb"(?:\x1b(?:\[[0-?]*[ -/]*|[ -/]*|[\]P_][^\x07\x1b]*\x1b?)"
    rb"|[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"
)
_LONGEST_SEQUENCE = 4096
# Programs such as top and watch draw over the screen by sending the cursor to a place on it.
_REDRAWS = re.compile(rb"\x1b\[[0-9;]*[Hf]")
_LOCK_SECONDS = 1.0
_WARNING_SECONDS, _REPEAT_SECONDS = 10.0, 2.0


def without_queries(output: bytes) -> bytes:
    return _ONCE_ONLY.sub(rb"\g<kept>", output)


def _unfinished(output: bytes) -> bytes:
    found = _UNFINISHED.search(output[-_LONGEST_SEQUENCE:])
    return found[0] if found else b""


def log_without_queries(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields a terminal's log without its queries, wherever the chunks cut it."""
    rest = b""
    for chunk in chunks:
        rest = _unfinished(output := rest + chunk)
        yield without_queries(output.removesuffix(rest))


class _Warning:
    """A line that is kept in view for some seconds."""

    def __init__(self, message: str) -> None:
        self.message, self.shown_at = message, time.monotonic()
        self.until = self.shown_at + _WARNING_SECONDS
        self.lines_since, self.is_drawn_over, self.unfinished = 0, False, b""


class Screen:
    """Any thread may write to it. Closing it undoes the modes that the output has switched on."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._modes, self._lock = TerminalModes(), threading.RLock()
        self._is_mid_line = self._is_closed = False
        self._warning: _Warning | None = None
        self._covered_rows = 0

    def show(self, output: bytes) -> None:
        with self._lock:
            self._modes.follow(output)
            self._write(output)
            if self._warning:
                self._keep_in_view(self._warning, output)

    def replay(self, output: bytes) -> None:
        """Shows old output, to which no program awaits an answer any more."""
        with self._lock:
            self._modes.follow(output)
            self._write(without_queries(output))
            self._write(b"".join(re.findall(_REPORTING, self._modes.to_set())))

    def start_over(self, modes: bytes, skipped: int) -> None:
        with self._lock:
            self._reset()
            if skipped > 0:
                self.remark(f"{skipped:,} bytes of output were skipped; `dibs logs` has them")
            self._modes.follow(modes)
            self._write(without_queries(modes))
            self._is_mid_line = False

    def remark(self, message: str) -> None:
        """Shows a line of dibs's own: over the last rows, if a program has the whole screen."""
        with self._lock:
            if self._modes.is_full_screen:
                self._cover_last_rows(message)
            else:
                text = f"dibs: {printable(message)}\r\n".encode(errors="replace")
                self._write((b"\r\n" if self._is_mid_line else b"") + text)

    def warn(self, message: str) -> None:
        """Rings the bell and shows a remark, which for some seconds no output can hide."""
        with self._lock:
            self.remark(message)
            was_mid_line = self._is_mid_line
            self._write(b"\x07")
            self._warning, self._is_mid_line = _Warning(message), was_mid_line

    def close(self) -> None:
        # A writer may be stuck on a terminal that takes no more, and that must not hang the exit.
        if self._lock.acquire(timeout=_LOCK_SECONDS):
            with suppress(OSError):
                self._reset()
            self._is_closed = True
            self._lock.release()

    def _keep_in_view(self, warning: _Warning, output: bytes) -> None:
        if (now := time.monotonic()) > warning.until:
            self._warning = None
            return
        warning.lines_since += output.count(b"\n")
        output = warning.unfinished + output
        warning.is_drawn_over |= bool(_REDRAWS.search(output))
        warning.unfinished = _unfinished(output)
        if warning.unfinished:
            return
        if warning.is_drawn_over or self._modes.is_full_screen:
            self._cover_last_rows(warning.message)
        elif warning.lines_since >= self._size().lines and now > warning.shown_at + _REPEAT_SECONDS:
            warning.lines_since, warning.shown_at = 0, now
            self.remark(warning.message)

    def _cover_last_rows(self, message: str) -> None:
        """Draws a message over the foot of the screen, and leaves the cursor where it was."""
        columns, rows = self._size()
        lines = textwrap.wrap(f"dibs: {printable(message)}", columns, break_on_hyphens=False)
        # No part of an earlier, longer message may stay above it.
        lines = ([""] * (self._covered_rows - len(lines)) + lines)[-rows:]
        self._covered_rows = len(lines)
        drawn = b"".join(
            b"\x1b[%d;1H\x1b[m\x1b[K\x1b[7m%s" % (row, line.encode(errors="replace"))
            for row, line in enumerate(lines, rows - len(lines) + 1)
        )
        # The last row does not scroll unless the text is let wrap.
        self._write(b"\x1b7\x1b[?7l%s\x1b[?7h\x1b8" % drawn)

    def _size(self) -> os.terminal_size:
        with suppress(OSError):
            if all(size := os.get_terminal_size(self.descriptor)):
                return size
        return os.terminal_size((80, 24))

    def _reset(self) -> None:
        is_mid_line = self._is_mid_line and not self._modes.is_full_screen
        self._write(self._modes.to_undo() + (b"\r\n" if is_mid_line else b""))
        self._modes, self._is_mid_line, self._covered_rows = TerminalModes(), False, 0

    def _write(self, output: bytes) -> None:
        if output and not self._is_closed:
            self._is_mid_line = not output.endswith(b"\n")
            write_all(self.descriptor, output)
