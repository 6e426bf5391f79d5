"""Changes the time limit of a running job."""

import math
from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from dibs.control.drafting.spec import with_stated_limit
from dibs.control.execution import interruptions
from dibs.control.jobs import admission_checks, approvals
from dibs.control.policy import approval_rules, budgets
from dibs.control.state.bulk.steps import at_once
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import Rejected, WrongState
from dibs.model.job import JobRecord, live_refs
from dibs.model.people import Level, User
from dibs.model.states import Status
from dibs.model.submission import Edit
from dibs.model.units import format_duration, unit_warnings


def change(state: State, caller: User, jobs: Sequence[JobRecord], edit: Edit) -> list[str]:
    """Edits a running job, of which only the time limit can change."""
    job, *others = jobs
    if others:
        raise WrongState(f"all that is left of {job.group_id} runs; edit its jobs one by one")
    if edit.time_limit is UNSET or edit != Edit(time_limit=edit.time_limit):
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
    if job.group_id:
        state.bulk.resizes[job.group_id] += 1
    state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
    assert spec.keeper_limit is not None
    state.retime_replicas(job, spec.keeper_limit)
    cause = f"time limit from {format_duration(before) if before else 'none'} to "
    cause += format_duration(limit) if limit else "none"
    state.update(job, "edited", caller.name, cause)
    state.audit(caller, "job.edit", f"job {job.id}", f"of {job.user}: {cause}")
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
    (match,) = at_once(approval_rules.matches(state, state.directory.user(job.user_id), [job]))
    outgrown = approvals.grounds_if_outgrown(state, job.approval_id, job.spec)
    lasting = next((each.reason for each in approvals.grounds_of(state, job) + outgrown), None)
    if need := over_budget or (match and match[1]) or lasting:
        raise Rejected(f"more time needs approval ({need}); an admin can make this edit")
    if state.scheduler.waits_on(job.id):
        raise Rejected(
            f"job {job.id} was let ahead of a waiting job because of its short time limit; an "
            "admin can make this edit"
        )
