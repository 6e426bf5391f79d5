"""Tells when an interactive job has been left alone, and has done nothing, for too long."""

import math
import time

# A job that uses more of a core than this is at work. A prompt or a breakpoint uses none.
_BUSY_SHARE = 0.01
_LOOKS_PER_TIMEOUT, _LONGEST_LOOK_SECONDS = 4, 60.0


class IdleClock:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or math.inf
        self._pause = min(self._timeout / _LOOKS_PER_TIMEOUT, _LONGEST_LOOK_SECONDS)
        self._active_at = self._looked_at = time.monotonic()
        self._output, self._cpu_seconds = 0, 0.0

    def seconds_to_next_look(self) -> float:
        return self._looked_at + self._pause - time.monotonic()

    def note_use(self, until: float) -> None:
        """Takes note that someone was there until that time, or is there still."""
        self._active_at = max(self._active_at, min(until, time.monotonic()))

    def has_run_out(self, output: int, cpu_seconds: float) -> bool:
        """Takes the job's totals of output and CPU time, and returns whether it must be stopped."""
        now = time.monotonic()
        if self.seconds_to_next_look() > 0:
            return False
        computes = cpu_seconds - self._cpu_seconds > _BUSY_SHARE * (now - self._looked_at)
        if computes or output != self._output:
            self._active_at = now
        self._looked_at, self._output, self._cpu_seconds = now, output, cpu_seconds
        return now - self._active_at >= self._timeout
