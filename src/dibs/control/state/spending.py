"""How much of each budget is used, and how much is spoken for by unfinished jobs."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from msgspec import Struct

from dibs.control.state.records import Records
from dibs.control.state.sched_jobs import start_check_key
from dibs.control.state.view import StateView
from dibs.model.accounting import Budget, BudgetAction, BudgetScope, Period, Unit, Usage
from dibs.model.cloud import ASSUMED_SECONDS
from dibs.model.job import JobRecord, live_refs
from dibs.model.states import FAILURES, Status
from dibs.model.transaction import Changes
from dibs.store.reader import Reader

# Sums of prices are not exact, and room for three must be room for three.
_ROUNDING = 1e-5
# However small a blocking budget is, this many jobs without a time limit fit into it.
_LEAST_SHARES = 10


class _AlikeJobs(Struct):
    """Pending jobs that each count the same in any budget."""

    key: tuple[object, ...]
    jobs: dict[str, JobRecord]
    estimates: list[tuple[Budget, float, float]]  # what each counts for, and how much by its limit


class _PeriodUse:
    """What ended attempts have used since a period's start, for every user and team."""

    def __init__(self, start: float, reader: Reader) -> None:
        self.start = start
        self.amounts = defaultdict[tuple[BudgetScope, str | None, Unit], float](float)
        for row in reader.spent(start):
            self._add(*row)

    def charge(self, used: Usage) -> None:
        part = used.part_within(self.start, float("inf"))
        self._add(used.user, used.team, used.gpu_hours * part, used.usd * part)

    def _add(self, user: str, team: str | None, gpu_hours: float, usd: float) -> None:
        for holder in ((BudgetScope.USER, user), (BudgetScope.TEAM, team)):
            self.amounts[*holder, Unit.GPU_HOURS] += gpu_hours
            self.amounts[*holder, Unit.USD] += usd


class Spending:
    def __init__(self, state: StateView, reader: Reader, changes: Callable[[], Changes]) -> None:
        self._state, self._changes = state, changes
        self.budgets = Records("budget", Budget, reader, changes)
        self._by_holder = self._index()
        self._ended: dict[Period, _PeriodUse] = {}
        self._alike: dict[tuple[object, ...], _AlikeJobs] = {}
        self._alike_of: dict[str, _AlikeJobs] = {}  # of each pending job
        self._pending: defaultdict[Budget, float] = defaultdict(float)
        self._promised: defaultdict[Budget, float] = defaultdict(float)  # of that, by time limits
        self.limited: dict[str, JobRecord] = {}  # running, with a time limit from a budget
        self.next_review = 0.0  # of those limits, on the steady clock

    def _index(self) -> dict[tuple[BudgetScope, str | None], list[Budget]]:
        by_holder: dict[tuple[BudgetScope, str | None], list[Budget]] = {}
        for budget in self.budgets.values():
            by_holder.setdefault((budget.scope, budget.name), []).append(budget)
        return by_holder

    def held_by(self, scope: BudgetScope, name: str | None) -> list[Budget]:
        """Returns the budgets of a user or a team."""
        return self._by_holder.get((scope, name), [])

    def covering(self, job: JobRecord) -> list[Budget]:
        """Returns the budgets that the job would use some of."""
        if not self._by_holder:
            return []
        held = self.held_by(BudgetScope.USER, job.user) + self.held_by(BudgetScope.TEAM, job.team)
        return sorted((b for b in held if rate(job, b.unit)), key=lambda budget: budget.id)

    def blocking(self, job: JobRecord) -> list[Budget]:
        return [budget for budget in self.covering(job) if budget.action is BudgetAction.BLOCK]

    def track(self, job: JobRecord) -> None:
        """Updates what a job counts for. Call after every change to the job."""
        self.next_review = 0.0
        if job.status is Status.RUNNING and job.spec.has_budget_limit:
            self.limited[job.id] = job
        else:
            self.limited.pop(job.id, None)
        self.forget(job)
        if job.status is Status.PENDING:
            key = start_check_key(job), job.user, job.spec.cloud and _runs_left(job)
            if (alike := self._alike.get(key)) is None:
                alike = self._alike[key] = _AlikeJobs(key, {}, self._estimates_for(job))
            alike.jobs[job.id], self._alike_of[job.id] = job, alike
            self._count(alike, +1)

    def forget(self, job: JobRecord) -> None:
        if alike := self._alike_of.pop(job.id, None):
            del alike.jobs[job.id]
            self._count(alike, -1)
            if not alike.jobs:
                del self._alike[alike.key]

    def recount(self) -> None:
        """Counts every job afresh. Call when a budget has changed."""
        self._by_holder, self.next_review = self._index(), 0.0
        for known in (self._pending, self._promised):
            known.clear()
        for alike in self._alike.values():
            alike.estimates = self._estimates_for(next(iter(alike.jobs.values())))
            self._count(alike, len(alike.jobs))

    def pending_with(self, start_check: object) -> list[JobRecord]:
        """Returns the pending jobs that have that `start_check_key`."""
        found = (alike.jobs.values() for key, alike in self._alike.items() if key[0] == start_check)
        return list(chain.from_iterable(found))

    def _estimates_for(self, job: JobRecord) -> list[tuple[Budget, float, float]]:
        amounts = ((budget, estimate(job, budget)) for budget in self.covering(job))
        return [(budget, n, n if job.spec.own_time_limit else 0.0) for budget, n in amounts]

    def _count(self, alike: _AlikeJobs, jobs: int) -> None:
        for budget, amount, promised in alike.estimates:
            self._pending[budget] += amount * jobs
            self._promised[budget] += promised * jobs

    def add_first(self, budget: Budget) -> None:
        """Stores a budget of a user who has no jobs yet, so that nothing needs counting afresh."""
        self.budgets.put(budget.id, budget)
        self._by_holder.setdefault((budget.scope, budget.name), []).append(budget)

    def charge(self, used: Usage) -> None:
        self._changes().usage.append(used)
        for period in self._ended.values():
            period.charge(used)

    def used(self, budget: Budget) -> float:
        """Returns what ended attempts have used of the budget in its present period."""
        start, _ = budget.per.around(self._state.clock.wall())
        if (period := self._ended.get(budget.per)) is None or period.start != start:
            with self._state.store.read() as reader:
                period = self._ended[budget.per] = _PeriodUse(start, reader)
            for used in self._changes().usage:
                period.charge(used)
        return period.amounts[budget.scope, budget.name, budget.unit]

    def running(self, budget: Budget) -> float:
        """Returns what the running jobs count for. Strays count too."""
        state, total = self._state, 0.0
        for job in state.running_jobs():
            if _is_for(budget, job) and job.running_attempt and rate(job, budget.unit):
                total += self.counted(job, budget)
        for stray in (each for each in state.strays.values() if _is_for(budget, each.usage)):
            hours = stray.machine.gpus * stray.seconds / 3600
            total += stray.machine.cost(stray.seconds) if budget.unit is Unit.USD else hours
        return total

    def counted(self, job: JobRecord, budget: Budget) -> float:
        """Returns what a running job counts for: its estimate, or its use if that is more."""
        attempt, now = job.attempts[-1], self._state.clock.wall()
        start, _ = budget.per.around(now)
        ran, before = now - attempt.started_at, max(0.0, start - attempt.started_at)
        if attempt.remote:  # its prediction may have begun at any time since
            extra = 0.0 if attempt.remote.deadline else max(0.0, ran - ASSUMED_SECONDS)
            return estimate(job, budget) + extra * rate(job, budget.unit)
        if job.spec.has_budget_limit and self.can_move_limit(job):
            seconds = ran + self.seconds_kept(job, budget)
        else:  # a time limit is followed by a grace
            seconds = max(ran, job.spec.time_limit or ASSUMED_SECONDS)
        return max(0.0, seconds - before) * rate(job, budget.unit)

    def seconds_kept(self, job: JobRecord, budget: Budget) -> float:
        """Returns the time to come that no other job can take from a job under a budget limit."""
        return min(least_seconds(job, budget), self.seconds_left(job))

    def seconds_left(self, job: JobRecord) -> float:
        """Returns the time until a running job reaches its time limit."""
        ran = self._state.clock.wall() - job.attempts[-1].started_at
        return max(0.0, (job.spec.time_limit or 0.0) - ran)

    def can_move_limit(self, job: JobRecord) -> bool:
        """Whether a new time limit would reach all of a running job's keepers, and in time."""
        state, attempt = self._state, job.attempts[-1]
        if job.spec.budget_limit == 0:  # it is yet to be launched
            return True
        ran = state.clock.wall() - attempt.started_at
        if attempt.stopping or ran >= (job.spec.time_limit or 0.0):
            return False
        return all(map(state.can_retime, live_refs(job, attempt)))

    def running_unlimited(self, budget: Budget) -> list[JobRecord]:
        """Returns a budget's running jobs that have no time limit of their own."""
        jobs = (job for job in self._state.running_jobs() if job.status is Status.RUNNING)
        return [job for job in jobs if _is_unlimited_under(budget, job)]

    def rate_of_pending_unlimited(self, budget: Budget) -> float:
        """Returns how fast a budget's pending jobs with no time limit of their own would use it."""
        kinds = ((next(iter(each.jobs.values())), len(each.jobs)) for each in self._alike.values())
        return sum(rate(j, budget.unit) * n for j, n in kinds if _is_unlimited_under(budget, j))

    def pending(self, budget: Budget) -> float:
        return max(0.0, self._pending[budget]) + self._state.bulk.reserved(budget.id)

    def estimates_of(self, job: JobRecord) -> list[tuple[Budget, float]]:
        """Returns what a pending job counts for in each budget."""
        alike = self._alike_of.get(job.id)
        return [(budget, amount) for budget, amount, _ in alike.estimates] if alike else []

    def left(self, budget: Budget) -> float:
        return self.spare(budget) - self.pending(budget)

    def spare(self, budget: Budget) -> float:
        """Returns what ended and running jobs leave, which jobs without a limit may share."""
        return budget.limit - self.used(budget) - self.running(budget)

    def promised(self, budget: Budget) -> float:
        """Returns what the time limits of pending jobs come to."""
        return self._promised[budget]

    def sharers(self, budget: Budget) -> list[JobRecord]:
        """Returns the running jobs whose time limits that budget gives, and can still move."""
        under = (job for job in self.limited.values() if budget in self.blocking(job))
        return list(filter(self.can_move_limit, under))


def estimate(job: JobRecord, budget: Budget) -> float:
    """Returns what a job counts for before it starts. A cloud job counts every possible run."""
    runs = _runs_left(job) if job.spec.cloud else 1
    return rate(job, budget.unit) * (job.spec.own_time_limit or least_seconds(job, budget)) * runs


def least_seconds(job: JobRecord, budget: Budget) -> float:
    """Returns the least time that is worth giving a job with no time limit: an hour, as a rule."""
    if budget.action is not BudgetAction.BLOCK or job.spec.cloud:
        return ASSUMED_SECONDS
    return min(ASSUMED_SECONDS, max(1.0, budget.limit / _LEAST_SHARES / rate(job, budget.unit)))


def fits(amount: float, room: float) -> bool:
    return amount <= room + _ROUNDING


def rate(job: JobRecord, unit: Unit) -> float:
    """Returns how much of the unit a job uses in each second that it runs."""
    spec = job.spec
    if unit is Unit.GPU_HOURS:
        return job.gpus / 3600
    return spec.cloud.gpus * spec.cloud.usd_per_gpu_second if spec.cloud else 0.0


def _runs_left(job: JobRecord) -> int:
    return 1 + job.spec.retries - sum(attempt.outcome in FAILURES for attempt in job.attempts)


def _is_unlimited_under(budget: Budget, job: JobRecord) -> bool:
    return _is_for(budget, job) and bool(job.spec.gpus) and not job.spec.own_time_limit


def _is_for(budget: Budget, whose: JobRecord | Usage) -> bool:
    return budget.name == (whose.user if budget.scope is BudgetScope.USER else whose.team)
