"""Whether the code that a job started with is the code that it was submitted with."""

from collections.abc import Sequence

from dibs.control.state import trust
from dibs.control.state.live import State
from dibs.model.backend_messages import TreeCheck, TreeChecked
from dibs.model.job import SYSTEM, Event, JobRecord
from dibs.model.node import Place
from dibs.model.text import listing, plural

_CHANGED, _UNCHANGED = "tree_changed", "tree_unchanged"
_AT_ONCE_SECONDS = 0.05


def order_check(state: State, job: JobRecord) -> None:
    """For an attempt that begins. Only a machine with this one's files has this one's tree."""
    checkout, attempt = job.spec.checkout, job.attempts[-1]
    if not checkout or job.spec.snapshot_of or _began_at_once(job):
        return
    # git runs here, and a work tree's configuration can make it run anything.
    if not state.fleet.local.trusts(trust.authors_of(state.directory, job)):
        return
    part = attempt.parts[0]
    if part.place is Place.LOCAL or (
        part.place is Place.WORKER and state.scheduler.machines[part.node].node.shared_fs
    ):
        owner = state.directory.user(job.user_id)
        account = state.directory.account_of(owner, state.settings)
        state.effects.tree_checks.append(
            TreeCheck(
                job.id,
                checkout.root,
                checkout.commit,
                account,
                checkout.seen_at,
                attempt.started_at,
            )
        )


def note(state: State, report: TreeChecked) -> None:
    if report.changed is None or (job := state.find(report.job_id)) is None:
        return
    if report.changed:
        files = f"{plural(len(report.changed), 'file')} changed"
        state.record(job, _CHANGED, SYSTEM, f"{files} before it started: {listing(report.changed)}")
    else:
        state.record(job, _UNCHANGED, SYSTEM, "no file changed before it started")


def tree_changed(job: JobRecord, story: Sequence[Event]) -> bool | None:
    """By the start of its latest attempt. None if that is not known."""
    if not (job.spec.checkout and job.attempts):
        return None
    if job.spec.snapshot_of or _began_at_once(job):
        return False
    kinds = (e.kind for e in reversed(story) if e.kind in (_CHANGED, _UNCHANGED, "started"))
    return {_CHANGED: True, _UNCHANGED: False}.get(next(kinds, ""))


def _began_at_once(job: JobRecord) -> bool:
    assert job.spec.checkout is not None
    waited = (job.started_at or 0.0) - job.spec.checkout.seen_at
    return len(job.attempts) == 1 and waited < _AT_ONCE_SECONDS
