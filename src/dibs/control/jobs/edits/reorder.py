"""Puts jobs ahead of another, by trading their owner's places and the waits earned there."""

from collections.abc import Iterator, Sequence
from itertools import compress

from dibs.control.jobs.actions import require
from dibs.control.jobs.staging import Overtaken, Prepared
from dibs.control.state.bulk.steps import Steps, map_in_steps, pause_if_large, slices_of
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.prerequisites.namesakes import awaits_namesake
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import BulkChange, MoveEach, NewPlace, Slice
from dibs.model.errors import Invalid, WrongState
from dibs.model.job import JobRecord
from dibs.model.people import User
from dibs.model.states import Status


def prepare(
    state: StateView, caller: User, movers: Sequence[JobRecord], before: str
) -> Steps[Prepared[list[str]]]:
    first, moving = movers[0], {job.id for job in movers}
    passed = state.unfinished_in(before) or [require(state, before)]
    passed = [job for job in passed if job.status is Status.PENDING and job.id not in moving]
    if not passed:
        raise WrongState(f"{before} is not another job that is pending")
    yield from map_in_steps([*movers, *passed], lambda job: _check_comparable(first, job))
    _check_turn(first, passed[0])
    waiting = list(map(state.jobs.__getitem__, state.scheduler.waiting))
    own_line, ahead_of, now = _line_of(first), {job.id for job in passed}, state.now()
    is_in_line = yield from map_in_steps(waiting, lambda job: _line_of(job) == own_line)
    line = list(compress(waiting, is_in_line))
    line = line[next((nth for nth, job in enumerate(line) if job.id in ahead_of), len(line)) :]
    yield from pause_if_large(len(line))
    wanted = sorted(line, key=lambda job: job.id not in moving)
    jobs = [job for job, old in zip(wanted, line, strict=True) if job is not old]
    ids = [job.id for job in jobs]
    orders = yield from map_in_steps(jobs, lambda job: job.order)
    waits = yield from map_in_steps(jobs, lambda job: _waited_by(job, now))

    def slices() -> Iterator[Slice]:
        # Sorted, since a boost may have put a later job first, and could be lost again.
        places = zip(sorted(orders), sorted(waits, reverse=True), strict=True)
        for part in slices_of(ids):
            yield Slice(list(part), places=[NewPlace(*next(places), i in moving) for i in part])

    def commit(state: State, change_id: int) -> list[str]:
        state.bulk.require_settled(ids)
        if [job.order for job in jobs] != orders:
            raise Overtaken("the order of the jobs")
        if ids:
            action = MoveEach(caller.name, before, first.id, now)
            underway = state.bulk.begin(change_id, BulkChange(action, len(ids)), ids)
            with state.bulk.next_slice(underway) as part:
                apply_slice(state, action, part)
        state.audit(caller, "job.edit", f"job {first.id}", f"of {first.user}: before {before}")
        return []

    return Prepared(commit, slices())


def apply_slice(state: State, action: MoveEach, part: Slice) -> None:
    pairs = zip(map(state.jobs.get, part.job_ids), part.places, strict=True)
    moved = [(job, place) for job, place in pairs if job and job.status is Status.PENDING]
    for job, _ in moved:
        state.withdraw(job)
    for job, place in moved:
        with blaming(job.id):
            since = 0.0 if job.waiting_since is None else state.now() - action.as_of
            job.moved_to, job.waited, job.waiting_since = place.order, place.waited + since, None
            where = f"before {action.before}" if place.is_mover else f"behind {action.first_mover}"
            state.update(job, "moved", action.actor, where)


def _waited_by(job: JobRecord, now: float) -> float:
    return job.waited + (0.0 if job.waiting_since is None else max(0.0, now - job.waiting_since))


def _line_of(job: JobRecord) -> tuple[int, str, int]:
    return job.user_id, job.spec.queue, job.effective_priority


def _check_turn(job: JobRecord, passed: JobRecord) -> None:
    """Refuses a move that would change nothing, since namesakes take turns as submitted."""
    if awaits_namesake(job, passed):
        mover, earlier = job.group_id or job.id, passed.group_id or passed.id
        raise Invalid(
            f"{mover} runs one at a time, after its earlier namesake {earlier}; "
            f"`dibs edit {mover} --side-by-side` frees it"
        )


def _check_comparable(job: JobRecord, other: JobRecord) -> None:
    if other.status is Status.BLOCKED:  # one that has started or ended meanwhile is passed over
        raise WrongState(f"job {other.id} is {other.status}, and has no place in line")
    if other.user_id != job.user_id:
        raise Invalid(f"job {other.id} is someone else's, and only one's own can be reordered")
    if other.spec.queue != job.spec.queue:
        raise Invalid(f"job {other.id} is in another queue, and queues take turns by their shares")
    if other.effective_priority != job.effective_priority:
        raise Invalid(f"job {other.id} has another priority, and that decides their order")
