"""Drains a node that refuses one Pod after another. Being always free, it would get every job."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from dibs.model.units import format_duration

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 600.0


class NodeHealth:
    def __init__(self, changed: Callable[[str], None]) -> None:
        self._changed = changed
        self.most_failures: int | None = None
        self._failures = Counter[str]()  # in a row, by node
        self._drained: dict[str, tuple[str, asyncio.TimerHandle]] = {}

    def why_drained(self, node: str) -> str | None:
        return self._drained[node][0] if node in self._drained else None

    def note_start(self, node: str) -> None:
        del self._failures[node]

    def note_failure(self, node: str, job_id: str) -> None:
        """Counts a refused Pod. The count outlasts a drain, so one more refusal drains again."""
        self._failures[node] += 1
        failures, most = self._failures[node], self.most_failures
        if most and failures >= most and node not in self._drained:
            why = (
                f"drained for {format_duration(_DRAIN_SECONDS)}: {failures} jobs in a row could "
                f"not start; the last was {job_id}"
            )
            log.warning("%s is %s", node, why)
            timer = asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._undrain, node)
            self._drained[node] = why, timer
            self._changed(node)

    def forget(self, node: str) -> None:
        del self._failures[node]
        self._undrain(node)

    def _undrain(self, node: str) -> None:
        if drain := self._drained.pop(node, None):
            drain[1].cancel()
            self._changed(node)
