"""Attempts that run under another server's keepers, where this one can neither see nor stop them.

They count as running, so that none starts twice, until that server is active again.
"""

from dibs.control import inbox
from dibs.control.state import State, live_refs
from dibs.model.job import SYSTEM
from dibs.model.launch import AttemptEnded, Ending
from dibs.model.states import Outcome


def end_cancelled(state: State) -> None:
    """A cancel is the way out if that host is gone for good, so it cannot wait for the host."""
    if not state.elsewhere:
        return
    state.effects.stops = [ref for ref in state.effects.stops if ref.handle not in state.elsewhere]
    for handle, place in state.elsewhere.items():
        job = state.jobs.get(place["job"])
        attempt = job.running_attempt if job else None
        if not (job and attempt and attempt.stopping is Outcome.CANCELLED):
            continue
        for ref in (ref for ref in live_refs(job, attempt) if ref.handle == handle):
            host = place["host"]
            cause = f"it may still run on {host}, whose server stops it when it is active again"
            state.record(job, "unwatched", SYSTEM, cause)
            inbox.take(state, AttemptEnded(ref=ref, ending=Ending.LOST))
