"""What dibs does to a running job of its own accord: warn its owner, or stop it."""

from dibs.control.state.live import State
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.states import Outcome

WARNING = "warning"  # the kind of event that `warn` records


def warn(state: State, job: JobRecord, cause: str) -> None:
    """Adds a warning to the job's story, and so sends its owner a message."""
    state.record(job, WARNING, SYSTEM, cause)


def stop(state: State, job: JobRecord, outcome: Outcome, cause: str) -> None:
    """Stops the running attempt with its grace. One that is being stopped keeps its outcome."""
    attempt = job.attempts[-1]
    if not attempt.stopping:
        attempt.stopping, attempt.detail = outcome, cause
        state.stop_replicas(job)
        state.update(job, "stopping", SYSTEM, cause)
