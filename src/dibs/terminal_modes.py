"""Follows the modes that a program's output switches on in a terminal, to set or undo them.

Keepers and the command line both use it, so it needs only the standard library.
"""

import re
from typing import Self

_ALTERNATE_SCREENS = (1049, 1047, 47)
# These private modes are on in a fresh terminal: wrapping, and a visible cursor.
_ON_BY_DEFAULT = (7, 25)
# These are off: cursor keys, mouse and focus reports, bracketed paste, and held-back drawing.
_OFF_BY_DEFAULT = (1, 9, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 2004, 2026, 2031, 2048)
_FOLLOWED = frozenset(_ALTERNATE_SCREENS + _ON_BY_DEFAULT + _OFF_BY_DEFAULT)
# The other settings, each with the sequences that change it and the one that undoes them.
_OTHERS = {
    "keypad": (rb"[=>]", b"\x1b>"),
    "key_reports": (rb"\[[<>][0-9]{0,4}u", b"\x1b[<99u"),
    "modified_keys": (rb"\[>4(?:;[0-9]?)?m", b"\x1b[>4m"),
    "cursor_shape": (rb"\[[0-9]? q", b"\x1b[0 q"),
    # Setting the scrolling region moves the cursor, which is therefore saved and put back.
    "region": (rb"\[[0-9;]{0,11}r", b"\x1b7\x1b[r\x1b8"),
    "character_set": (rb"\([0B]", b"\x1b(B"),
}
_CHANGE = re.compile(
    rb"\x1b(?:\[\?(?P<modes>[0-9;]{1,40})(?P<switch>[hl])|"
    + b"|".join(b"(?P<%s>%s)" % (name.encode(), each[0]) for name, each in _OTHERS.items())
    + b")"
)
_LONGEST_CHANGE = 48
_PLAIN_TEXT = b"\x1b[m"


class TerminalModes:
    def __init__(self) -> None:
        self._changed: set[int] = set()  # the private modes that are not as in a fresh terminal
        self._others: dict[str, bytes] = {}  # the last sequence for each
        self._unfinished = b""

    def copy(self) -> Self:
        twin = type(self)()
        twin._changed, twin._others = set(self._changed), dict(self._others)
        twin._unfinished = self._unfinished
        return twin

    @property
    def is_full_screen(self) -> bool:
        return not self._changed.isdisjoint(_ALTERNATE_SCREENS)

    def follow(self, output: bytes) -> None:
        """Takes the next piece of output, which may begin or end in mid-sequence."""
        output, end = self._unfinished + output, 0
        for change in _CHANGE.finditer(output):
            end = change.end()
            if not change["modes"]:
                self._others[str(change.lastgroup)] = change[0]
                continue
            for mode in _FOLLOWED.intersection(map(int, filter(None, change["modes"].split(b";")))):
                if (change["switch"] == b"h") != (mode in _ON_BY_DEFAULT):
                    self._changed.add(mode)
                elif mode in _ALTERNATE_SCREENS:
                    self._changed.difference_update(_ALTERNATE_SCREENS)
                else:
                    self._changed.discard(mode)
        begun = output.rfind(b"\x1b", max(end, len(output) - _LONGEST_CHANGE))
        self._unfinished = output[begun:] if begun >= 0 else b""

    def to_set(self) -> bytes:
        """Returns the output that gives a fresh terminal these modes."""
        others = (each for name, each in self._others.items() if name != "region")
        region = self._others.get("region", b"") if self.is_full_screen else b""
        return self._switches(undo=False) + b"".join(others) + region

    def to_undo(self) -> bytes:
        """Returns the output that gives a terminal with these modes those of a fresh one."""
        others = b"".join(_OTHERS[name][1] for name in self._others)
        return _PLAIN_TEXT + others + self._switches(undo=True)

    def _switches(self, undo: bool) -> bytes:
        return b"".join(
            b"\x1b[?%d%s" % (mode, b"h" if (mode in _ON_BY_DEFAULT) == undo else b"l")
            for mode in sorted(self._changed)
        )
