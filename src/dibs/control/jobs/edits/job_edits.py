"""Edits the options of jobs that are in the queue, and passes on the other kinds of edit."""

from collections.abc import Iterator, Sequence
from itertools import compress

from msgspec import Struct, structs
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.drafting.start_conditions import states_dependencies
from dibs.control.execution import advance_bookings, dependencies
from dibs.control.jobs import admission_checks, approvals, circles
from dibs.control.jobs.admission_checks import Screening
from dibs.control.jobs.approvals import ASKED_FOR
from dibs.control.jobs.circles import CircleCheck
from dibs.control.jobs.edits import group_edits, reorder, time_limits
from dibs.control.jobs.staging import Overtaken, Prepared, SliceReader, SliceWriter
from dibs.control.permissions import changeable
from dibs.control.policy import approval_rules, share_bounds
from dibs.control.state.bulk.changes import Underway, slices_of_ids
from dibs.control.state.bulk.steps import Steps, map_in_steps
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalChange, ApprovalNeed, ApprovalReason, ApprovalStatus
from dibs.model.bulk_changes import AnnotateEach, BulkChange, EditEach, ScreenedJob, Slice
from dibs.model.errors import Invalid, Rejected, WrongState
from dibs.model.job import SYSTEM, Dependency, JobRecord, JobSpec
from dibs.model.options import OPTIONS
from dibs.model.people import User
from dibs.model.states import Status
from dibs.model.submission import Edit
from dibs.model.text import plural

_UNSTATED = structs.asdict(Edit())
_WAITING = (Status.PENDING, Status.BLOCKED)
_MOST_TOLD = 20  # of a list's entries, in the story of each job


class Revision(Struct, frozen=True, gc=False):
    """A job as it was when the edit was drafted, and what it is to become."""

    job_id: str
    spec: JobSpec
    payload_digest: str
    draft: JobDraft


def prepare(
    state: StateView,
    caller: User,
    revisions: Sequence[Revision],
    edit: Edit,
    before: str | None,
    group_id: str | None = None,
) -> Steps[Prepared[list[str]]]:
    """Edits one job, or all or none of a group's jobs. The result is warnings."""
    found = yield from map_in_steps(revisions, lambda each: state.jobs.get(each.job_id))
    revisions = list(compress(revisions, found))
    if not (jobs := list(filter(None, found))):
        raise WrongState("it has ended, and can only be retried")
    # Even one job waits for a change to its sweep, since a rule may go by the whole sweep's size.
    its_group = changeable(caller, jobs[0]).group_id
    state.bulk.require_settled((), its_group)
    was_waiting = jobs[0].status in _WAITING
    prepared = yield from _prepare(state, caller, jobs, revisions, edit, before, group_id)

    def commit(state: State, change_id: int) -> list[str]:
        state.bulk.require_settled((job.id for job in jobs), its_group)
        if not group_id and was_waiting and jobs[0].status not in _WAITING:
            raise Overtaken(f"job {jobs[0].id}")
        for job, revision in zip(jobs, revisions, strict=True):
            if job.spec is not revision.spec or job.payload_digest != revision.payload_digest:
                _refuse_if_edited(job, revision, group_id)
        return prepared.commit(state, change_id)

    return Prepared(commit, prepared.slices)


def _refuse_if_edited(job: JobRecord, revision: Revision, group_id: str | None) -> None:
    # A start and an end change these too, but a group's edit passes over such a job.
    if group_id and (job.ended or job.status is Status.RUNNING):
        return
    if (job.spec, job.payload_digest) != (revision.spec, revision.payload_digest):
        raise WrongState(f"job {job.id} was edited meanwhile; try again")


def _prepare(
    state: StateView,
    caller: User,
    jobs: list[JobRecord],
    revisions: list[Revision],
    edit: Edit,
    before: str | None,
    group_id: str | None,
) -> Steps[Prepared[list[str]]]:
    drafts = [each.draft for each in revisions]
    if stated_in(edit).keys() == {"annotations"}:
        return _annotate(caller, jobs, drafts)
    waits = yield from map_in_steps(jobs, lambda job: job.status in _WAITING)
    queued, drafts = list(compress(jobs, waits)), list(compress(drafts, waits))
    per_job = replace(edit, max_parallel=None, name=None) if group_id else edit
    if not queued and per_job == edit:
        return Prepared(lambda state, _: time_limits.change(state, caller, jobs, edit))
    if before is not None:
        if edit != Edit(before=edit.before):
            raise Invalid("before takes no other options; edit in two steps")
        return (yield from reorder.prepare(state, caller, queued, before))
    of_group = revised = None
    if group_id:
        group_edit = group_edits.GroupEdit(edit.name, edit.max_parallel)
        of_group = yield from group_edits.check(state, group_id, group_edit)
        drafts = list((yield from group_edits.in_drafts(drafts, group_edit)))
    trials = (yield from _trials(state, queued, drafts, per_job)) if stated_in(per_job) else []
    circle_check = yield from _check_circles(state, trials, edit, group_id)
    if trials:
        revised = yield from _revise(state, caller, queued, trials, drafts, per_job)

    def commit(state: State, change_id: int) -> list[str]:
        some_ran = len(queued) < len(jobs) or any(job.status not in _WAITING for job in queued)
        if of_group:
            group_edits.confirm(state, of_group)
        if circle_check:
            # Turns may have passed even for one job, since its sweep's size is added up in steps.
            circle_check.confirm(state, _new_awaits(state, drafts, edit) or ())
        warnings = revised.commit(state, change_id) if revised else []
        if of_group:
            group_edits.change(state, caller, of_group)
        if some_ran and per_job != Edit():
            warnings.append("its running jobs stay as they are")
        return warnings

    return Prepared(commit, revised.slices) if revised else Prepared(commit)


def _revise(
    state: StateView,
    caller: User,
    jobs: list[JobRecord],
    trials: list[JobRecord],
    drafts: list[JobDraft],
    edit: Edit,
) -> Steps[Prepared[list[str]]]:
    """Edits waiting jobs, which keep their places and are screened as new ones would be."""
    stated, ids = stated_in(edit), [job.id for job in jobs]
    if edit.requires_approval is False and (asked := [job for job in jobs if job.approval_id]):
        raise Rejected(
            f"requires_approval: job {asked[0].id} has asked for approval, which an edit cannot "
            "take back; cancel it, and submit it anew"
        )
    # A booking, which is never in a group, keeps its cards through an edit of its name, say.
    old, new = jobs[0].spec, trials[0].spec
    moves = new.booking and replace(new, name=old.name) != old
    is_screened = any(OPTIONS[name].edit != "free" for name in stated)
    screening, uncounted = Screening([None] * len(jobs)), 0
    if is_screened:
        screening, uncounted = yield from _screen(state, jobs, trials, bool(edit.requires_approval))
    cause = ", ".join(_describe(name, stated[name]) for name in stated if OPTIONS[name].in_story)
    action = EditEach(caller.name, cause, edit.priority, is_screened, states_dependencies(edit))
    slice_writer, first = SliceWriter(drafts), jobs[0]

    def commit(state: State, change_id: int) -> list[str]:
        admission_checks.confirm(state, first.user_id, screening)
        # A booking's cards must be taken in the turn that finds them.
        booked = advance_bookings.plan(state, trials) if moves else {}
        if is_screened and first.group_id:
            state.bulk.resizes[first.group_id] += 1
        if uncounted:
            state.changes.submissions.append((first.user_id, state.clock.wall(), uncounted))
        change = slice_writer.change(action, first.group_id, screening.added)
        underway = state.bulk.begin(change_id, change, ids)
        with state.bulk.next_slice(underway) as part:
            apply_slice(state, underway, action, part)
        of_booking = advance_bookings.keep(state, first, booked.get(first.id)) if moves else []
        target = f"job {first.id}" if len(jobs) == 1 else f"group {first.group_id}"
        detail = f"{plural(len(jobs), 'job')} of {first.user}: {', '.join(stated)}"
        state.audit(caller, "job.edit", target, detail)
        return [*drafts[0].warnings, *screening.warnings, *of_booking]

    return Prepared(commit, slice_writer.slices(trials, screening.needs, are_new=False))


def apply_slice(state: State, underway: Underway, action: EditEach, part: Slice) -> None:
    slice_reader = SliceReader(state, underway, part)
    for job, screened in zip(map(state.jobs.get, part.job_ids), part.screened, strict=True):
        if job and job.status in _WAITING:
            with blaming(job.id, "edit"):
                _apply(state, job, action, screened, slice_reader)


def _apply(
    state: State, job: JobRecord, action: EditEach, screened: ScreenedJob, slice_reader: SliceReader
) -> None:
    change = approvals.change_by_edit(state, job, action.cause) if screened.need else None
    outlook = slice_reader.outlook(screened) if action.states_dependencies else None
    state.withdraw(job)
    state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
    job.spec, job.payload_digest = slice_reader.spec(screened), screened.payload_digest
    if outlook:
        job.awaits, job.awaits_list = outlook.awaits, outlook.awaits_list
    if action.priority is not None:
        job.priority_override = action.priority
    state.record(job, "edited", action.actor, action.cause)
    if action.is_screened:
        # A lost attempt must not be adopted if its worker returns: it ran the unedited job.
        for replica in (each for attempt in job.attempts[-1:] for each in attempt.parts):
            replica.cut_off = False
        _set_approval(state, job, screened.need, change)
    state.reschedule(job)
    if outlook and outlook.why_never:
        dependencies.give_up(state, job, outlook.why_never)


def _annotate(caller: User, jobs: list[JobRecord], drafts: list[JobDraft]) -> Prepared[list[str]]:
    """Changes the annotations of jobs, which even a running job can take."""

    def slices() -> Iterator[Slice]:
        for part in slices_of_ids(ids):
            own = drafts[part.offset : part.offset + len(part.job_ids)]
            yield replace(part, annotations=[draft.spec.annotations for draft in own])

    def commit(state: State, change_id: int) -> list[str]:
        action = AnnotateEach(caller.name)
        underway = state.bulk.begin(change_id, BulkChange(action, len(ids), first.group_id), ids)
        with state.bulk.next_slice(underway) as part:
            annotate_slice(state, action, part)
        target = f"job {first.id}" if len(jobs) == 1 else f"group {first.group_id}"
        state.audit(caller, "job.edit", target, f"of {first.user}: annotations")
        return []

    first, ids = jobs[0], [job.id for job in jobs]
    return Prepared(commit, slices())


def annotate_slice(state: State, action: AnnotateEach, part: Slice) -> None:
    for job, annotations in zip(map(state.jobs.get, part.job_ids), part.annotations, strict=True):
        if job:
            job.spec = replace(job.spec, annotations=annotations)
            state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
            state.record(job, "edited", action.actor, "annotations")


def stated_in(edit: Edit) -> dict[str, object]:
    given = structs.asdict(edit).items()
    return {name: value for name, value in given if value is not _UNSTATED[name]}


def _describe(name: str, value: object) -> str:
    if OPTIONS[name].secrecy == "secret" or name == "annotations" or value is True:
        return name
    if value is False:
        return f"{name}=false"
    if value in (None, "", [], {}):
        return f"{name}=none"
    if not isinstance(value, list):
        return f"{name}={value}"
    more = ",..." if len(value) > _MOST_TOLD else ""
    return f"{name}={','.join(map(str, value[:_MOST_TOLD]))}{more}"


def _trials(
    state: StateView, jobs: Sequence[JobRecord], drafts: Sequence[JobDraft], edit: Edit
) -> Steps[list[JobRecord]]:
    """Returns copies of the jobs as edited."""
    awaits = _new_awaits(state, drafts, edit)

    def trial(nth: int) -> JobRecord:
        job = jobs[nth]
        return replace(job, spec=drafts[nth].spec, awaits=job.awaits if awaits is None else awaits)

    return map_in_steps(range(len(jobs)), trial)


def _new_awaits(
    state: StateView, drafts: Sequence[JobDraft], edit: Edit
) -> tuple[Dependency, ...] | None:
    """Returns what the edit makes the jobs await, if it says. Refuses what can never be met."""
    if not (drafts and states_dependencies(edit)):
        return None
    awaited = dependencies.evaluate(state, drafts[0].spec.after)
    if awaited.why_never:
        raise Rejected(f"it would be cancelled, since {awaited.why_never}")
    return awaited.awaits


def _check_circles(
    state: StateView, trials: Sequence[JobRecord], edit: Edit, group_id: str | None
) -> Steps[CircleCheck | None]:
    """Refuses an edit after which jobs would wait for each other, if it is of a kind that can."""
    if not (edit.name or edit.one_at_a_time or states_dependencies(edit)):
        return None
    renamed: list[JobRecord] = []
    if group_id and edit.name:
        tried = {trial.id for trial in trials}
        renamed = yield from group_edits.as_renamed(state, group_id, edit.name, but=tried)
    return (yield from circles.check(state, trials, renamed))


def _screen(
    state: StateView, jobs: Sequence[JobRecord], trials: Sequence[JobRecord], asked: bool
) -> Steps[tuple[Screening, int]]:
    """Screens the jobs as edited. Also returns how many now count among the day's submissions."""
    owner = state.directory.user(jobs[0].user_id)

    def grounds_of(trial: JobRecord) -> tuple[ApprovalReason, ...]:
        own = approvals.grounds_of(state, trial) + ([ASKED_FOR] if asked else [])
        if trial.approval_id and not own:
            spec = admission_checks.with_time_limit(state, trial.spec)
            spec = share_bounds.with_bound(spec, share_bounds.bound_for(state, spec.request))
            own += approvals.grounds_if_outgrown(state, trial.approval_id, spec)
        return tuple(own)

    def changes_provider(nth: int) -> bool:
        moves = (job := jobs[nth]).spec.provider != trials[nth].spec.provider
        if moves and job.attempts:
            raise Rejected(f"job {job.id} has run before, so it cannot go to or leave the cloud")
        return moves

    grounds, every = (yield from map_in_steps(trials, grounds_of)), range(len(jobs))
    moved = list(compress(every, (yield from map_in_steps(every, changes_provider))))
    # A daily limit may bind only one provider, so a job from before today counts as it moves.
    a_day_ago = state.clock.wall() - DAY_SECONDS
    uncounted = sum(jobs[nth].queued_at <= a_day_ago for nth in moved)
    if moved:
        of_provider = {rule.id for rule in state.rules.values() if rule.applies_to_provider}
        passed = yield from approval_rules.daily_limit_grounds(state, owner, trials, uncounted)
        for nth in moved:
            grounds[nth] += tuple(each for each in passed[nth] if each.rule_id in of_provider)
    return (yield from admission_checks.screen(state, owner, trials, grounds, jobs)), uncounted


def _set_approval(
    state: State, job: JobRecord, need: ApprovalNeed | None, change: ApprovalChange | None
) -> None:
    """Replaces the job's open request, so that nobody approves one thing and gets another."""
    if unanswered := state.approvals.get(job.approval_id or 0):
        state.note_approval(replace(unanswered, status=ApprovalStatus.CANCELLED))
    if need:
        state.stop_waiting(job)
        approvals.open_request(state, job, need, change)
        state.record(job, "blocked", SYSTEM, need.reason)
    elif job.status is Status.BLOCKED:
        job.move_to(Status.PENDING)
        job.approval_id = None
        state.note_admitted(job)
        state.record(job, "unblocked", SYSTEM, "as edited, it needs no approval")
