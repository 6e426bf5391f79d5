"""The standard streams of `srun` and `salloc`: a raw terminal, and errors apart from output."""

import errno
import os
import re
import select
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dibs.client.streams.standard_streams import STDIN

# A job has one log. So the `srun` in a job of its own, given this variable, puts its standard error
# between two sequences that change nothing on a terminal, and the `srun` outside takes them out.
MARKS_ERRORS = "DIBS_SLURM_MARKS_ERRORS"
ERRORS_BEGIN, ERRORS_END = b"\x1b[10;29;10;55m", b"\x1b[10;55;10;29m"
_MARK = re.compile(b"(%s|%s)" % (re.escape(ERRORS_BEGIN), re.escape(ERRORS_END)))
_BACKGROUND_PAUSE_SECONDS = 0.5


class MarkedLog:
    """Divides a log into standard output and standard error again."""

    def __init__(self) -> None:
        self._stream, self._held = 1, b""

    def split(self, chunk: bytes) -> Iterator[tuple[int, bytes]]:
        """Yields each piece with the number of its stream. An empty chunk is the log's end."""
        text = self._held + chunk
        tail = text[text.rfind(b"\x1b") :] if b"\x1b" in text and chunk else b""
        is_cut = len(tail) < len(ERRORS_END) and tail in (
            ERRORS_BEGIN[: len(tail)],
            ERRORS_END[: len(tail)],
        )
        self._held = tail if is_cut else b""
        for piece in _MARK.split(text.removesuffix(self._held)):
            if piece in (ERRORS_BEGIN, ERRORS_END):
                self._stream = 2 if piece == ERRORS_BEGIN else 1
            elif piece:
                yield self._stream, piece


def has_input() -> bool:
    """Whether standard input is open, and is anything but /dev/null."""
    with suppress(OSError):
        return not os.path.samestat(os.fstat(STDIN), os.stat(os.devnull))
    return False


@contextmanager
def raw_terminal() -> Iterator[None]:
    """Passes every key on as it is typed, for the length of the block."""
    former = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(STDIN, termios.TCSADRAIN, former)


def read_typed(descriptor: int, most: int) -> bytes:
    """Waits for input, and in the background of a shell for the foreground too."""
    while True:
        try:
            return os.read(descriptor, most)
        except BlockingIOError:
            select.select([descriptor], [], [])
        except OSError as error:
            # That is how a read in the background fails while SIGTTIN is ignored.
            if error.errno != errno.EIO or not os.isatty(descriptor):
                return b""
            time.sleep(_BACKGROUND_PAUSE_SECONDS)
