"""Slows down whoever keeps sending unknown tokens. A valid token is never slowed down."""

import asyncio
import logging
import time
from collections.abc import Callable

from dibs.model.errors import TooManyTries

log = logging.getLogger(__name__)

_FREE_GUESSES = 5
_STEP_SECONDS, _LONGEST_STEP_SECONDS = 0.05, 1.0
_LONGEST_WAIT_SECONDS = 5.0
_FORGIVEN_AFTER_SECONDS = 60.0
_MOST_SOURCES = 10_000


class AuthThrottle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each source's number of wrong guesses, and when its last is answered. Oldest first.
        self._sources: dict[str, tuple[int, float]] = {}

    async def slow_down(self, source: str) -> None:
        await asyncio.sleep(self.delay_for(source))

    def delay_for(self, source: str) -> float:
        """Counts a wrong guess, and returns how long its answer must wait.

        A source's delays add up, so that guessing in parallel gains nothing.
        """
        now = self._clock()
        count, answered = self._sources.get(source, (0, now))
        if answered - now > _LONGEST_WAIT_SECONDS:
            raise TooManyTries("too many unknown tokens have come from you; wait a few seconds")
        count = 1 if now - answered > _FORGIVEN_AFTER_SECONDS else count + 1
        if count == _FREE_GUESSES + 1:
            log.warning("%s keeps sending unknown tokens; its answers are slowed down", source)
        step = min(max(0, count - _FREE_GUESSES) * _STEP_SECONDS, _LONGEST_STEP_SECONDS)
        self._sources.pop(source, None)
        self._sources[source] = count, max(answered, now) + step
        if len(self._sources) > _MOST_SOURCES:
            del self._sources[next(iter(self._sources))]
        return self._sources[source][1] - now
