"""Reorders one user's pending jobs, for `dibs edit --before`. Nobody else's job moves."""

from collections.abc import Sequence

from dibs.control.jobs.actions import require
from dibs.control.state.live import State
from dibs.model.errors import Invalid, WrongState
from dibs.model.job import JobRecord
from dibs.model.people import User
from dibs.model.states import Status


def move_before(state: State, caller: User, movers: Sequence[JobRecord], before: str) -> None:
    """Puts jobs ahead of another, by trading their owner's places and the waits earned there."""
    first, moving = movers[0], {job.id for job in movers}
    passed = state.unfinished_in(before) or [require(state, before)]
    passed = [job for job in passed if job.status is Status.PENDING and job.id not in moving]
    if not passed:
        raise WrongState(f"{before} is not another job that is pending")
    for job in (*movers, *passed):
        _check_comparable(first, job)
    own = (state.jobs[job_id] for job_id in state.scheduler.waiting)
    line = [job for job in own if _line_of(job) == _line_of(first)]
    ahead_of = {job.id for job in passed}
    line = line[next(nth for nth, job in enumerate(line) if job.id in ahead_of) :]
    wanted = sorted(line, key=lambda job: job.id not in moving)
    trades = [(job, old) for job, old in zip(wanted, line, strict=True) if job is not old]
    for job, _ in trades:
        state.withdraw(job)
        state.stop_waiting(job)
    # Sorted, since a boost may have put a later job first, and could be lost again.
    orders = sorted(old.order for _, old in trades)
    waits = sorted((old.waited for _, old in trades), reverse=True)
    for (job, _), order, waited in zip(trades, orders, waits, strict=True):
        job.moved_to, job.waited = order, waited
        where = f"before {before}" if job.id in moving else f"behind {first.id}"
        state.update(job, "moved", caller.name, where)
    state.audit(caller, "job.edit", f"job {first.id}", f"of {first.user}: before {before}")


def _line_of(job: JobRecord) -> tuple[int, str, int]:
    return job.user_id, job.spec.queue, job.effective_priority


def _check_comparable(job: JobRecord, other: JobRecord) -> None:
    if other.status is not Status.PENDING:
        raise WrongState(f"job {other.id} is {other.status}, and has no place in line")
    if other.user_id != job.user_id:
        raise Invalid(f"job {other.id} is someone else's, and only one's own can be reordered")
    if other.spec.queue != job.spec.queue:
        raise Invalid(f"job {other.id} is in another queue, and queues take turns by their shares")
    if other.effective_priority != job.effective_priority:
        raise Invalid(f"job {other.id} has another priority, and that decides their order")
