"""Gives the person at a job's terminal some time between the news of an eviction and the stop.

A shell or a debugger ends at once on the stop signal, so its grace would be no warning at all.
"""

import math

from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.model.job import JobRecord
from dibs.model.units import format_duration
from dibs.scheduler.blackouts import too_late_from

_LONGEST_SECONDS = 60.0


def stop_after_notice(state: State, job: JobRecord) -> None:
    """Stops an evicted job: at once or, if it has a terminal and there is time, after a warning."""
    now, most = state.now(), state.settings.max_grace
    spare = most - job.grace if job.grace <= most else math.inf  # an admin's job has no such bound
    seconds = min(job.grace, _LONGEST_SECONDS, spare) if job.spec.terminal else 0.0
    if not seconds or (until := min(now + seconds, _last_moment(state, job))) <= now:
        state.stop_replicas(job)
        return
    first = job.attempts[-1].parts[0]
    first.notice_until = until
    left = format_duration(round(until - now, 1))
    first.warnings["eviction"] = f"it is evicted, and will be stopped in {left}; save your work"
    state.next_notice_end = min(state.next_notice_end, until)
    state.touch(job)


def review(state: State) -> None:
    """Stops the jobs whose notice has run out, or must end early for a new window or booking."""
    now = state.now()
    may_be_cut_short = state.closures.blackouts and state.next_notice_end < math.inf
    if now < state.next_notice_end and not may_be_cut_short:
        return
    state.next_notice_end = math.inf
    for job in state.running_jobs():
        if (first := job.attempts[-1].parts[0]).notice_until is None:
            continue
        with blaming(job.id, "evict"):
            if (until := min(first.notice_until, _last_moment(state, job))) > now:
                state.next_notice_end = min(state.next_notice_end, until)
            else:
                first.notice_until = None
                state.stop_replicas(job)
                state.touch(job)


def _last_moment(state: State, job: JobRecord) -> float:
    """Returns when the stop must begin, for its claimant to start before the blackouts ahead."""
    claimant = state.jobs.get(job.attempts[-1].evicted_for or "")
    deadlines = [math.inf]
    for blackout in state.scheduler.blackouts_ahead_of(job.id):
        deadlines.append(blackout.starts)
        if claimant and (last := too_late_from(sched_job_of(claimant), blackout)) > state.now():
            deadlines.append(last)
    return min(deadlines) - sched_job_of(job).grace
