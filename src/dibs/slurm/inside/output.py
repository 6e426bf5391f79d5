"""The output of tasks: cut at line ends, labelled, and written to files."""

import os

_LONGEST_LINE = 64 * 1024


class Lines:
    """Holds back an unfinished line, so that the lines of several tasks do not run together."""

    def __init__(self, label: str, is_unbuffered: bool) -> None:
        self._label, self._is_unbuffered = label.encode(), is_unbuffered
        self._held, self._is_in_line = b"", False

    def take(self, data: bytes) -> bytes:
        """Returns what is to be written now. Empty `data` is the end of the output."""
        held, end = self._held + data, len(self._held) + len(data)
        if data and not self._is_unbuffered and end < _LONGEST_LINE:
            # A progress bar ends its lines with a carriage return.
            end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
        due, self._held = held[:end], held[end:]
        if not self._label:
            return due
        if due:
            start = b"" if self._is_in_line else self._label
            self._is_in_line = not due.endswith(b"\n")
            due = start + due[:-1].replace(b"\n", b"\n" + self._label) + due[-1:]
        return due + b"\n" if self._is_in_line and not data else due


def open_output(path: str, appends: bool, umask: int) -> int:
    """Opens a file that several may write to at once, and makes its folder if need be."""
    os.makedirs(os.path.dirname(path), 0o777 & ~umask, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
    return os.open(path, flags, 0o666 & ~umask)
