"""Forecasts when waiting jobs will start, by running a scheduler forward over the known ends."""

import heapq
import math
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from dibs.model.reasons import Basis, Forecast
from dibs.model.settings import Settings
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Change, SchedJob

# From a job's id and its time so far, its likely whole duration, going by past jobs; or None.
LikelyDuration = Callable[[str, float], float | None]

_BASES = {
    frozenset[bool](): Basis.NOTHING,
    frozenset({True}): Basis.TIME_LIMITS,
    frozenset({False}): Basis.HISTORY,
    frozenset({True, False}): Basis.BOTH,
}


class Forecaster:
    """Makes one forecast. A job whose end is unknown runs for ever, so some jobs get none."""

    def __init__(self, now: float, likely_duration: LikelyDuration) -> None:
        self._now, self._likely_duration = now, likely_duration
        self._scheduler = Scheduler(Settings())
        self._jobs: dict[str, SchedJob] = {}
        self._ends: list[tuple[float, str, bool]] = []  # when, whose, and whether by a time limit
        self._ends_at: dict[str, float] = {}
        self._interrupted: set[str] = set()  # those whose end is a stop for a blackout
        self._reopenings: set[float] = set()  # when blackouts end
        self.forecasts: dict[str, Forecast] = {}

    def steps(self, history: list[Change]) -> Iterator[None]:
        """Yields after each small piece of work, so that the caller can pause or give up."""
        for change in history:
            self._load(change)
            yield
        scheduler, used = self._scheduler, frozenset[bool]()
        after, after_limit = None, False
        while scheduler.waiting:
            plan = scheduler.decide(self._now)
            for start in plan.starts:
                basis = Basis.CLOSURE if self._now in self._reopenings else _BASES[used]
                forecast = Forecast(self._now, basis, after, after_limit)
                self.forecasts.setdefault(start.job_id, forecast)
                self._expect_end(self._jobs[start.job_id], self._now)
            for eviction in plan.evictions:
                self._requeue(self._jobs[eviction.job_id])
            yield
            if plan.evictions:
                continue
            next_end = self._ends[0][0] if self._ends else math.inf
            self._now = min(next_end, scheduler.next_change())
            if self._now == math.inf:
                return
            after, after_limit = None, False
            while self._ends and self._ends[0][0] <= self._now:
                at, job_id, by_limit = heapq.heappop(self._ends)
                if self._ends_at.get(job_id) == at and job_id in self._interrupted:
                    self._requeue(self._jobs[job_id])
                elif self._ends_at.get(job_id) == at:
                    scheduler.apply(messages.Remove(job_id))
                    after, after_limit, used = job_id, by_limit, used | {by_limit}

    def left_waiting(self) -> list[str]:
        return list(self._scheduler.waiting)

    def _load(self, change: Change) -> None:
        if isinstance(change, messages.Enqueue | messages.Occupy):
            self._jobs[change.job.id] = change.job
        if isinstance(change, messages.SetBlackouts):
            self._reopenings = {blackout.ends for blackout in change.blackouts}
        if isinstance(change, messages.Occupy) and change.leaving:
            if change.evicted_for:
                self._requeue(change.job)
        elif not isinstance(change, messages.SetPaused):
            self._scheduler.apply(change)
            if isinstance(change, messages.Occupy):
                self._expect_end(change.job, change.started_at)

    def _requeue(self, job: SchedJob) -> None:
        self._ends_at.pop(job.id, None)
        self._interrupted.discard(job.id)
        self._scheduler.apply(messages.Enqueue(replace(job, waiting_since=self._now)))

    def _expect_end(self, job: SchedJob, started_at: float) -> None:
        duration = job.time_limit or self._likely_duration(job.id, self._now - started_at)
        # A job that starts in the forecast shortens its grace, if its limit ends before a blackout.
        stop = self._scheduler.interruption(replace(job, grace=job.least_grace))
        if stop and stop.expected and stop.at < started_at + (duration or math.inf):
            # It is taken to use its grace, and so to be queued again as the blackout starts.
            duration = stop.blackout.starts - started_at
            self._interrupted.add(job.id)
        if duration is not None:
            self._ends_at[job.id] = at = max(self._now, started_at + duration)
            heapq.heappush(self._ends, (at, job.id, job.time_limit is not None))
