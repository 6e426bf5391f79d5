"""Rests a node that refuses one Pod after another. Being always free, it would get every job."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from dibs.model.units import format_duration

log = logging.getLogger(__name__)

_REST_SECONDS = 600.0


class NodeHealth:
    def __init__(self, changed: Callable[[str], None]) -> None:
        self._changed = changed
        self.most_failures: int | None = None
        self._failures = Counter[str]()  # in a row, by node
        self._resting: dict[str, tuple[str, asyncio.TimerHandle]] = {}

    def why_resting(self, node: str) -> str | None:
        return self._resting[node][0] if node in self._resting else None

    def note_start(self, node: str) -> None:
        del self._failures[node]

    def note_failure(self, node: str, job_id: str) -> None:
        """The count outlasts a rest, so that a node that is still broken costs one more attempt."""
        self._failures[node] += 1
        failures, most = self._failures[node], self.most_failures
        if most and failures >= most and node not in self._resting:
            why = (
                f"drained for {format_duration(_REST_SECONDS)}: {failures} jobs in a row could "
                f"not start; the last was {job_id}"
            )
            log.warning("%s is %s", node, why)
            timer = asyncio.get_running_loop().call_later(_REST_SECONDS, self._wake, node)
            self._resting[node] = why, timer
            self._changed(node)

    def forget(self, node: str) -> None:
        del self._failures[node]
        self._wake(node)

    def _wake(self, node: str) -> None:
        if rest := self._resting.pop(node, None):
            rest[1].cancel()
            self._changed(node)
