"""Spares the jobs of a sweep the work that is the same for each, and has them share its result."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class LastCalls:
    """Remembers the last call of each pure function. Arguments need not be hashable."""

    def __init__(self) -> None:
        self._calls: dict[object, tuple[object, Any]] = {}

    def result(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        last = self._calls.get(function)
        # Tuples compare by identity first, so a large argument that is passed again costs nothing.
        if last is None or last[0] != arguments:
            last = self._calls[function] = arguments, function(*arguments)
        found: T = last[1]
        return found
