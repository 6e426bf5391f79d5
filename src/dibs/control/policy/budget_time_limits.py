"""Gives a job that has no time limit the one that its blocking budgets have room for.

The running jobs of that kind share what a budget has left, so that they use it up together. Their
limits move as other jobs come and go. Keepers enforce them, so they hold while the server is down.
"""

import math
from collections import defaultdict

from msgspec.structs import replace

from dibs.control.state.effects import StartReplica
from dibs.control.state.live import State
from dibs.control.state.spending import least_seconds, rate
from dibs.model.accounting import Budget
from dibs.model.backend_messages import Launch
from dibs.model.job import SYSTEM, JobRecord, JobSpec
from dibs.model.units import MAX_DURATION_SECONDS, format_duration

# Limits are reviewed this often even if no job comes or goes: a budget may renew, a worker return.
_REVIEW_SECONDS = 5.0
# A limit moves with every job under its budget, so an event is recorded only when the time that is
# left has changed by this factor.
_EVENT_FACTOR = 1.25
# Sums of times are not exact, and room for an hour must not become 59m59s.
_ROUNDING_SECONDS = 0.05


def without_budget_limit(spec: JobSpec) -> JobSpec:
    """Returns the spec without the time limit that a budget gave it."""
    if spec.has_budget_limit:
        return replace(spec, time_limit=None, limit_is_default=False, budget_limit=None)
    return spec if spec.budget_limit is None else replace(spec, budget_limit=None)


def begin(state: State, job: JobRecord) -> None:
    """Gives a job that is starting its least limit, which `review` then raises in the same turn."""
    spec = without_budget_limit(job.spec)
    if spec.time_limit is None and (budgets := state.spending.blocking(job)):
        least = max(1.0, min(least_seconds(job, budget) for budget in budgets))
        spec = replace(spec, time_limit=least, limit_is_default=True, budget_limit=0.0)
    if spec is not job.spec:
        _store_spec(state, job, spec)


def review(state: State) -> None:
    """Shares out again what each budget has left. Call it after a turn's starts."""
    spending = state.spending
    if not spending.limited or state.now() < spending.next_review:
        return
    jobs = list(filter(spending.can_move_limit, spending.limited.values()))
    rates: defaultdict[Budget, float] = defaultdict(float)
    for job in jobs:
        for budget in spending.blocking(job):
            rates[budget] += rate(job, budget.unit)
    spare = {budget: spending.spare(budget) for budget in rates}
    # A Pod keeps the limit that it starts with, so it must leave the waiting jobs their share.
    for budget in {each for job in jobs if job.spec.image for each in spending.blocking(job)}:
        rates[budget] += spending.rate_of_pending_unlimited(budget)
    for job in jobs:
        ran = state.clock.wall() - job.attempts[-1].started_at
        limits = {}
        for budget in spending.blocking(job):
            least = ran + spending.seconds_kept(job, budget)
            most = least + max(0.0, spare[budget]) / rates[budget]
            unpromised = least + max(0.0, spare[budget] - spending.promised(budget)) / rates[budget]
            # A waiting job may never run, so it keeps a limit from growing, and shortens none.
            limits[budget] = max(unpromised, min(most, job.spec.time_limit or 0.0))
        if limits:
            tightest = min(limits, key=limits.__getitem__)
            _move_limit(state, job, tightest, limits[tightest])
        else:
            _lift_limit(state, job)
    _pass_to_launches(state)
    spending.next_review = state.now() + _REVIEW_SECONDS


def _move_limit(state: State, job: JobRecord, budget: Budget, seconds: float) -> None:
    limit = float(min(max(1, math.floor(seconds + _ROUNDING_SECONDS)), MAX_DURATION_SECONDS))
    if limit == job.spec.time_limit and job.spec.budget_limit:
        return
    announced, ran = job.spec.budget_limit or 0.0, state.clock.wall() - job.attempts[-1].started_at
    if not (announced - ran) / _EVENT_FACTOR <= limit - ran <= (announced - ran) * _EVENT_FACTOR:
        announced = limit
        why = f"which is what {budget.describe()} has room for"
        state.record(job, "limited", SYSTEM, f"time limit {format_duration(limit)}, {why}")
    if job.spec.budget_limit:  # 0 means that the job is yet to be launched
        state.retime_replicas(job, limit)
    _store_spec(state, job, replace(job.spec, time_limit=limit, budget_limit=announced))


def _lift_limit(state: State, job: JobRecord) -> None:
    _store_spec(state, job, replace(job.spec, time_limit=None, limit_is_default=False))
    state.retime_replicas(job, MAX_DURATION_SECONDS)
    state.spending.track(job)
    state.record(job, "limited", SYSTEM, "no time limit, since no blocking budget binds it now")


def _store_spec(state: State, job: JobRecord, spec: JobSpec) -> None:
    job.spec = spec
    state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
    state.touch(job)


def _pass_to_launches(state: State) -> None:
    """Writes the new limits into the launches of this turn, which were built before the review."""
    for start in state.effects:
        if not (isinstance(start, StartReplica) and isinstance(start.launch, Launch)):
            continue
        if job := state.spending.limited.get(start.ref.job_id):
            start.launch = start.launch.with_time_limit(job.spec.time_limit)
