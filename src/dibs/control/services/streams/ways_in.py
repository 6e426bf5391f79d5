"""Which commands would reach a job, for someone who looks at it."""

from dibs.control.people.trust_checks import refuse_entering
from dibs.control.permissions import changeable, require_submitter
from dibs.control.state.view import StateView
from dibs.model.errors import Forbidden
from dibs.model.job import JobRecord, ref_to
from dibs.model.people import User


def may_enter(state: StateView, caller: User, job: JobRecord) -> bool:
    """Whether the job runs, and the caller may attach to it, exec in it and forward its ports."""
    if job.spec.cloud or (attempt := job.running_attempt) is None:
        return False
    try:
        changeable(caller, job)
        require_submitter(caller, state.settings)
        refuse_entering(state, caller, job, ref_to(job, attempt))
    except Forbidden:
        return False
    return True


def commands_to_reach(state: StateView, caller: User, job: JobRecord) -> dict[str, str]:
    """Returns the lines that the caller could type now, by the name of their command."""
    lines = {}
    if may_enter(state, caller, job):
        if job.spec.interactive:
            lines["attach"] = f"dibs attach {job.id}"
        lines["exec"] = f"dibs exec -i {job.id} -- {'sh' if job.spec.image else 'bash'}"
        lines["forward"] = f"dibs forward {job.id}" + ("" if job.spec.wants_port else " PORT")
    return lines
