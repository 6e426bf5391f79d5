"""Edits jobs that are in the queue: their options, a running one's time limit, or their order."""

import math
from collections.abc import Sequence

from msgspec import UNSET, Struct, structs
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft, with_stated_limit
from dibs.control.drafting.start_conditions import states_dependencies
from dibs.control.execution import advance_bookings, dependencies, interruptions
from dibs.control.jobs import admission_checks, approvals, group_edits
from dibs.control.jobs.actions import require
from dibs.control.jobs.approvals import ASKED_FOR, ApprovalNeed
from dibs.control.permissions import changeable
from dibs.control.policy import approval_rules, budgets, share_bounds
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalChange, ApprovalStatus
from dibs.model.errors import Invalid, Rejected, WrongState
from dibs.model.job import SYSTEM, Dependency, JobRecord, JobSpec, live_refs
from dibs.model.options import OPTIONS
from dibs.model.people import Level, User
from dibs.model.states import Status
from dibs.model.submission import Edit
from dibs.model.text import plural
from dibs.model.units import format_duration, unit_warnings

_UNSTATED = structs.asdict(Edit())
_MOST_TOLD = 20  # of a list's entries, in the story of each job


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
        changeable(caller, job)
        if (job.spec, job.payload_digest) != (revision.spec, revision.payload_digest):
            raise WrongState(f"job {job.id} was edited meanwhile; try again")
    jobs = [job for job, _ in pairs]
    queued = [(job, each.draft) for job, each in pairs if job.status is not Status.RUNNING]
    per_job = replace(edit, max_parallel=None, name=None) if group_id else edit
    if stated_in(edit).keys() == {"annotations"}:
        return _annotate(state, caller, pairs)
    if not queued and per_job == edit:
        return _set_time_limit(state, caller, jobs, edit)
    if before is not None:
        if edit != Edit(before=edit.before):
            raise Invalid("before takes no other options; edit in two steps")
        _move_before(state, caller, [job for job, _ in queued], before)
        return []
    group_edit = group_edits.GroupEdit(edit.name, edit.max_parallel)
    if group_id:
        group_edits.check(state, group_id, group_edit)
    warnings = _revise(state, caller, queued, per_job) if queued else []
    if group_id:
        group_edits.change(state, caller, group_id, group_edit)
    if len(queued) < len(jobs) and per_job != Edit():
        warnings.append("its running jobs stay as they are")
    return warnings


def _revise(
    state: State, caller: User, queued: Sequence[tuple[JobRecord, JobDraft]], edit: Edit
) -> list[str]:
    """Edits waiting jobs, which keep their places and are screened as new ones would be."""
    if not (stated := stated_in(edit)):
        return []
    jobs = [job for job, _ in queued]
    if edit.requires_approval is False and (asked := [job for job in jobs if job.approval_id]):
        raise Rejected(
            f"requires_approval: job {asked[0].id} has asked for approval, which an edit cannot "
            "take back; cancel it, and submit it anew"
        )
    trials = [replace(job, spec=draft.spec) for job, draft in queued]
    if states_dependencies(edit):
        _follow_anew(state, trials)
    if stated.keys() & {"name", "one_at_a_time"}:
        namesakes = set(state.prerequisites.namesakes.earlier(trials[0])) - {j.id for j in jobs}
        dependencies.refuse_circle(state, trials, list(map(Dependency, namesakes)))
    # A booking keeps its cards through an edit of its name, say.
    moves = any(
        (t.spec.booking and replace(t.spec, name=j.spec.name) != j.spec)
        for j, t in zip(jobs, trials, strict=True)
    )
    booked = advance_bookings.plan(state, trials) if moves else {}
    needs_screening = any(OPTIONS[name].edit != "free" for name in stated)
    needs: list[ApprovalNeed | None] = [None] * len(jobs)
    warnings: list[str] = []
    if needs_screening:
        needs, warnings = _screen(state, jobs, trials, bool(edit.requires_approval))
    cause = ", ".join(_describe(name, stated[name]) for name in stated if OPTIONS[name].in_story)
    if states_dependencies(edit):
        dependencies.share_awaits(state, trials)
    for (job, draft), trial, need in zip(queued, trials, needs, strict=True):
        change = approvals.change_by_edit(state, job, cause)
        state.withdraw(job)
        state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
        state.changes.payloads[draft.payload_digest] = draft.payload
        job.spec, job.awaits, job.payload_digest = trial.spec, trial.awaits, draft.payload_digest
        job.awaits_list = trial.awaits_list
        if edit.priority is not None:
            job.priority_override = edit.priority
        state.record(job, "edited", caller.name, cause)
        if needs_screening:
            # A lost attempt must not be adopted if its worker returns: it ran the unedited job.
            for replica in (each for attempt in job.attempts[-1:] for each in attempt.parts):
                replica.cut_off = False
            _set_approval(state, job, need, change)
        state.reschedule(job)
        if moves:
            warnings += advance_bookings.keep(state, job, booked.get(job.id))
    target = f"job {jobs[0].id}" if len(jobs) == 1 else f"group {jobs[0].group_id}"
    detail = f"{plural(len(jobs), 'job')} of {jobs[0].user}: {', '.join(stated)}"
    state.audit(caller, "job.edit", target, detail)
    return [*queued[0][1].warnings, *warnings]


def _annotate(state: State, caller: User, pairs: Sequence[tuple[JobRecord, Revision]]) -> list[str]:
    """Changes the annotations of jobs, which even a running job can take."""
    for job, revision in pairs:
        job.spec = replace(job.spec, annotations=revision.draft.spec.annotations)
        state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
        state.record(job, "edited", caller.name, "annotations")
    target = f"job {job.id}" if len(pairs) == 1 else f"group {job.group_id}"
    state.audit(caller, "job.edit", target, f"of {job.user}: annotations")
    return []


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


def _follow_anew(state: State, trials: Sequence[JobRecord]) -> None:
    outlook = dependencies.evaluate(state, trials[0].spec.after)
    if outlook.why_never:
        raise Rejected(f"it would be cancelled, since {outlook.why_never}")
    dependencies.refuse_circle(state, trials, outlook.awaits)
    for trial in trials:
        trial.awaits = outlook.awaits


def _screen(
    state: State, jobs: Sequence[JobRecord], trials: Sequence[JobRecord], asked: bool
) -> tuple[list[ApprovalNeed | None], list[str]]:
    owner = state.directory.user(jobs[0].user_id)
    grounds = [approvals.grounds_of(state, job) + ([ASKED_FOR] if asked else []) for job in jobs]
    for trial, own in zip(trials, grounds, strict=True):
        if trial.approval_id and not own:
            spec = admission_checks.with_time_limit(state, trial.spec)
            spec = share_bounds.with_bound(spec, share_bounds.bound_for(state, spec.request))
            own += approvals.grounds_if_outgrown(state, trial.approval_id, spec)
    moved = [n for n, job in enumerate(jobs) if job.spec.provider != trials[n].spec.provider]
    # A daily limit may bind only one provider, so a job from before today counts as it moves.
    uncounted = sum(jobs[n].queued_at <= state.clock.wall() - DAY_SECONDS for n in moved)
    passed = approval_rules.daily_limit_grounds(state, owner, trials, uncounted) if moved else []
    for n in moved:
        if (job := jobs[n]).attempts:
            raise Rejected(f"job {job.id} has run before, so it cannot go to or leave the cloud")
        grounds[n] += [g for g in passed[n] if state.rules[str(g.rule_id)].applies_to_provider]
    try:
        for job in jobs:  # a job's old estimate must not count against its new one
            state.spending.forget(job)
        found = admission_checks.screen(state, owner, trials, grounds)
    finally:
        for job in jobs:
            state.spending.track(job)
    if uncounted:
        state.changes.submissions.append((owner.id, state.clock.wall(), uncounted))
    return found


def _set_approval(
    state: State, job: JobRecord, need: ApprovalNeed | None, change: ApprovalChange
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


def _set_time_limit(state: State, caller: User, jobs: Sequence[JobRecord], edit: Edit) -> list[str]:
    """Edits a running job, of which only the time limit can change."""
    job, *others = jobs
    if others:
        raise WrongState(f"all that is left of {job.group_id} runs; edit its jobs one by one")
    if edit.time_limit is UNSET or len(stated_in(edit)) > 1:
        raise WrongState(
            f"job {job.id} is running, so only its time limit can change, or else its annotations"
        )
    spec = with_stated_limit(job.spec, edit.time_limit)
    limit, before = spec.time_limit, job.spec.time_limit
    _check_reach(state, job, limit or math.inf)
    if limit is None and job.spec.booking:
        raise Rejected("a booking must have a time limit")
    changed = replace(job, spec=spec)
    interruptions.check_extension(state, job, changed)
    need, warnings = budgets.screen_extension(state, job, changed)
    if before and (limit or math.inf) > before:
        admission_checks.with_time_limit(state, changed.spec)
        if caller.level is not Level.ADMIN:
            _check_extension(state, changed, need)
    job.spec = changed.spec
    state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
    assert spec.keeper_limit is not None
    state.retime_replicas(job, spec.keeper_limit)
    change = f"time limit from {format_duration(before) if before else 'none'} to "
    change += format_duration(limit) if limit else "none"
    state.update(job, "edited", caller.name, change)
    state.audit(caller, "job.edit", f"job {job.id}", f"of {job.user}: {change}")
    return warnings + unit_warnings("the time limit", edit.time_limit)


def may_retime(state: StateView, job: JobRecord) -> bool:
    """Whether the job runs, and its time limit can be changed."""
    if job.status is not Status.RUNNING:
        return False
    try:
        _check_reach(state, job, math.inf)
    except WrongState:
        return False
    return True


def _check_reach(state: StateView, job: JobRecord, limit: float) -> None:
    """Refuses a time limit that has passed, or that some replica cannot be told of."""
    attempt = job.attempts[-1]
    ran = state.now() - attempt.started_steady
    if attempt.stopping or ran >= (job.spec.time_limit or math.inf):
        raise WrongState(f"job {job.id} is being stopped already")
    if limit <= ran:
        raise Rejected(
            f"a time limit counts from the start, and job {job.id} has run for "
            f"{format_duration(ran)}; `dibs cancel` stops it now"
        )
    for ref in live_refs(job, attempt):
        if not state.backends.capabilities(ref.place).retimes:
            holder = "its provider" if job.spec.cloud else "Kubernetes"
            raise WrongState(f"{holder} keeps the time limit of job {job.id}, which is now fixed")
        if not state.can_retime(ref):
            raise WrongState(f"{ref.node} is out of reach, so job {job.id} cannot be told")


def _check_extension(state: State, job: JobRecord, over_budget: str | None) -> None:
    """Refuses more time that needs approval, since a running job cannot wait for one."""
    (match,) = approval_rules.matches(state, state.directory.user(job.user_id), [job])
    outgrown = approvals.grounds_if_outgrown(state, job.approval_id, job.spec)
    lasting = next((each.reason for each in approvals.grounds_of(state, job) + outgrown), None)
    if need := over_budget or (match and match[1]) or lasting:
        raise Rejected(f"more time needs approval ({need}); an admin can make this edit")
    if state.scheduler.waits_on(job.id):
        raise Rejected(
            f"job {job.id} was let ahead of a waiting job because of its short time limit; an "
            "admin can make this edit"
        )


def _move_before(state: State, caller: User, movers: Sequence[JobRecord], before: str) -> None:
    """Puts jobs ahead of another, by trading their owner's places and the waits earned there."""
    first, moving = movers[0], {job.id for job in movers}
    passed = state.unfinished_in(before) or [require(state, before)]
    passed = [job for job in passed if job.status is Status.PENDING and job.id not in moving]
    if not passed:
        raise WrongState(f"{before} is not another job that is pending")
    for job in (*movers, *passed):
        _check_comparable(first, job)
    own = (state.jobs[job_id] for job_id in state.scheduler.waiting)
    line = [job for job in own if _line_of(job) == _line_of(first)]
    ahead_of = {job.id for job in passed}
    line = line[next(nth for nth, job in enumerate(line) if job.id in ahead_of) :]
    wanted = sorted(line, key=lambda job: job.id not in moving)
    trades = [(job, old) for job, old in zip(wanted, line, strict=True) if job is not old]
    for job, _ in trades:
        state.withdraw(job)
        state.stop_waiting(job)
    # Sorted, since a boost may have put a later job first, and could be lost again.
    orders = sorted(old.order for _, old in trades)
    waits = sorted((old.waited for _, old in trades), reverse=True)
    for (job, _), order, waited in zip(trades, orders, waits, strict=True):
        job.moved_to, job.waited = order, waited
        where = f"before {before}" if job.id in moving else f"behind {first.id}"
        state.update(job, "moved", caller.name, where)
    state.audit(caller, "job.edit", f"job {first.id}", f"of {first.user}: before {before}")


def _line_of(job: JobRecord) -> tuple[int, str, int]:
    return job.user_id, job.spec.queue, job.effective_priority


def _check_comparable(job: JobRecord, other: JobRecord) -> None:
    if other.status is not Status.PENDING:
        raise WrongState(f"job {other.id} is {other.status}, and has no place in line")
    if other.user_id != job.user_id:
        raise Invalid(f"job {other.id} is someone else's, and only one's own can be reordered")
    if other.spec.queue != job.spec.queue:
        raise Invalid(f"job {other.id} is in another queue, and queues take turns by their shares")
    if other.effective_priority != job.effective_priority:
        raise Invalid(f"job {other.id} has another priority, and that decides their order")
