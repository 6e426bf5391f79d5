"""Edits a group's name and `max_parallel`. Even its ended jobs store them, for retries."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.jobs.staging import Overtaken
from dibs.control.state.bulk import steps
from dibs.control.state.bulk.steps import Steps, map_in_steps
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import BulkChange, LimitEach, RenameEach
from dibs.model.job import JobFilter, JobRecord, JobSpec
from dibs.model.people import User
from dibs.model.placeholders import fill
from dibs.model.states import Status
from dibs.model.text import check_name


class GroupEdit(Struct, frozen=True):
    title: str | None = None
    max_parallel: int | None = None


class CheckedGroupEdit(Struct):
    """An edit that cannot fail, with the ids of the jobs that each part of it is for."""

    group_id: str
    edit: GroupEdit
    newest_number: int
    wait_changes: int
    to_rename: list[str] = []
    to_limit: list[str] = []  # the most urgent first
    owner: str = ""
    common_name: str | None = None  # None if the title gives each job its own


def with_present_limit(state: StateView, retry: JobDraft, group_edit: GroupEdit) -> GroupEdit:
    """Adds the group's `max_parallel`, which may have changed since a retry was drafted."""
    old = state.find(retry.retry_of or "")
    present = old.spec.point.max_parallel if old and old.spec.point else None
    return replace(group_edit, max_parallel=group_edit.max_parallel or present)


def in_drafts(drafts: Sequence[JobDraft], group_edit: GroupEdit) -> Steps[Sequence[JobDraft]]:
    """Returns drafts of the group's jobs, with the title and the limit that it is about to have."""
    title, most = group_edit.title, group_edit.max_parallel

    def edited(draft: JobDraft) -> JobDraft:
        spec = _renamed(draft.spec, title) if title else draft.spec
        return replace(draft, spec=_limited(spec, most) if most else spec)

    return (yield from map_in_steps(drafts, edited)) if title or most else drafts


def as_renamed(
    state: StateView, group_id: str, title: str | None, but: Collection[str] = ()
) -> Steps[list[JobRecord]]:
    """Returns copies of the unfinished jobs that a new title renames, if there is one."""
    if not title:
        return []
    jobs = [state.jobs[job_id] for job_id in state.unfinished_ids(group_id) if job_id not in but]
    return (yield from map_in_steps(jobs, lambda job: replace(job, spec=_renamed(job.spec, title))))


def require_settled(state: StateView, group_id: str) -> None:
    """Raises Unsettled while a change to the group, or to any of its jobs, is under way."""
    state.bulk.require_settled(state.unfinished_ids(group_id), group_id)


def check(state: StateView, group_id: str, group_edit: GroupEdit) -> Steps[CheckedGroupEdit]:
    """Refuses a title that would give some job a bad name."""
    require_settled(state, group_id)
    wait_changes = state.prerequisites.wait_changes.get(group_id, 0)
    checked = CheckedGroupEdit(group_id, group_edit, _newest_number(state, group_id), wait_changes)
    if group_edit == GroupEdit():
        return checked
    ranked: list[tuple[int, int, str]] = []
    for nth, jobs in enumerate(_members(state, group_id)):
        if nth:
            yield
        for job in jobs:
            if title := group_edit.title:
                checked.common_name = title if _renamed(job.spec, title).name == title else None
                checked.to_rename.append(job.id)
            if group_edit.max_parallel and job.status is not Status.COMPLETED:
                ranked.append((-job.effective_priority, job.order, job.id))
            checked.owner = job.user
    checked.to_limit = [job_id for _, _, job_id in sorted(ranked)]
    return checked


def confirm(state: StateView, checked: CheckedGroupEdit) -> None:
    """Refuses if the group has another change under way, or has changed since it was checked."""
    require_settled(state, checked.group_id)
    if _newest_number(state, checked.group_id) != checked.newest_number:
        raise Overtaken(checked.group_id)
    # The new names were searched for circles with the dependencies that the jobs had then.
    wait_changes = state.prerequisites.wait_changes.get(checked.group_id, 0)
    if checked.edit.title and wait_changes != checked.wait_changes:
        raise Overtaken(checked.group_id)


def change(
    state: State, caller: User, checked: CheckedGroupEdit, newcomers: Iterable[str] = ()
) -> None:
    """Gives the group its new name and limit, which the `newcomers` of this turn have already."""
    group_id, target = checked.group_id, f"group {checked.group_id}"
    if checked.edit.title:
        _change_each(
            state, group_id, RenameEach(caller.name, checked.edit.title), checked.to_rename
        )
        state.changes.renamed_groups[group_id] = checked.common_name
        state.audit(caller, "job.edit", target, f"of {checked.owner}: name")
    if (most := checked.edit.max_parallel) and checked.to_limit:
        state.set_max_parallel(group_id, most)
        _change_each(state, group_id, LimitEach(caller.name, most), checked.to_limit)
        for job in filter(None, map(state.jobs.get, newcomers)):
            state.reschedule(job)
        state.audit(caller, "job.edit", target, f"of {checked.owner}: max_parallel")


def apply(state: State, job: JobRecord, action: RenameEach | LimitEach) -> None:
    if isinstance(action, RenameEach):
        job.spec, cause = _renamed(job.spec, action.title), f"name={action.title}"
    else:
        if job.status in (Status.PENDING, Status.BLOCKED):
            state.withdraw(job)
        job.spec = _limited(job.spec, action.max_parallel)
        cause = f"max_parallel={action.max_parallel}"
    state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
    state.record(job, "edited", action.actor, cause)
    if job.ended:
        return
    if isinstance(action, LimitEach) or job.spec.one_at_a_time:
        state.reschedule(job)
    else:  # its own turn does not go by its name, though that of others may
        state.prerequisites.namesakes.track(job)


def _change_each(
    state: State, group_id: str, action: RenameEach | LimitEach, job_ids: list[str]
) -> None:
    now, rest = job_ids[: steps.SLICE_JOBS], job_ids[steps.SLICE_JOBS :]
    for job in state.find_all(now):
        apply(state, job, action)
    if rest:
        state.bulk.store(BulkChange(action, len(rest), group_id), rest)


def _newest_number(state: StateView, group_id: str) -> int:
    with state.store.read() as reader:
        stored = reader.jobs(JobFilter(group_id=group_id), 1)
    jobs = (*stored, *state.changes.new_jobs.values())
    return max((job.number for job in jobs if job.group_id == group_id), default=0)


def _renamed(spec: JobSpec, title: str) -> JobSpec:
    assert spec.point is not None
    name = check_name("the name", fill(title, dict(spec.point.values)))
    return replace(spec, name=name, point=replace(spec.point, title=title))


def _limited(spec: JobSpec, most: int | None) -> JobSpec:
    assert spec.point is not None
    if spec.point.max_parallel == most:
        return spec
    return replace(spec, point=replace(spec.point, max_parallel=most))


def _members(state: StateView, group_id: str) -> Iterator[list[JobRecord]]:
    """Yields all the group's jobs that are kept, a slice at a time."""
    after, size = 0, steps.SLICE_JOBS
    while True:
        with state.store.read() as reader:
            stored = reader.member_ids(group_id, after, size + 1)
        jobs = state.find_all([job_id for _, job_id in stored[:size]])
        if len(stored) <= size:
            yield jobs + [
                job for job in state.changes.new_jobs.values() if job.group_id == group_id
            ]
            return
        yield jobs
        after = stored[size - 1][0]
