"""Reads the symbols in a file name such as `%x-%5j.out`, alike for a batch job and for a step."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

NO_ARRAY_INDEX = "4294967294"  # what Slurm writes for %a outside an array

_SYMBOL = re.compile(r"%%|%0*+([0-9]*)([AaJjNnstux])")
_OF_NUMBERS = "AaJjnst"
_OF_A_TASK_OR_NODE = "tnN"
_MOST_DIGITS = 10


class FileSymbol(NamedTuple):
    letter: str
    width: int  # to which zeros pad a number

    def padded(self, value: str) -> str:
        """Returns its value as it is written. Of `123.4`, the job's number is padded."""
        number, dot, step = value.partition(".")
        return number.zfill(self.width) + dot + step if number.isdecimal() else value


def pieces_of(pattern: str) -> Iterator[str | FileSymbol]:
    """Yields a pattern's plain text and its symbols. A backslash turns every symbol off."""
    if "\\" in pattern:
        yield pattern.replace("\\", "")
        return
    at = 0
    for found in _SYMBOL.finditer(pattern):
        yield pattern[at : found.start()]
        if (letter := found[2]) is None:
            yield "%"
        else:
            width = int(found[1][:3] or 0) if letter in _OF_NUMBERS else 0
            yield FileSymbol(letter, min(width, _MOST_DIGITS))
        at = found.end()
    yield pattern[at:]


def fill_letters(pattern: str, values: Mapping[str, str]) -> str:
    """Returns the path that a pattern names, given the value of each of its letters."""
    return "".join(
        piece if isinstance(piece, str) else piece.padded(values[piece.letter])
        for piece in pieces_of(pattern)
    )


def is_opened_on_nodes(pattern: str) -> bool:
    """Whether a pattern names a file for each task or node. `srun` itself opens any other."""
    symbols = (piece for piece in pieces_of(pattern) if isinstance(piece, FileSymbol))
    return any(symbol.letter in _OF_A_TASK_OR_NODE for symbol in symbols)
