"""The jobs that dibs holds because they may have run already, as after a restore."""

from dibs.control.jobs.actions import change_hold
from dibs.control.state.bulk.changes import Underway, Unsettled
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import HoldEach, hold_key
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.people import Level, User
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import plural


def why_held(state: StateView, job: JobRecord) -> Reason | None:
    """Returns the reason to show for a job that is held since a restore."""
    if not (job.held and (cause := state.restore_holds.get(job.id))):
        return None
    remedy = f"dibs release {job.id}, or for all such jobs, dibs release --restored"
    return Reason(ReasonCode.HELD, f"it is held: {cause}", remedy=remedy)


def release(state: State, caller: User) -> int:
    """Releases the caller's jobs that a restore held, or for an admin all. Returns how many."""
    held = (job for job_id in state.restore_holds if (job := state.jobs.get(job_id)) and job.held)
    jobs = [job for job in held if job.user_id == caller.id or caller.level is Level.ADMIN]
    for change_id in state.bulk.underway:
        if hold_key(change_id) in state.restore_holds:  # it has more jobs to hold
            raise Unsettled(change_id)
    state.bulk.require_settled([job.id for job in jobs])
    jobs.sort(key=lambda job: job.number)
    for job in state.bulk.defer_if_large(HoldEach(caller.name, held=False), jobs):
        change_hold(state, caller.name, job, held=False)
    if jobs:
        state.audit(caller, "job.release", plural(len(jobs), "job"), "held since a restore")
    return len(jobs)


def follow_change(state: State, underway: Underway, job_ids: list[str]) -> None:
    """Holds a slice's waiting jobs, if its change was under way in a copy that was restored."""
    if cause := state.restore_holds.get(key := hold_key(underway.id)):
        for job in filter(None, map(state.jobs.get, job_ids)):
            if not job.held and job.status is not Status.RUNNING:
                job.held = True
                state.restore_holds.put(job.id, cause)
                state.update(job, "held", SYSTEM, cause)
        if not underway.slices:
            state.restore_holds.remove(key)


def forget_released(state: State) -> None:
    """Forgets the restore holds of released jobs, so that a later hold is an ordinary one."""
    if state.restore_holds:
        for job in state.changes.changed_jobs.values():
            if not job.held and job.id in state.restore_holds:
                state.restore_holds.remove(job.id)
