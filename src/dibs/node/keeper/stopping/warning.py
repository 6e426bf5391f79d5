"""When a job is sent its `warn_signal`, ahead of its time limit."""

import math
from typing import Any


class LimitWarning:
    """It is given once. Only a limit that moves so far off that it was premature earns another."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.signal: int | None = options.get("warn_signal")
        self._before: float = options.get("warn_before", 0.0)
        self._is_given = False

    def take_if_due(self, ran: float, limit: float) -> bool:
        """Returns whether to send it now, to a job that has run for so many seconds."""
        was_given, self._is_given = self._is_given, ran >= self._moment(limit)
        return self._is_given and not was_given

    def seconds_to_go(self, ran: float, limit: float) -> float:
        return math.inf if self._is_given else self._moment(limit) - ran

    def _moment(self, limit: float) -> float:
        # At its very start, a job would die of a signal that it has yet to trap.
        return limit - self._before if self._before < limit else limit / 2
