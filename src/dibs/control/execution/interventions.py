"""What dibs does to a running job of its own accord: warn its owner, or stop it."""

from dibs.control.state.live import State
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.states import Outcome

WARNING = "warning"  # the kind of event that `warn` records


def warn(state: State, job: JobRecord, cause: str, subject: str | None = None) -> None:
    """Adds a warning to the job's story, and so sends its owner a message.

    A running job also shows it for the rest of its attempt, in which it gets only one warning of
    each `subject`. A sweep sends only one message for each.
    """
    if attempt := job.running_attempt:
        given = attempt.parts[0].warnings
        if (subject or cause) in given:
            return
        given[subject or cause] = cause
    state.record(job, WARNING, SYSTEM, cause)


def subject_of(job: JobRecord, cause: str) -> str:
    """Returns the subject of one of the job's warnings, which is empty if it was given none."""
    given = job.attempts[-1].parts[0].warnings if job.attempts else {}
    return next((subject for subject, text in given.items() if text == cause != subject), "")


def stop(state: State, job: JobRecord, outcome: Outcome, cause: str) -> None:
    """Stops the running attempt with its grace. One that is being stopped keeps its outcome."""
    attempt = job.attempts[-1]
    if not attempt.stopping:
        attempt.stopping, attempt.detail = outcome, cause
        state.stop_replicas(job)
        state.update(job, "stopping", SYSTEM, cause)
