"""This command's own standard input and output, and what a job is told of its terminal."""

import fcntl
import os
import select
import stat
import sys
import termios
from contextlib import suppress
from typing import Any, TextIO

from dibs.model.shells import command_for_shell
from dibs.model.text import os_to_wire

STDIN = 0
_PLAIN_SIZE = 24, 80


def shell_command() -> list[str]:
    return command_for_shell(os_to_wire(os.environ.get("SHELL") or "bash"))


def is_terminal(out: TextIO) -> bool:
    """Whether a job gets a terminal. One would change the bytes that go to a pipe or a file."""
    return os.isatty(STDIN) and out.isatty()


def terminal_size() -> tuple[int, int]:
    """Returns rows and columns, or 24 by 80 if there is no terminal, or it claims none."""
    with suppress(OSError):
        columns, rows = os.get_terminal_size(STDIN)
        if rows and columns:
            return rows, columns
    return _PLAIN_SIZE


def terminal_variables() -> dict[str, str]:
    """Returns the variables that say what kind of terminal this is."""
    names = (name for name in ("TERM", "COLORTERM") if os.environ.get(name))
    return {name: os_to_wire(os.environ[name]) for name in names}


def with_terminal(body: dict[str, Any]) -> dict[str, Any]:
    """Returns a request for a job with a terminal like this one, wherever it runs."""
    like_this = [f"{name}={value}" for name, value in terminal_variables().items()]
    body = body | {"terminal": terminal_size()}
    return body | {"env": [*like_this, *body.get("env", ())]} if like_this else body


def has_piped_input() -> bool:
    """Whether input from a pipe or a file waits to be read. It takes none, and never blocks."""
    with suppress(OSError):
        found = os.fstat(STDIN)
        if stat.S_ISREG(found.st_mode):  # one that is partly read feeds a loop around this command
            return found.st_size > 0 and os.lseek(STDIN, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(found.st_mode) or stat.S_ISSOCK(found.st_mode):
            return int.from_bytes(fcntl.ioctl(STDIN, termios.FIONREAD, bytes(4)), sys.byteorder) > 0
    return False


def read_input(most: int) -> bytes:
    """Waits for input, even if another program has left the descriptor non-blocking."""
    while True:
        try:
            return os.read(STDIN, most)
        except BlockingIOError:
            select.select([STDIN], [], [])
