"""Changing jobs that are in the queue already."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.jobs.edits import order, running, waiting, whole_group
from dibs.control.permissions import changeable
from dibs.control.state.live import State
from dibs.model.errors import Invalid, WrongState
from dibs.model.job import JobSpec
from dibs.model.people import User
from dibs.model.states import Status
from dibs.model.submission import Edit


class Revision(Struct, frozen=True):
    """A job as it was when the edit was drafted, and what it is to become."""

    job_id: str
    spec: JobSpec
    payload_digest: str
    draft: JobDraft


def apply(
    state: State,
    caller: User,
    revisions: Sequence[Revision],
    edit: Edit,
    before: str | None,
    group_id: str | None = None,
) -> list[str]:
    """Applies an edit to one job, or to all or none of a group's jobs. Returns warnings."""
    pairs = [(job, each) for each in revisions if (job := state.jobs.get(each.job_id))]
    if not pairs:
        raise WrongState("it has ended, and can only be retried")
    for job, revision in pairs:
        if (changeable(caller, job).spec, job.payload_digest) != (
            revision.spec,
            revision.payload_digest,
        ):
            raise WrongState(f"job {job.id} was edited meanwhile; try again")
    jobs = [job for job, _ in pairs]
    queued = [(job, each.draft) for job, each in pairs if job.status is not Status.RUNNING]
    per_job = replace(edit, max_parallel=None, name=None) if group_id else edit
    if not queued and per_job == edit:
        return running.set_time_limit(state, caller, jobs, edit)
    if before is not None:
        if edit != Edit(before=edit.before):
            raise Invalid("before takes no other options; edit in two steps")
        order.move_before(state, caller, [job for job, _ in queued], before)
        return []
    group_edit = whole_group.GroupEdit(edit.name, edit.max_parallel)
    if group_id:
        whole_group.check(state, group_id, group_edit)
    warnings = waiting.revise(state, caller, queued, per_job) if queued else []
    if group_id:
        whole_group.change(state, caller, group_id, group_edit)
    if len(queued) < len(jobs) and per_job != Edit():
        warnings.append("its running jobs stay as they are")
    return warnings
