"""Cancelling, holding, releasing and deleting jobs, and overriding their priority."""

from collections.abc import Sequence

from dibs.control.execution.attempts import finish
from dibs.control.execution.dispatch import dispatch
from dibs.control.jobs import results
from dibs.control.permissions import changeable, require_role
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import AdmitEach, CancelEach, HoldEach, PrioritiseEach
from dibs.model.errors import Malformed, NotFound, WrongState
from dibs.model.group import GroupRef
from dibs.model.job import JobRecord
from dibs.model.people import Level, User, check_priority
from dibs.model.states import ENDED, Outcome, Status
from dibs.model.summary import cancelled_by
from dibs.model.text import listing, plural, quote


def require(state: StateView, job_id: str) -> JobRecord:
    """Returns the job with that id, ended or not, or raises NotFound."""
    if (job := state.find(job_id)) is None:
        raise no_such_job(job_id)
    return job


def no_such_job(reference: str) -> NotFound:
    return NotFound(f"there is no job {quote(reference)}; `dibs list` shows the recent ones")


def chosen_owner(state: StateView, caller: User, name: str | None, all_users: bool) -> int | None:
    """Returns the id of the user whose jobs a bulk command takes, or None for everyone's."""
    if all_users and name is not None:
        raise Malformed("give either user or all_users")
    if not all_users and name in (None, caller.name):
        return caller.id
    require_role(caller, Level.ADMIN, "acting on other people's jobs")
    return None if name is None else state.directory.named(name).id


def cancel(state: State, caller: User, jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
    """Cancels the jobs that have not ended. A running one ends when its processes are gone."""
    running, waiting, owners = list[JobRecord](), list[JobRecord](), set[int]()
    for job in jobs:
        if job.user_id not in owners:
            owners.add(changeable(caller, job).user_id)
        if job.status not in ENDED:
            (running if job.status is Status.RUNNING else waiting).append(job)
    _audit(state, caller, "cancel", running + waiting)
    # However many there are, those that run are stopped at once.
    action, seconds = _cancel_by(caller), state.settings.cancel_settle_seconds
    for job in (*running, *state.bulk.defer_if_large(action, waiting)):
        stopping = job.id if job.running_attempt else None
        cancel_one(state, job, action.actor, action.cause)
        state.cancel_pause.cancelled(job.user_id, stopping, state.now(), seconds)
    return jobs


def _cancel_by(caller: User) -> CancelEach:
    return CancelEach(caller.name, cancelled_by(caller.name))


def cancel_one(state: State, job: JobRecord, actor: str, cause: str) -> None:
    """Cancels an unfinished job. It checks nothing, and writes no audit entry."""
    if (attempt := job.running_attempt) is None:
        finish(state, job, Status.CANCELLED, actor, cause)
    elif attempt.stopping is not Outcome.CANCELLED:
        attempt.stopping, attempt.detail = Outcome.CANCELLED, cause
        state.stop_replicas(job)
        state.update(job, "stopping", actor, f"{cause}; sent {job.spec.stop_signal}")


def cancel_all(
    state: State,
    caller: User,
    statuses: frozenset[Status],
    owner_id: int | None,
    is_held_up: bool = False,
) -> Sequence[JobRecord]:
    """Cancels the jobs in these states of one user or, given None, of everyone.

    It waits for their submissions, unless a full disk has held those up.
    """

    def is_meant(admission: AdmitEach) -> bool:
        return owner_id in (None, admission.user_id)

    takes_the_rest = is_held_up and statuses >= {Status.PENDING, Status.BLOCKED}
    if not takes_the_rest and statuses != {Status.RUNNING}:
        state.bulk.require_admitted(is_meant)
    owned = (job for job in state.jobs.values() if owner_id in (None, job.user_id))
    jobs = cancel(state, caller, [job for job in owned if job.status in statuses])
    if takes_the_rest:
        state.bulk.cancel_rest(is_meant, _cancel_by(caller))
    return jobs


def cancel_named(
    state: State, caller: User, targets: Sequence[str | GroupRef], is_held_up: bool = False
) -> Sequence[JobRecord]:
    """Cancels the jobs with these ids, and the unfinished jobs of these groups.

    It waits until all of a group's jobs have been added, unless a full disk has held that up.
    """
    jobs, groups = list[JobRecord](), set[str]()
    for target in targets:
        if not isinstance(target, GroupRef):
            jobs.append(require(state, target))
        elif is_held_up:
            changeable(caller, target.member)
            groups.add(target.id)
            jobs += state.unfinished_in(target.id)
        else:
            jobs += unfinished_of(state, caller, target)
    once_each = jobs if len(targets) == 1 else list({job.id: job for job in jobs}.values())
    cancel(state, caller, once_each)
    state.bulk.cancel_rest(lambda admission: admission.group_id in groups, _cancel_by(caller))
    return once_each


def cancel_waiting(state: State, caller: User, job_id: str) -> JobRecord:
    """Cancels a job, unless it has started."""
    job = changeable(caller, require(state, job_id))
    if job.status in (Status.RUNNING, Status.COMPLETED) or (job.ended and job.attempts):
        raise WrongState(f"job {job.id} has started, and is {job.status}")
    return cancel(state, caller, [job])[0]


def set_held(state: State, caller: User, job_id: str, held: bool) -> JobRecord:
    job = changeable(caller, require(state, job_id))
    _require_pending(job, "held" if held else "released")
    _set_held(state, caller, [job], held)
    return job


def set_group_held(state: State, caller: User, group: GroupRef, held: bool) -> None:
    """Holds or releases a group's waiting jobs.

    That includes blocked jobs, which would otherwise start as soon as they are approved.
    """
    jobs = [job for job in unfinished_of(state, caller, group) if job.status is not Status.RUNNING]
    if not jobs:
        action = "held" if held else "released"
        raise WrongState(f"no job of {group.id} is waiting, and only those can be {action}")
    _set_held(state, caller, jobs, held)


def unfinished_of(state: StateView, caller: User, group: GroupRef) -> list[JobRecord]:
    """Returns a group's unfinished jobs, or refuses if the caller may not change them."""
    changeable(caller, group.member)
    state.bulk.require_admitted(lambda admission: admission.group_id == group.id)
    return state.unfinished_in(group.id)


def change_hold(state: State, actor: str, job: JobRecord, held: bool) -> None:
    """Holds or releases one job. It checks nothing, and writes no audit entry."""
    job.held, kind = held, "held" if held else "released"
    state.update(job, kind, actor, f"{kind} by {actor}")


def _set_held(state: State, caller: User, jobs: Sequence[JobRecord], held: bool) -> None:
    state.bulk.require_settled(job.id for job in jobs)
    changed = [job for job in jobs if job.held != held]
    for job in state.bulk.defer_if_large(HoldEach(caller.name, held), changed):
        change_hold(state, caller.name, job, held)
    _audit(state, caller, "hold" if held else "release", changed)


def set_priority(
    state: State, caller: User, job_id: str, priority: int | None
) -> tuple[JobRecord, int]:
    """Overrides a waiting job's priority. Returns the job, and its effective priority before."""
    check_priority(priority)
    job = require(state, job_id)
    if job.status is not Status.BLOCKED:
        _require_pending(job, "given another priority")
    state.bulk.require_settled([job.id])
    before, change = job.effective_priority, override_priority(state, caller.name, job, priority)
    state.audit(caller, "job.priority", f"job {job.id}", f"of {job.user}, {change}")
    return job, before


def set_group_priority(state: State, caller: User, group: GroupRef, priority: int | None) -> None:
    check_priority(priority)
    state.bulk.require_settled(state.unfinished_ids(group.id), group.id)
    jobs = state.unfinished_in(group.id)
    if not (waiting := [job for job in jobs if job.status is not Status.RUNNING]):
        raise WrongState(f"{group.id} has no waiting jobs")
    change = _describe_override(waiting[0], priority)
    for job in state.bulk.defer_if_large(PrioritiseEach(caller.name, priority), waiting):
        override_priority(state, caller.name, job, priority)
    state.audit(caller, "job.priority", f"group {group.id}", f"of {group.member.user}, {change}")


def override_priority(state: State, actor: str, job: JobRecord, priority: int | None) -> str:
    """Gives a job another priority, and describes the change. It checks nothing."""
    change, job.priority_override = _describe_override(job, priority), priority
    state.update(job, "priority", actor, change)
    return change


def _describe_override(job: JobRecord, priority: int | None) -> str:
    return f"from {job.effective_priority} to {job.priority if priority is None else priority}"


def delete(state: State, caller: User, job_id: str) -> JobRecord:
    job = changeable(caller, require(state, job_id))
    if (attempt := job.running_attempt) and attempt.stopping is Outcome.CANCELLED:
        raise WrongState(
            f"job {job.id} has not stopped yet; `dibs why {job.id}` says what it awaits"
        )
    if not job.ended:
        raise WrongState(f"job {job.id} is {job.status}; cancel it before you delete it")
    results.refuse_if_unfetched(state, job)
    state.delete(job)
    _audit(state, caller, "delete", [job])
    return job


def purge(state: State, caller: User, chosen: Sequence[JobRecord]) -> int:
    """Deletes up to a slice of jobs that were listed for it, and returns how many.

    It spares any that runs now, or whose results have not been fetched.
    """
    gone = {job.id for job in state.changes.deleted_jobs}
    now = (job if job.ended else state.jobs.get(job.id) for job in chosen if job.id not in gone)
    to_delete = [job for job in now if job and job.status is not Status.RUNNING]
    to_delete = [job for job in to_delete if not results.unfetched_of(state, job)]
    for job in cancel(state, caller, to_delete):
        state.delete(job)
    _audit(state, caller, "delete", to_delete)
    state.changes.submissions_forgotten_before = state.clock.wall() - DAY_SECONDS
    return len(to_delete)


def process(state: State, _: User) -> list[str]:
    """Ends every pause that follows a cancel, and starts what can start. Returns their ids."""
    state.cancel_pause.lift_all()
    return dispatch(state)


def _audit(state: State, caller: User, verb: str, jobs: Sequence[JobRecord]) -> None:
    if jobs:
        ids, owners = [job.id for job in jobs], sorted({job.user for job in jobs})
        target = f"job {ids[0]}" if len(ids) == 1 else plural(len(ids), "job")
        which = f": {listing(ids, most=20)}" if len(ids) > 1 else ""
        state.audit(caller, f"job.{verb}", target, f"of {listing(owners)}{which}")


def _require_pending(job: JobRecord, action: str) -> None:
    if job.status is not Status.PENDING:
        raise WrongState(f"job {job.id} is {job.status}, and only a pending job can be {action}")
