"""The output of tasks: cut at line ends, labelled, and written to the files that patterns name."""

import os
import re
from collections.abc import Mapping

_LONGEST_LINE = 64 * 1024
_PLACEHOLDER = re.compile(r"%([0-9]*)(.)", re.DOTALL)
_WIDEST = 10
_OF_A_TASK_OR_NODE = "tnN"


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


def is_opened_on_nodes(pattern: str) -> bool:
    """Whether a pattern names a file for each task or node. `srun` itself opens any other."""
    letters = (found[2] for found in _PLACEHOLDER.finditer(pattern))
    return "\\" not in pattern and any(letter in _OF_A_TASK_OR_NODE for letter in letters)


def fill_letters(pattern: str, values: Mapping[str, str]) -> str:
    """Returns the path that a pattern such as `%j-%2t.out` names, given each letter's value."""
    if "\\" in pattern:  # Slurm then fills in nothing
        return pattern.replace("\\", "")

    def filled(found: re.Match[str]) -> str:
        if (value := "%" if found[2] == "%" else values.get(found[2])) is None:
            return found[0]
        if found[2] == "J":
            job, dot, step = value.partition(".")
            return job.zfill(min(int(found[1][:4] or 0), _WIDEST)) + dot + step
        if value.isdecimal():
            return value.zfill(min(int(found[1][:4] or 0), _WIDEST))
        return value.replace("/", "_")

    return _PLACEHOLDER.sub(filled, pattern)


def open_output(path: str, appends: bool, umask: int) -> int:
    """Opens a file that several may write to at once, and makes its folder if need be."""
    os.makedirs(os.path.dirname(path), 0o777 & ~umask, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
    return os.open(path, flags, 0o666 & ~umask)
