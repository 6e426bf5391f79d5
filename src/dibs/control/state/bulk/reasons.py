"""Says why a job waits that a bulk change has yet to reach."""

from collections.abc import Sequence

from dibs.model.bulk_changes import (
    AnswerEach,
    BulkAction,
    CancelEach,
    FreeEach,
    HoldEach,
    RescheduleEach,
)
from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status


def why_withheld(job: JobRecord, due: Sequence[BulkAction]) -> Reason | None:
    """Returns what is about to be done to a waiting job, which outdates any other reason."""
    if not due or job.status not in (Status.PENDING, Status.BLOCKED):
        return None
    action = next((each for each in due if isinstance(each, CancelEach)), due[0])
    return Reason(ReasonCode.CHANGING, f"it is about to be {_done_by(action)}, with many others")


def _done_by(action: BulkAction) -> str:
    match action:
        case CancelEach():
            return "cancelled"
        case HoldEach(held=held):
            return "held" if held else "released"
        case AnswerEach(yes=yes):
            return "approved" if yes else "rejected"
        case FreeEach() | RescheduleEach():
            return "looked at again"
    return "changed"
