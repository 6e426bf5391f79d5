"""The jobs that dibs holds because they may have run already, as after a restore."""

from dibs.control.jobs.actions import change_hold
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.people import Level, User
from dibs.model.reasons import Reason, ReasonCode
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
    for job in sorted(jobs, key=lambda job: job.number):
        change_hold(state, caller, job, held=False)
    if jobs:
        state.audit(caller, "job.release", plural(len(jobs), "job"), "held since a restore")
    return len(jobs)


def forget_released(state: State) -> None:
    """Forgets the restore holds of released jobs, so that a later hold is an ordinary one."""
    if state.restore_holds:
        for job in state.changes.changed_jobs.values():
            if not job.held and job.id in state.restore_holds:
                state.restore_holds.remove(job.id)
