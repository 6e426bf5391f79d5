"""What a change would start and evict: at once, and after the delays that are already known.

One decision is not the whole effect. `min_runtime_seconds` puts an eviction off, and a job that is
being evicted makes claims of its own once it waits again.
"""

import heapq
import math

from msgspec import Struct
from msgspec.structs import replace

from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Change, Enqueue, Occupy, Remove, SchedJob, SetSettings

# Bounds the work. Each step is one decision.
_MOST_STEPS = 2000


class ExpectedStart(Struct, frozen=True):
    job: str
    in_seconds: float
    nodes: list[str]


class ExpectedEviction(Struct, frozen=True):
    job: str
    in_seconds: float
    cause: str
    anyway: bool = False  # it would happen as soon without the change


class Consequences(Struct, frozen=True):
    """The starts that a change brings about, and all the evictions that would follow it."""

    start: list[ExpectedStart]
    evict: list[ExpectedEviction]


def consequences_of(change: Change, history: list[Change], now: float) -> Consequences:
    changed, unchanged = _Future([*history, change], now), _Future(history, now)
    changed.run(now)
    unchanged.run(changed.horizon)

    def is_as_soon(
        move: ExpectedStart | ExpectedEviction, without: ExpectedStart | ExpectedEviction | None
    ) -> bool:
        return without is not None and without.in_seconds <= move.in_seconds

    return Consequences(
        [s for s in changed.starts.values() if not is_as_soon(s, unchanged.starts.get(s.job))],
        [
            replace(each, anyway=is_as_soon(each, unchanged.evictions.get(each.job)))
            for each in changed.evictions.values()
        ],
    )


class _Future:
    """A copy of the scheduler that is run until no job is stopping or shielded.

    A job that is stopping takes all of its grace. Only those that run now end, at their limits.
    """

    def __init__(self, history: list[Change], now: float) -> None:
        self._scheduler = Scheduler.rebuilt_from(history)
        self._began = self._now = self.horizon = now
        settings = next(each.settings for each in history if isinstance(each, SetSettings))
        self._shield = settings.min_runtime_seconds
        self._jobs = {c.job.id: c.job for c in history if isinstance(c, Enqueue | Occupy)}
        self._times: list[tuple[float, str]] = []  # a heap: when to decide, and for which job
        self._ends: dict[str, float] = {}
        self.starts: dict[str, ExpectedStart] = {}
        self.evictions: dict[str, ExpectedEviction] = {}
        for each in history:
            if isinstance(each, Occupy) and not each.job.in_cloud:
                self._note_running(each)

    def run(self, at_least_until: float) -> None:
        self.horizon = max(self.horizon, at_least_until)
        for _ in range(_MOST_STEPS):
            if self._decide():
                continue  # a job that has just started may be evicted by the next decision
            if not (self._times and self._times[0][0] <= self.horizon):
                return
            self._now = max(self._now, self._times[0][0])
            while self._times and self._times[0][0] <= self._now:
                self._end_if_due(self._jobs[heapq.heappop(self._times)[1]])

    def _note_running(self, running: Occupy) -> None:
        job = running.job
        if running.evicted_for:
            cause = f"it is being stopped for {running.evicted_for} already"
            self.evictions[job.id] = ExpectedEviction(job.id, 0.0, cause)
        if running.leaving:
            self._stop(job)
            return
        self._look_again(job, running.started_at + self._shield)
        if job.time_limit:
            self._ends[job.id] = running.started_at + job.time_limit
            heapq.heappush(self._times, (self._ends[job.id], job.id))

    def _decide(self) -> bool:
        """Makes one decision, and returns whether a job started."""
        plan, after = self._scheduler.decide(self._now), round(self._now - self._began, 3)
        for start in (*plan.starts, *plan.promises):
            if start.job_id not in self.evictions:
                nodes = [slot.node for slot in start.placement]
                self.starts.setdefault(start.job_id, ExpectedStart(start.job_id, after, nodes))
        for start in plan.starts:
            self._look_again(self._jobs[start.job_id], self._now + self._shield)
        for each in plan.evictions:
            self.evictions.setdefault(each.job_id, ExpectedEviction(each.job_id, after, each.cause))
            self._stop(self._jobs[each.job_id])
        return bool(plan.starts)

    def _stop(self, job: SchedJob) -> None:
        self._ends[job.id] = end = self._now + job.grace
        self.horizon = max(self.horizon, end)
        heapq.heappush(self._times, (end, job.id))

    def _look_again(self, job: SchedJob, at: float) -> None:
        if at > self._now:
            self.horizon = max(self.horizon, at)
            heapq.heappush(self._times, (at, job.id))

    def _end_if_due(self, job: SchedJob) -> None:
        if self._ends.get(job.id, math.inf) > self._now:
            return
        del self._ends[job.id]
        waits_again = Enqueue(replace(job, waiting_since=self._now))
        self._scheduler.apply(waits_again if job.id in self.evictions else Remove(job.id))
