"""Which commands would reach a job, for someone who looks at it."""

from contextlib import suppress

from dibs.control.people.trust_checks import refuse_entering, refuse_new_command
from dibs.control.permissions import changeable, require_submitter
from dibs.control.state.view import StateView
from dibs.model.errors import Forbidden
from dibs.model.job import JobRecord, ref_to
from dibs.model.people import User


def commands_to_reach(state: StateView, caller: User, job: JobRecord) -> dict[str, str]:
    """Returns the lines that the caller could type now, by the name of their command."""
    lines: dict[str, str] = {}
    if job.spec.cloud or not job.attempts:
        return lines
    ref = ref_to(job, job.attempts[-1])
    with suppress(Forbidden):
        refuse_entering(state, caller, changeable(caller, job), ref)
        if any(tree.is_shared or tree.may_have_results for tree in state.trees.of(job)):
            lines["fetch"] = f"dibs fetch {job.id}"
        if job.running_attempt:
            require_submitter(caller, state.settings)
            lines = _lines_that_enter(job) | lines
            try:
                refuse_new_command(state, caller, job, ref)
            except Forbidden:
                del lines["exec"]
    return lines


def _lines_that_enter(job: JobRecord) -> dict[str, str]:
    lines = {"attach": f"dibs attach {job.id}"} if job.spec.interactive else {}
    lines["exec"] = f"dibs exec -i {job.id}"
    lines["forward"] = f"dibs forward {job.id}" + ("" if job.spec.wants_port else " PORT")
    return lines
