"""The few facts about a job that other jobs and scripts depend on, which outlive its deletion."""

from msgspec import Struct

from dibs.model.job import JobRecord
from dibs.model.states import ENDED, Status


class JobSummary(Struct, frozen=True, kw_only=True):
    """A job, kept or deleted, without its command, environment, output or error."""

    number: int
    id: str
    user_id: int
    team: str | None
    group_id: str | None
    group_number: int | None
    array_index: int | None
    has_group_name: bool  # its name stands for its whole group
    status: Status
    cancelled_by_owner: bool
    retry_of: str | None
    queued_at: float
    completed_at: float | None
    request_digest: str | None
    deleted: bool = False

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def named_id(self) -> str:
        """The id that its name stands for: its group's, or its own."""
        return self.group_id if self.group_id and self.has_group_name else self.id


def summary_of(job: JobRecord, deleted: bool = False) -> JobSummary:
    return JobSummary(
        number=job.number,
        id=job.id,
        user_id=job.user_id,
        team=job.team,
        group_id=job.group_id,
        group_number=job.group_number,
        array_index=job.array_index,
        has_group_name=job.spec.point is not None and job.spec.point.title == job.spec.name,
        status=job.status,
        cancelled_by_owner=job.error == cancelled_by(job.user),
        retry_of=job.retry_of,
        queued_at=job.queued_at,
        completed_at=job.completed_at,
        request_digest=job.request_digest,
        deleted=deleted,
    )


def cancelled_by(user: str) -> str:
    """Returns the `error` of a job that this user cancelled."""
    return f"cancelled by {user}"
