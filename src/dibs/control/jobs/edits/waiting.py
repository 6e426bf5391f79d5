"""Edits waiting jobs, which keep their places and are screened as new ones would be."""

from collections.abc import Sequence

from msgspec import structs
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import dependencies
from dibs.control.jobs import admission_checks, approvals
from dibs.control.jobs.approvals import ASKED_FOR, ApprovalNeed
from dibs.control.policy import approval_rules
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.model.approvals import ApprovalChange, ApprovalStatus
from dibs.model.errors import Rejected
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.options import OPTIONS
from dibs.model.people import User
from dibs.model.states import Status
from dibs.model.submission import Edit
from dibs.model.text import plural

_UNSTATED = structs.asdict(Edit())


def revise(
    state: State, caller: User, queued: Sequence[tuple[JobRecord, JobDraft]], edit: Edit
) -> list[str]:
    stated = stated_in(edit)
    if not stated:
        return []
    jobs = [job for job, _ in queued]
    if edit.requires_approval is False and (asked := [job for job in jobs if job.approval_id]):
        raise Rejected(
            f"requires_approval: job {asked[0].id} has asked for approval, which an edit cannot "
            "take back; cancel it, and submit it anew"
        )
    trials = [replace(job, spec=draft.spec) for job, draft in queued]
    if stated.keys() & {"after", "after_any"}:
        _follow_anew(state, trials)
    needs_screening = any(OPTIONS[name].edit != "free" for name in stated)
    needs: list[ApprovalNeed | None] = [None] * len(jobs)
    warnings: list[str] = []
    if needs_screening:
        needs, warnings = _screen(state, jobs, trials, bool(edit.requires_approval))
    cause = ", ".join(_describe(name, stated[name]) for name in stated if OPTIONS[name].in_story)
    for (job, draft), trial, need in zip(queued, trials, needs, strict=True):
        change = approvals.change_by_edit(state, job, cause)
        state.withdraw(job)
        state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
        state.changes.payloads[draft.payload_digest] = draft.payload
        job.spec, job.awaits, job.payload_digest = trial.spec, trial.awaits, draft.payload_digest
        if edit.priority is not None:
            job.priority_override = edit.priority
        state.record(job, "edited", caller.name, cause)
        if needs_screening:
            _disown_lost_attempt(job)
            _set_approval(state, job, need, change)
        state.reschedule(job)
    target = f"job {jobs[0].id}" if len(jobs) == 1 else f"group {jobs[0].group_id}"
    detail = f"{plural(len(jobs), 'job')} of {jobs[0].user}: {', '.join(stated)}"
    state.audit(caller, "job.edit", target, detail)
    return [*queued[0][1].warnings, *warnings]


def stated_in(edit: Edit) -> dict[str, object]:
    given = structs.asdict(edit).items()
    return {name: value for name, value in given if value is not _UNSTATED[name]}


def _describe(name: str, value: object) -> str:
    if OPTIONS[name].secrecy == "secret" or value is True:
        return name
    if value is False:
        return f"{name}=false"
    if value in (None, "", [], {}):
        return f"{name}=none"
    return f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"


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
            own += approvals.grounds_if_outgrown(state, trial.approval_id, spec)
    moved = [n for n, job in enumerate(jobs) if job.spec.provider != trials[n].spec.provider]
    # A daily limit may bind only one provider, so a job from before today counts as it moves.
    uncounted = sum(jobs[n].queued_at <= state.clock.wall() - DAY_SECONDS for n in moved)
    passed = approval_rules.daily_limit_grounds(state, owner, trials, uncounted) if moved else []
    for n in moved:
        if jobs[n].attempts:
            raise Rejected(
                f"job {jobs[n].id} has run before, so it cannot go to or leave the cloud"
            )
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


def _disown_lost_attempt(job: JobRecord) -> None:
    """Keeps a lost attempt from being adopted if its worker returns: it ran the unedited job."""
    if job.attempts:
        for replica in job.attempts[-1].parts:
            replica.cut_off = False
