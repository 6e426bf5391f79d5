"""The standard input of a job or of a command beside it: a pseudo-terminal, or a pipe."""

import fcntl
import os
import struct
import termios
from contextlib import suppress

from dibs.node.keeper.command import CannotStart, JobAccount

_WINDOW = struct.Struct("HHHH")
_IUTF8 = 0o40000  # so that a backspace erases a whole character


class JobInput:
    """Both ends of it. `ours` never blocks, and of a terminal it also gives the output."""

    def __init__(self, size: tuple[int, int] | None, account: JobAccount | None) -> None:
        """Opens a terminal of so many rows and columns or, without a `size`, a pipe."""
        self.is_terminal, self.has_ended = size is not None, False
        try:
            if size:
                self.ours, self.theirs = os.openpty()
            else:
                self.theirs, self.ours = os.pipe()
        except OSError as error:
            raise CannotStart(f"cannot open its standard input: {error.strerror}") from None
        os.set_blocking(self.ours, False)
        if account:  # the job must own it to open /dev/stdin, or its terminal by name
            os.fchown(self.theirs, account.uid, -1)
        if size:
            os.fchmod(self.theirs, 0o600)
            attributes = termios.tcgetattr(self.theirs)
            attributes[0] |= _IUTF8
            termios.tcsetattr(self.theirs, termios.TCSANOW, attributes)
            self.resize(*size)

    def write(self, data: bytes) -> int:
        """Writes as much as fits, and returns how many bytes that was."""
        if self.has_ended:
            return len(data)
        try:
            return os.write(self.ours, data)
        except BlockingIOError:
            return 0
        except OSError:  # the terminal has been hung up, so nothing will read this
            return len(data)

    def end(self) -> None:
        """Gives the reader of a pipe its end of file. A terminal has a key for that."""
        if not (self.is_terminal or self.has_ended):
            self.has_ended = True
            os.close(self.ours)

    @property
    def size(self) -> tuple[int, int]:
        columns, rows = os.get_terminal_size(self.ours)
        return rows, columns

    def resize(self, rows: int, columns: int) -> None:
        if self.is_terminal:
            with suppress(OSError, struct.error):
                fcntl.ioctl(self.ours, termios.TIOCSWINSZ, _WINDOW.pack(rows, columns, 0, 0))

    def close(self) -> None:
        if not self.has_ended:
            os.close(self.ours)
        os.close(self.theirs)
