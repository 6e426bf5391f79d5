"""The jobs that wait for their start time or their window. Only these follow the wall clock."""

import math

from msgspec import Struct
from sortedcontainers import SortedSet

from dibs.control.state.clock import Clock
from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.start_times import Moment, Window
from dibs.model.states import Status

# The wall clock is read at least this often, in case it jumps or the machine sleeps.
_LONGEST_SLEEP_SECONDS = 30.0


class _Phase(Struct):
    """A stretch of time through which a window stays open, or closed."""

    is_open: bool
    since: float
    until: float
    job_ids: dict[str, None]


class Calendar:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarms: SortedSet[tuple[float, str]] = SortedSet()
        self._phases: dict[Window, _Phase] = {}

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns False if it must wait for its time."""
        not_before, window = job.spec.not_before, job.spec.window
        if not (not_before or window):
            return True
        self.forget(job)
        if job.status is not Status.PENDING:
            return True
        if not_before and not_before.at > self._clock.wall():
            self._alarms.add((not_before.at, job.id))
            return False
        if window is None:
            return True
        if window not in self._phases:
            self._phases[window] = self._phase_now(window, {})
        self._phases[window].job_ids[job.id] = None
        return self._phases[window].is_open

    def forget(self, job: JobRecord) -> None:
        if not_before := job.spec.not_before:
            self._alarms.discard((not_before.at, job.id))
        if (window := job.spec.window) and (phase := self._phases.get(window)):
            phase.job_ids.pop(job.id, None)
            if not phase.job_ids:
                del self._phases[window]

    def take_due(self) -> list[str]:
        """Returns the jobs whose start time has come, or whose window has opened or closed."""
        wall, due = self._clock.wall(), list[str]()
        while self._alarms and self._alarms[0][0] <= wall:
            due.append(self._alarms.pop(0)[1])
        for window, phase in self._phases.items():
            if not phase.since <= wall < phase.until:
                self._phases[window] = self._phase_now(window, phase.job_ids)
                if self._phases[window].is_open != phase.is_open:
                    due += phase.job_ids
        return due

    def seconds_to_next(self) -> float | None:
        alarm = self._alarms[0][0] if self._alarms else math.inf
        soonest = min([alarm, *(phase.until for phase in self._phases.values())])
        if soonest == math.inf:
            return None
        return min(soonest - self._clock.wall(), _LONGEST_SLEEP_SECONDS)

    def blocker(self, job: JobRecord) -> Reason | None:
        not_before, window, wall = job.spec.not_before, job.spec.window, self._clock.wall()
        earliest = max(wall, not_before.at) if not_before else wall
        if window and not window.is_open(earliest):
            opens = Moment(window.next_change(earliest), window.zone)
            message = f"it may only start in its window of {window}, which opens on {opens}"
            return Reason(ReasonCode.WINDOW, message, {"earliest": opens.at})
        if earliest > wall:
            message = f"it may not start before {not_before}"
            return Reason(ReasonCode.NOT_BEFORE, message, {"earliest": earliest})
        return None

    def _phase_now(self, window: Window, job_ids: dict[str, None]) -> _Phase:
        wall = self._clock.wall()
        return _Phase(window.is_open(wall), wall, window.next_change(wall), job_ids)
