"""The jobs of one sweep or array, seen as one."""

from msgspec import Struct

from dibs.model.failure_causes import Cause
from dibs.model.job import JobRecord
from dibs.model.states import Status

# The first of these that any of its jobs has is the group's.
_PRECEDENCE = (Status.RUNNING, Status.PENDING, Status.BLOCKED, Status.FAILED, Status.CANCELLED)


class GroupRef(Struct, frozen=True):
    id: str
    member: JobRecord  # any of its jobs, which all have one owner


class GroupRecord(Struct, frozen=True):
    """A group's jobs, counted. A retry replaces its original; a deleted job counts as it ended."""

    id: str
    member: JobRecord
    counts: dict[Status, int]
    deleted: int
    held: int  # of those that wait
    retried: dict[Status, int]  # the kept jobs that a retry has replaced, by how they ended
    causes: list[Cause]  # of its failed jobs that are kept
    # Of its failed jobs, or else of its cancelled ones: some are kept, each with its environment.
    can_run_as_they_did: bool

    @property
    def status(self) -> Status:
        return status_of(self.counts)


def status_of(counts: dict[Status, int]) -> Status:
    """Returns the status of a group that has so many jobs in each."""
    return next((s for s in _PRECEDENCE if counts.get(s)), Status.COMPLETED)
