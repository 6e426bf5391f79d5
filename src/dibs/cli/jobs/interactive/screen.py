"""The user's screen while it shows a job's terminal."""

import re
import threading
from contextlib import suppress

from dibs.cli.jobs.interactive.standard_streams import write_all
from dibs.cli.output import say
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
_LOCK_SECONDS = 1.0


def without_queries(output: bytes) -> bytes:
    return _ONCE_ONLY.sub(rb"\g<kept>", output)


class Screen:
    """Any thread may write to it. Closing it undoes the modes that the output has switched on."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._modes, self._lock = TerminalModes(), threading.RLock()
        self._is_mid_line = self._is_closed = False

    def show(self, output: bytes) -> None:
        with self._lock:
            self._modes.follow(output)
            self._write(output)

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
                say(f"{skipped:,} bytes of output were skipped; `dibs logs` has them")
            self._modes.follow(modes)
            self._write(without_queries(modes))
            self._is_mid_line = False

    def remark(self, message: str) -> None:
        """Shows a line of dibs's own: over the last line, if a program has the whole screen."""
        text = f"dibs: {printable(message)}".encode(errors="replace")
        with self._lock:
            if self._modes.is_full_screen:
                # It goes on the last line, which does not scroll unless the text is let wrap.
                self._write(b"\x1b7\x1b[9999;1H\x1b[0;7m\x1b[?7l\x1b[K%s\x1b[?7h\x1b8" % text)
            else:
                self._write((b"\r\n" if self._is_mid_line else b"") + text + b"\r\n")

    def close(self) -> None:
        # A writer may be stuck on a terminal that takes no more, and that must not hang the exit.
        if self._lock.acquire(timeout=_LOCK_SECONDS):
            with suppress(OSError):
                self._reset()
            self._is_closed = True
            self._lock.release()

    def _reset(self) -> None:
        is_mid_line = self._is_mid_line and not self._modes.is_full_screen
        self._write(self._modes.to_undo() + (b"\r\n" if is_mid_line else b""))
        self._modes, self._is_mid_line = TerminalModes(), False

    def _write(self, output: bytes) -> None:
        if output and not self._is_closed:
            self._is_mid_line = not output.endswith(b"\n")
            write_all(self.descriptor, output)
