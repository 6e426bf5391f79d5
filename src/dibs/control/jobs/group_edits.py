"""Edits a group's name and `max_parallel`. Even its ended jobs store them, for retries."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import User
from dibs.model.placeholders import fill
from dibs.model.states import ENDED, Status
from dibs.model.text import check_name


class GroupEdit(Struct, frozen=True):
    title: str | None
    max_parallel: int | None


def with_present_limit(state: StateView, drafts: Sequence[JobDraft]) -> Sequence[JobDraft]:
    """Gives retries their group's `max_parallel`, which an edit may have changed since drafting."""
    old = state.find(drafts[0].retry_of or "") if drafts[0].group_id else None
    if old is None or old.spec.point is None:
        return drafts
    most = old.spec.point.max_parallel
    return [
        replace(draft, spec=replace(draft.spec, point=replace(point, max_parallel=most)))
        if (point := draft.spec.point) and point.max_parallel != most
        else draft
        for draft in drafts
    ]


def check(state: StateView, group_id: str, group_edit: GroupEdit) -> None:
    if group_edit.title:
        _named_anew(state, group_id, group_edit.title)


def change(state: State, caller: User, group_id: str, group_edit: GroupEdit) -> None:
    """Gives the group its new name and limit. This cannot fail once `check` has passed."""
    if group_edit.title:
        _rename(state, caller, group_id, group_edit.title)
    if group_edit.max_parallel:
        _set_max_parallel(state, caller, group_id, group_edit.max_parallel)


def _set_max_parallel(state: State, caller: User, group_id: str, most: int) -> None:
    if not (jobs := _members(state, group_id, frozenset({Status.FAILED, Status.CANCELLED}))):
        return
    for job in jobs:
        if job.status in (Status.PENDING, Status.BLOCKED):
            state.withdraw(job)
    state.prerequisites.groups.set_limit(group_id, most)
    for job in sorted(jobs, key=lambda job: (-job.effective_priority, job.order)):
        assert job.spec.point is not None
        job.spec = replace(job.spec, point=replace(job.spec.point, max_parallel=most))
        _record(state, caller, job, f"max_parallel={most}")
        if not job.ended:
            state.reschedule(job)
    state.audit(caller, "job.edit", f"group {group_id}", f"of {jobs[0].user}: max_parallel")


def _named_anew(state: StateView, group_id: str, title: str) -> list[tuple[JobRecord, str]]:
    """Returns each of the group's jobs with the name that the title would give it."""
    return [
        (job, check_name("the name", fill(title, dict(job.spec.point.values))))
        for job in _members(state, group_id, ENDED)
        if job.spec.point
    ]


def _rename(state: State, caller: User, group_id: str, title: str) -> None:
    names = _named_anew(state, group_id, title)
    for job, name in names:
        assert job.spec.point is not None
        job.spec = replace(job.spec, name=name, point=replace(job.spec.point, title=title))
        _record(state, caller, job, f"name={title}")
    first = names[0][0]
    state.changes.renamed_groups[group_id] = title if first.spec.name == title else None
    state.audit(caller, "job.edit", f"group {group_id}", f"of {first.user}: name")


def _record(state: State, caller: User, job: JobRecord, cause: str) -> None:
    state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
    state.record(job, "edited", caller.name, cause)


def _members(state: StateView, group_id: str, ends: frozenset[Status]) -> list[JobRecord]:
    """Returns the group's jobs that are unfinished or have one of `ends`, as of this turn."""
    changes = state.changes
    with state.store.read() as reader:
        stored = reader.jobs(JobFilter(group_id=group_id, statuses=ends), newest=False)
    touched = (*changes.new_jobs.values(), *changes.changed_jobs.values())
    unfinished = state.unfinished_in(group_id)
    jobs = {job.id: job for job in (*stored, *touched, *unfinished) if job.group_id == group_id}
    for job in changes.deleted_jobs:
        jobs.pop(job.id, None)
    return list(jobs.values())
