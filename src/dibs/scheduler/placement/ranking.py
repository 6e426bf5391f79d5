"""Machines in some order, kept up as they change."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from typing import Any

from dibs.scheduler.placement.machine import Machine

# Whatever orders the machines, and last the machine's name.
Entry = tuple[Any, ...]


class Ranking:
    """It is sorted only when asked, since most changes are undone before the next search."""

    def __init__(self, key: Callable[[Machine], Entry | None], machines: Iterable[Machine]) -> None:
        self._key = key
        self._sorted: list[Entry] = []
        self._entries: dict[Machine, Entry | None] = {}
        self.changed = set(machines)

    def forget(self, machine: Machine) -> None:
        self.changed.discard(machine)
        if entry := self._entries.pop(machine, None):
            del self._sorted[bisect_left(self._sorted, entry)]

    def entries(self) -> list[Entry]:
        """A machine whose key is None is left out."""
        while self.changed:
            machine = self.changed.pop()
            if (entry := self._key(machine)) != (before := self._entries.get(machine)):
                if before:
                    del self._sorted[bisect_left(self._sorted, before)]
                if entry:
                    insort(self._sorted, entry)
                self._entries[machine] = entry
        return self._sorted
