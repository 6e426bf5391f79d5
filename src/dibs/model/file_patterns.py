"""The patterns that name a job's output files, such as `logs/{name}-{number}.out`.

They are written as Python's format strings are: `{index:03}` pads with zeros, and `{{` is a brace.
The command line imports this module, so it uses only the standard library.
"""

import re
from collections.abc import Iterator, Mapping

from dibs.model.errors import Invalid
from dibs.model.text import quote

# What a pattern may name, besides the values of its job's sweep.
OWN_NAMES = ("number", "id", "group_number", "group", "name", "user", "attempt", "node", "rank")

_LONGEST = 4096
_PIECE = (  # compiled only when a job has a pattern
    r"(?a)(?P<brace>\{\{|\}\})|\{(?P<name>[A-Za-z_][\w.-]*)(?::0?(?P<width>[1-9][0-9]?)d?)?\}|[{}]"
)


def escaped(text: str) -> str:
    """Returns the pattern that stands for exactly this text."""
    return text.replace("{", "{{").replace("}", "}}")


def check_pattern(pattern: str) -> str:
    """Returns the pattern, or raises `Invalid` if it could name no file."""
    if not pattern:
        raise Invalid("it is empty; name a file, or write none")
    if "\0" in pattern or len(pattern) > _LONGEST:
        raise Invalid(f"it has a NUL character, or is over {_LONGEST} characters long")
    if pattern.endswith("/"):
        raise Invalid(f"{quote(pattern)} is a folder; add a file's name, such as {{number}}.out")
    if any(not (piece["brace"] or piece["name"]) for piece in re.finditer(_PIECE, pattern)):
        raise Invalid(
            f"{quote(pattern)} has a brace that is not part of a placeholder like {{number}} or "
            "{index:03}; write it twice for a plain one"
        )
    return pattern


def names_in_pattern(pattern: str) -> Iterator[str]:
    return (piece["name"] for piece in re.finditer(_PIECE, pattern) if piece["name"])


def fill_pattern(pattern: str, values: Mapping[str, str]) -> str:
    """Returns the path that a pattern names. A placeholder without a value stays as it is written.

    A value never leads into another folder: its slashes become `_`. Only digits are padded.
    """

    def filled(piece: re.Match[str]) -> str:
        if piece["brace"]:
            return piece[0][0]
        if (value := values.get(piece["name"])) is None:
            return piece[0]
        if value.isdecimal():
            return value.zfill(int(piece["width"] or 0))
        return "_" * len(value) if value in (".", "..") else value.replace("/", "_")

    return re.sub(_PIECE, filled, pattern)
