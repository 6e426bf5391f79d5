"""Gives the person at a job's terminal some time between the news of an eviction and the stop.

A shell or a debugger ends at once on the stop signal, so its grace would be no warning at all.
"""

import math

from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.model.job import JobRecord
from dibs.model.units import format_duration

_LONGEST_SECONDS = 60.0


def stop_after_notice(state: State, job: JobRecord) -> None:
    """Stops an evicted job: at once or, if it has a terminal, after a warning."""
    if not (job.spec.terminal and (seconds := min(job.spec.grace, _LONGEST_SECONDS))):
        state.stop_replicas(job)
        return
    first = job.attempts[-1].parts[0]
    first.notice_until = state.now() + seconds
    first.warnings["eviction"] = (
        f"it is evicted, and will be stopped in {format_duration(seconds)}; save your work"
    )
    state.next_notice_end = min(state.next_notice_end, first.notice_until)
    state.touch(job)


def review(state: State) -> None:
    """Stops the jobs whose notice has run out."""
    if (now := state.now()) < state.next_notice_end:
        return
    state.next_notice_end = math.inf
    for job in state.running_jobs():
        if (until := (first := job.attempts[-1].parts[0]).notice_until) is None:
            continue
        if now < until:
            state.next_notice_end = min(state.next_notice_end, until)
            continue
        with blaming(job.id, "evict"):
            first.notice_until = None
            state.stop_replicas(job)
            state.touch(job)
