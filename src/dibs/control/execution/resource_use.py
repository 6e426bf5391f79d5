"""The memory and CPU time that a job has used, whether it has ended or still runs."""

from collections.abc import Iterable

from dibs.control.state.view import StateView
from dibs.model.job import JobRecord, ref_to
from dibs.model.people import User
from dibs.model.resources import ResourceUse


def use_by_replica(state: StateView, _: User, job: JobRecord) -> list[list[ResourceUse | None]]:
    """Returns what each replica of each attempt has used, where that is known."""
    found = [[replica.used for replica in attempt.parts] for attempt in job.attempts]
    if attempt := job.running_attempt:
        for rank, replica in enumerate(attempt.parts):
            if not replica.end:
                found[-1][rank] = state.backends.resource_use(ref_to(job, attempt, rank))
    return found


def combined(uses: Iterable[ResourceUse | None]) -> ResourceUse | None:
    """Returns the highest peak, since `--memory` is for one replica, and all of the CPU time."""
    if not (known := [use for use in uses if use]):
        return None
    seconds = round(sum(use.cpu_seconds for use in known), 3)
    return ResourceUse(max(use.peak_memory for use in known), seconds)
