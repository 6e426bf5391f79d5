"""Which actions the dashboard offers a user: those that would not be refused outright."""

from itertools import islice

from dibs.control.drafting import reruns
from dibs.control.jobs import approvals, requeue, results
from dibs.control.jobs.edits import time_limits
from dibs.control.permissions import changeable, require_submitter
from dibs.control.services.dashboard.offers import passes
from dibs.control.state.view import StateView
from dibs.model.group import GroupRecord
from dibs.model.job import JobRecord
from dibs.model.people import Level, User
from dibs.model.states import ENDED, Status
from dibs.model.submission import JobOptions

_MOST_COUNTED = 10_000
_WAITING = frozenset({Status.PENDING, Status.BLOCKED})


def may_submit(state: StateView, caller: User) -> bool:
    return passes(lambda: require_submitter(caller, state.settings))


def actions_on(state: StateView, caller: User, subject: JobRecord | GroupRecord) -> list[str]:
    if isinstance(subject, GroupRecord):
        job, present = subject.member, {status for status, n in subject.counts.items() if n}
        retriable = subject.can_run_as_they_did
        held, waiting = subject.held, sum(subject.counts[each] for each in _WAITING)
    else:
        job, present = subject, {subject.status}
        held, waiting = int(job.held), 1
        retriable = job.ended and job.has_environment
    owns = passes(lambda: changeable(caller, job))
    request = state.approvals.get(job.approval_id or 0)
    answers = request is not None and caller.level.reaches(request.approver_level)
    waits = bool(present & _WAITING)
    has_results = job is subject and job.ended and bool(results.unfetched_of(state, job))
    offered = {
        "approve": answers and approvals.is_impartial(caller, job),
        "reject": answers,
        "retry": owns and retriable and may_submit(state, caller),
        "again": job is subject and _lacks_only_variables(state, caller, job),
        "release": owns and Status.PENDING in present and held > 0,
        "hold": owns and Status.PENDING in present and held < waiting,
        "edit": owns and (waits or (job is subject and time_limits.may_retime(state, job))),
        "priority": waits and caller.level.reaches(Level.LEAD),
        "requeue": owns and job is subject and requeue.may_requeue(state, caller, job),
        "give_up": owns and job is subject and bool(requeue.ranks_to_give_up(state, job)),
        "cancel": owns and not present <= ENDED,
        "discard": owns and has_results,
        "delete": owns and present <= ENDED and not has_results,
    }
    return [action for action, applies in offered.items() if applies]


def _lacks_only_variables(state: StateView, caller: User, job: JobRecord) -> bool:
    """Whether a job's environment was erased, and a form can give all else that a retry needs."""
    if not job.ended or job.has_environment or not may_submit(state, caller):
        return False
    typed = JobOptions(inherited_env={}, env=dict.fromkeys(job.spec.env_names, ""))
    return passes(lambda: reruns.check(caller, job, typed))


def count_to_approve(state: StateView, caller: User) -> int:
    """Counts the jobs that the caller could approve now. A group counts once."""
    blocked = (state.jobs[a.job_id] for a in islice(state.approvals.values(), _MOST_COUNTED))
    rows = {job.group_id or job.id: job for job in blocked}
    return sum("approve" in actions_on(state, caller, job) for job in rows.values())
