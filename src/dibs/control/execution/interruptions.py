"""Has running jobs gone when a maintenance window or a booking starts, and tells their owners.

The server stops such a job its grace ahead. Its keeper gets the same time as a limit, so that it is
stopped even if the server is down, or its worker is out of reach.
"""

import math
from itertools import chain

from dibs.control.execution import interventions
from dibs.control.execution.booking_trial import LATE_SECONDS
from dibs.control.state.closures import REVIEW_SECONDS
from dibs.control.state.effects import StartReplica
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import STOP_MARGIN_SECONDS, may_shorten_grace, sched_job_of
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, Launch
from dibs.model.errors import Rejected
from dibs.model.job import SYSTEM, Attempt, JobRecord, PlannedStop, live_refs
from dibs.model.people import User
from dibs.model.states import Outcome, Status
from dibs.model.units import format_duration
from dibs.scheduler.blackouts import Interruption, runs_into

VARIABLE = "DIBS_STOP_AT"
# The keeper acts a little after the server would, and still within the margin.
_KEEPER_DELAY_SECONDS = STOP_MARGIN_SECONDS / 2
# Most jobs that start long before a blackout end in time, so only those that last send a message.
_SOON_SECONDS, _SHORT_SECONDS = 3600.0, 600.0


def review(state: State) -> None:
    """Tells, retimes and stops the jobs that blackouts interrupt. Call it after a turn's starts."""
    closures, now = state.closures, state.now()
    closures.publish(state.scheduler)
    if closures.next_job_review <= now:
        closures.next_job_review = now + REVIEW_SECONDS if closures.blackouts else math.inf
        jobs = state.running_jobs()
    elif closures.blackouts:
        changed = chain(state.changes.new_jobs.values(), state.changes.changed_jobs.values())
        jobs = [job for job in changed if job.status is Status.RUNNING]
    else:
        return
    starts: dict[str, list[StartReplica]] = {}
    for effect in state.effects:
        if isinstance(effect, StartReplica):
            starts.setdefault(effect.ref.job_id, []).append(effect)
    for job in jobs:
        if not job.attempts[-1].stopping:
            with blaming(job.id, "interrupt"):
                _review_job(state, job, starts.get(job.id, []))


def shortened_grace(state: StateView, job: JobRecord, now: float) -> float | None:
    """Returns the grace of a job that starts too near a blackout to have all of its own.

    One without a time limit gets half of the time to run, and half to stop.
    """
    if not (state.closures.blackouts and may_shorten_grace(job)):
        return None
    starts = min((each.starts for each in state.scheduler.blackouts_ahead_of(job.id)), default=None)
    if starts is None:
        return None
    left, limit = starts - now - STOP_MARGIN_SECONDS, job.spec.own_time_limit
    grace = math.floor((left - limit if limit else left / 2) * 10 - 1) / 10
    return grace if 0 < grace < job.spec.grace else None


def of(state: StateView, job: JobRecord) -> Interruption | None:
    """Returns the stop that a blackout will require of a running job before its time limit."""
    found = state.scheduler.interruption(sched_job_of(job))
    return found if found and found.expected and not job.attempts[-1].stopping else None


def notice(state: StateView, _: User, job: JobRecord) -> str | None:
    """Returns what to tell the submitter of a job that has started, and will be stopped."""
    found = of(state, job) if job.status is Status.RUNNING else None
    return _warning(job, found) if found else None


def cause_of_timeout(job: JobRecord, attempt: Attempt, report: AttemptEnded) -> str | None:
    """Returns why a keeper stopped the attempt, if that was for a blackout, not its limit."""
    if not (report.timed_out and (planned := attempt.parts[0].stop_for)):
        return None
    # A keeper that is out of reach does not hear that the stop was called off.
    ran = planned.after or (attempt.ended_at or math.inf) - attempt.started_at
    return f"stopped for {planned.what}" if ran < (job.spec.time_limit or math.inf) else None


def check_extension(state: StateView, job: JobRecord, changed: JobRecord) -> None:
    """Refuses a running job a time limit that runs into a blackout which it now ends before.

    A job that can be preempted may drop its limit, and is then stopped like any that has none.
    """
    before, after, started = (
        sched_job_of(job),
        sched_job_of(changed),
        job.attempts[-1].started_steady,
    )
    if after.time_limit is None and after.preemptible:
        return
    for blackout in state.scheduler.blackouts_ahead_of(job.id):
        if runs_into(after, started, blackout) and not runs_into(before, started, blackout):
            most = math.floor(blackout.starts - started - after.grace)
            step = 3600 if most > 86400 else 60 if most > 3600 else 1
            raise Rejected(
                f"with that time limit, job {job.id} would run into {blackout.what}; it can have "
                f"at most {format_duration(most // step * step)}"
            )


def _review_job(state: State, job: JobRecord, starts: list[StartReplica]) -> None:
    closures, attempt = state.closures, job.attempts[-1]
    found = state.scheduler.interruption(sched_job_of(job))
    if found and job.spec.booking:
        ends = attempt.started_steady + (job.spec.time_limit or 0)
        found = None if ends <= found.at + LATE_SECONDS else found  # its own time is up just then
    if found and found.at <= state.now():
        if starts:  # the server may die between the start and the stop
            _plan_stop(state, job, PlannedStop(found.blackout.what, _KEEPER_DELAY_SECONDS), starts)
            _pass_to_launches(state, job, found, starts)
        _stop(state, job, found)
        return
    if found:
        closures.next_job_review = min(closures.next_job_review, found.at)
    told = attempt.parts[0].stop_for
    if found and found.expected:
        what, now = found.blackout.what, state.now()
        told = told if told and told.after and told.what == what else None
        is_warned = bool(told and told.is_warned)
        is_pressing = (
            found.at - now < _SOON_SECONDS or now - attempt.started_steady > _SHORT_SECONDS
        )
        if not is_warned and (is_pressing or not (told or starts)):
            interventions.warn(state, job, _warning(job, found), subject=what)
            is_warned = True
        elif not told:
            state.record(job, "stop_planned", SYSTEM, _warning(job, found))
        after = found.at - attempt.started_steady + _KEEPER_DELAY_SECONDS
        planned = PlannedStop(what, round(after, 2), is_warned)
        _plan_stop(state, job, planned, starts)
        _pass_to_launches(state, job, found, starts)
    elif told and told.after:
        state.record(job, "reprieved", SYSTEM, f"it need no longer stop for {told.what}")
        _plan_stop(state, job, PlannedStop(told.what, None), starts)


def _stop(state: State, job: JobRecord, found: Interruption) -> None:
    outcome = Outcome.CANCELLED if job.spec.booking else Outcome.REQUEUED
    interventions.stop(state, job, outcome, f"stopped for {found.blackout.what}")
    state.closures.next_job_review = -math.inf  # this turn's decision did not know of its room


def _warning(job: JobRecord, found: Interruption) -> str:
    what = found.blackout.what
    if job.spec.booking:
        return f"it will be ended for {what}; stop what you run on its GPUs by then"
    grace = format_duration(job.grace)
    again = "" if job.spec.runs_once else " and queued again"
    return f"it will be stopped, with its grace of {grace},{again} before {what}"


def _plan_stop(
    state: State, job: JobRecord, planned: PlannedStop, starts: list[StartReplica]
) -> None:
    attempt = job.attempts[-1]
    if planned != (before := attempt.parts[0].stop_for):
        if before and not (planned.after and planned.what == before.what):
            attempt.parts[0].warnings.pop(before.what, None)  # it is no longer so
        attempt.parts[0].stop_for = planned
        state.touch(job)
        places = (ref.place for ref in live_refs(job, attempt))
        retimes = all(state.backends.capabilities(place).retimes for place in places)
        if retimes and not starts and (limit := job.keeper_limit):
            state.retime_replicas(job, limit)


def _pass_to_launches(
    state: StateView, job: JobRecord, found: Interruption, starts: list[StartReplica]
) -> None:
    """Writes the stop into the job's launches of this turn, which were built before the review."""
    at = found.at - state.now() + state.clock.wall()
    for start in starts:
        if isinstance(start.launch, Launch):
            start.launch.env[VARIABLE] = str(round(at))
            # A Pod's deadline could not be lifted if the blackout were called off.
            if state.backends.capabilities(start.ref.place).retimes:
                start.launch = start.launch.with_time_limit(job.keeper_limit)
