"""Numbers as references: `123` for a job or a group, and `123_4` for one job of an array.

Jobs and groups draw from one sequence, so no number stands for both. Each number also gives an id.
"""

import re
from typing import NamedTuple

# Says that what follows is a number, even if a name or an id looks the same.
EXACT = "number:"
_REFERENCE = re.compile(rf"(?:{EXACT})?([1-9][0-9]{{0,14}})(?:_([0-9]{{1,15}}))?")


class Numbered(NamedTuple):
    number: int
    array_index: int | None = None

    def __str__(self) -> str:
        return f"{self.number}" + ("" if self.array_index is None else f"_{self.array_index}")

    @property
    def exact(self) -> str:
        """The reference that can mean nothing else."""
        return f"{EXACT}{self}"


def read_number(reference: str) -> Numbered | None:
    """Returns what a reference says if it is taken for a number, or None if it cannot be one."""
    if not (found := _REFERENCE.fullmatch(reference)):
        return None
    return Numbered(int(found[1]), int(found[2]) if found[2] else None)


def scrambled_id(installation: str, number: int) -> str:
    """Returns the id of a job's number. Ids never repeat, and differ from their first digit.

    Of the 16 ids that belong to a number, it takes the first that starts with a letter, so that
    the start of an id is not mistaken for a number.
    """
    first = number + int(installation[:8], 16)
    for candidate in range(first, first + 2**32, 2**28):
        mixed = candidate & 0xFFFFFFFF
        mixed = (mixed ^ mixed >> 16) * 0x7FEB352D & 0xFFFFFFFF
        mixed = (mixed ^ mixed >> 16) * 0x846CA68B & 0xFFFFFFFF
        if mixed >= 0xA0000000:
            break
    return f"{mixed ^ mixed >> 16:08x}"
