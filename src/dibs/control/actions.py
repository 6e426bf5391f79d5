"""What people do to jobs and settings. Each runs inside a turn, and checks before it changes."""

from collections.abc import Mapping, Sequence

from dibs.control.attempts import dispatch, finish, stop_waiting
from dibs.control.state import State, ref_to
from dibs.model.errors import NotFound, WrongState
from dibs.model.job import Job
from dibs.model.people import Caller, check_priority
from dibs.model.settings import check_setting_name, read_settings
from dibs.model.states import Outcome, Status
from dibs.model.text import quote


def require(state: State, job_id: str) -> Job:
    job = state.find(job_id)
    if job is None:
        raise no_such_job(job_id)
    return job


def no_such_job(reference: str) -> NotFound:
    return NotFound(f"there is no job {quote(reference)}; `dibs list` shows the recent ones")


def cancel(state: State, caller: Caller, jobs: Sequence[Job]) -> Sequence[Job]:
    """A job that has ended stays as it is. A running one ends when its processes are gone."""
    cause = f"cancelled by {caller.name}"
    for job in jobs:
        if job.ended:
            continue
        attempt = job.running_attempt
        if attempt is None:
            finish(state, job, Status.CANCELLED, caller.name, cause)
        elif attempt.stopping is not Outcome.CANCELLED:
            attempt.stopping, attempt.detail = Outcome.CANCELLED, cause
            state.effects.stops.append(ref_to(job, attempt))
            state.update(job, "stopping", caller.name, f"{cause}; sent {job.spec.stop_signal}")
        seconds = state.settings.cancel_settle_seconds
        state.settling.cancelled(job.user_id, job.id if attempt else None, state.now(), seconds)
    return jobs


def cancel_waiting(state: State, caller: Caller, job_id: str) -> Job:
    job = require(state, job_id)
    if job.status in (Status.RUNNING, Status.COMPLETED) or (job.ended and job.attempts):
        raise WrongState(f"job {job.id} has started, and is {job.status}")
    return cancel(state, caller, [job])[0]


def set_held(state: State, caller: Caller, job_id: str, held: bool) -> Job:
    job = _require_pending(state, job_id, "held" if held else "released")
    if job.held != held:
        job.held = held
        if held:
            stop_waiting(state, job)
        else:
            job.waiting_since = state.now()
        kind = "held" if held else "released"
        state.update(job, kind, caller.name, f"{kind} by {caller.name}")
    return job


def set_priority(
    state: State, caller: Caller, job_id: str, priority: int | None
) -> tuple[Job, int]:
    """Returns the job, and its effective priority before."""
    check_priority(priority)
    job = _require_pending(state, job_id, "given another priority")
    before, job.priority_override = job.effective_priority, priority
    state.update(job, "priority", caller.name, f"from {before} to {job.effective_priority}")
    return job, before


def delete(state: State, job_id: str) -> Job:
    job = require(state, job_id)
    if not job.ended:
        raise WrongState(f"job {job.id} is {job.status}; cancel it before you delete it")
    state.delete(job)
    return job


def purge(state: State, caller: Caller, chosen: Sequence[Job]) -> int:
    """Deletes those of the jobs, as they were listed, that are not running now."""
    gone = {job.id for job in state.changes.deleted_jobs}
    now = (job if job.ended else state.jobs.get(job.id) for job in chosen if job.id not in gone)
    doomed = [job for job in now if job and job.status is not Status.RUNNING]
    for job in cancel(state, caller, doomed):
        state.delete(job)
    return len(doomed)


def change_settings(state: State, values: Mapping[str, object]) -> None:
    checked = read_settings(values)
    if "cancel_settle_seconds" in checked:
        state.settling.lift_all()
    state.store_settings(state.stored_settings | checked)


def reset_setting(state: State, name: str) -> None:
    check_setting_name(name)
    state.store_settings({k: v for k, v in state.stored_settings.items() if k != name})


def process(state: State) -> list[str]:
    state.settling.lift_all()
    return dispatch(state)


def _require_pending(state: State, job_id: str, action: str) -> Job:
    job = require(state, job_id)
    if job.status is not Status.PENDING:
        raise WrongState(f"job {job.id} is {job.status}, and only a pending job can be {action}")
    return job
