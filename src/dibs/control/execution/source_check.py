"""Checks whether a job starts with the code that it was submitted with."""

from collections.abc import Sequence

from dibs.control.state import trust
from dibs.control.state.effects import CheckTree
from dibs.control.state.live import State
from dibs.model.backend_messages import TreeCheck, TreeChecked
from dibs.model.job import SYSTEM, Event, JobRecord, ref_to
from dibs.model.text import listing, plural

_CHANGED, _UNCHANGED = "tree_changed", "tree_unchanged"
_AT_ONCE_SECONDS = 0.05


def order_check(state: State, job: JobRecord) -> None:
    """Has the work tree of a starting job checked, if its node shares the server's files."""
    checkout, attempt = job.spec.checkout, job.attempts[-1]
    if not checkout or job.spec.snapshot_of or _began_at_once(job):
        return
    # git runs on the server's machine, and a work tree's configuration can make it run anything.
    if not state.fleet.local.trusts(trust.authors_of(state.directory, job)):
        return
    ref = ref_to(job, attempt)
    runs_in_cwd = state.backends.capabilities(ref.place).runs_in_cwd
    if runs_in_cwd and state.scheduler.nodes[ref.node].shared_fs:
        account = state.directory.account_of(state.directory.user(job.user_id), state.settings)
        times = checkout.seen_at, attempt.started_at
        check = TreeCheck(job.id, checkout.root, checkout.commit, account, *times)
        state.effects.append(CheckTree(ref, check))


def note(state: State, report: TreeChecked) -> None:
    """Records the result of a check as an event of its job."""
    if report.changed is None:
        return
    kind, cause = _UNCHANGED, "no file changed before it started"
    if report.changed:
        files = f"{plural(len(report.changed), 'file')} changed"
        kind, cause = _CHANGED, f"{files} before it started: {listing(report.changed)}"
    if job := state.jobs.get(report.job_id):
        state.record(job, kind, SYSTEM, cause)
    else:  # loading an ended job would cost more than its whole hand-over did
        event = Event(state.clock.wall(), kind, SYSTEM, cause)
        state.changes.late_events.append((report.job_id, event))


def tree_changed(job: JobRecord, events: Sequence[Event]) -> bool | None:
    """Whether the job's work tree had changed when its latest attempt began; None if unknown."""
    if not (job.spec.checkout and job.attempts):
        return None
    if job.spec.snapshot_of or _began_at_once(job):
        return False
    kinds = (e.kind for e in reversed(events) if e.kind in (_CHANGED, _UNCHANGED, "started"))
    return {_CHANGED: True, _UNCHANGED: False}.get(next(kinds, ""))


def _began_at_once(job: JobRecord) -> bool:
    assert job.spec.checkout is not None
    waited = (job.started_at or 0.0) - job.spec.checkout.seen_at
    return len(job.attempts) == 1 and waited < _AT_ONCE_SECONDS
