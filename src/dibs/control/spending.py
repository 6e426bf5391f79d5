"""How much of each budget is used, and how much is spoken for by unfinished jobs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dibs.control.records import Records
from dibs.model.accounting import Budget, Scope, Unit, Usage
from dibs.model.cloud import ASSUMED_SECONDS
from dibs.model.job import Job
from dibs.model.states import FAILURES, Status
from dibs.store.reader import Reader

if TYPE_CHECKING:
    from dibs.control.state import State

# Sums of prices are not exact, and room for three must be room for three.
_ROUNDING = 1e-5


class Spending:
    def __init__(self, state: "State", reader: Reader) -> None:
        self._state = state
        self.budgets = Records("budget", Budget, reader, lambda: state.changes)
        self._ended: dict[Budget, tuple[float, float]] = {}  # a period's start, and its use
        self._estimates: dict[str, list[tuple[Budget, float]]] = {}  # of each pending job
        self._pending: defaultdict[Budget, float] = defaultdict(float)

    def covering(self, job: Job) -> list[Budget]:
        """Those that the job would use some of."""
        return [b for b in self.budgets.values() if _is_for(b, job) and _rate(job, b.unit)]

    def track(self, job: Job) -> None:
        """Call after every change to a job."""
        if not self.budgets:
            return
        self.forget(job)
        if job.status is Status.PENDING:
            self._estimates[job.id] = [(b, estimate(job, b.unit)) for b in self.covering(job)]
            for budget, amount in self._estimates[job.id]:
                self._pending[budget] += amount

    def forget(self, job: Job) -> None:
        for budget, amount in self._estimates.pop(job.id, ()):
            self._pending[budget] -= amount

    def recount(self) -> None:
        """Call when a budget has changed."""
        for known in (self._ended, self._estimates, self._pending):
            known.clear()
        for job in self._state.jobs.values():
            self.track(job)

    def charge(self, used: Usage) -> None:
        self._state.changes.usage.append(used)
        for budget, (start, amount) in self._ended.items():
            self._ended[budget] = start, amount + _total(budget, [used], start)

    def used(self, budget: Budget) -> float:
        """By the attempts that have ended, in this period."""
        state = self._state
        start, _ = budget.per.around(state.clock.wall())
        if self._ended.get(budget, (None,))[0] != start:
            team = budget.name if budget.scope is Scope.TEAM else None
            with state.store.read() as reader:
                stored = _total(
                    budget, reader.usage(start, None if team else budget.name, team), start
                )
            self._ended[budget] = start, stored + _total(budget, state.changes.usage, start)
        return self._ended[budget][1]

    def running(self, budget: Budget) -> float:
        """Each at its estimate, or at what it has used if that is more. Strays count too."""
        state, total = self._state, 0.0
        now = state.clock.wall()
        start, _ = budget.per.around(now)
        for job in (state.jobs[job_id] for job_id in state.scheduler.running):
            if _is_for(budget, job) and (attempt := job.running_attempt):
                ran, before = now - attempt.started_at, max(0.0, start - attempt.started_at)
                if attempt.remote:  # its prediction may have begun at any time since
                    extra = 0.0 if attempt.remote.deadline else max(0.0, ran - ASSUMED_SECONDS)
                else:  # a time limit is followed by a grace
                    extra = max(0.0, ran - (job.spec.time_limit or ASSUMED_SECONDS)) - before
                total += max(0.0, estimate(job, budget.unit) + extra * _rate(job, budget.unit))
        for stray in (each for each in state.strays.values() if _is_for(budget, each.usage)):
            hours = stray.machine.gpus * stray.seconds / 3600
            total += stray.machine.cost(stray.seconds) if budget.unit is Unit.USD else hours
        return total

    def pending(self, budget: Budget) -> float:
        return max(0.0, self._pending[budget])

    def left(self, budget: Budget) -> float:
        return budget.limit - self.used(budget) - self.running(budget) - self.pending(budget)


def estimate(job: Job, unit: Unit) -> float:
    """A cloud job counts every run that it may still make."""
    runs = 1
    if job.spec.cloud:
        runs += job.spec.retries - sum(attempt.outcome in FAILURES for attempt in job.attempts)
    return _rate(job, unit) * (job.spec.time_limit or ASSUMED_SECONDS) * runs


def fits(amount: float, room: float) -> bool:
    return amount <= room + _ROUNDING


def seconds_within(job: Job, unit: Unit, room: float) -> float:
    """The longest time limit with which the job would fit."""
    return (job.spec.time_limit or ASSUMED_SECONDS) * room / estimate(job, unit)


def _rate(job: Job, unit: Unit) -> float:
    """For each second that it runs."""
    spec = job.spec
    if unit is Unit.GPU_HOURS:
        return spec.gpus / 3600
    return spec.cloud.gpus * spec.cloud.usd_per_gpu_second if spec.cloud else 0.0


def _is_for(budget: Budget, whose: Job | Usage) -> bool:
    return budget.name == (whose.user if budget.scope is Scope.USER else whose.team)


def _total(budget: Budget, usage: Iterable[Usage], since: float) -> float:
    return sum(
        (used.usd if budget.unit is Unit.USD else used.gpu_hours)
        * used.part_within(since, float("inf"))
        for used in usage
        if _is_for(budget, used)
    )
