"""What `dibs wait` asks: how jobs ended, deleted ones too, and which have yet to be reported."""

from litestar import get
from litestar.params import FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes, action
from dibs.control.jobs import lookup, outcomes
from dibs.control.jobs.outcomes import JobResult, Unreported
from dibs.model.group import status_of
from dibs.model.people import Level
from dibs.model.states import ENDED, Status

_TAGS = ["jobs"]


class JobOutcome(Struct):
    job_id: str
    status: Status
    is_terminal: bool
    deleted: bool
    retried_as: str | None


class GroupOutcome(Struct):
    group_id: str
    status: Status
    is_terminal: bool
    size: int
    counts: dict[Status, int]
    deleted: int


class OutcomeEntry(Struct):
    """The outcome of a job or of a group. The other field is null."""

    job: JobOutcome | None = None
    group: GroupOutcome | None = None


class Reported(Struct, forbid_unknown_fields=True):
    through: int


@get("/api/v1/outcome", summary="How a job or a group stands, even if deleted", tags=_TAGS)
async def outcome(request: Call, name: FromQuery[str]) -> OutcomeEntry:
    found = await outcomes.result_of(request.queries.read, request.ask(lookup.id_to_await, name))
    if isinstance(found, JobResult):
        job, retry_id = found.job, found.retry.id if found.retry else None
        return OutcomeEntry(job=JobOutcome(job.id, job.status, job.ended, job.deleted, retry_id))
    status, size = status_of(found.counts), sum(found.counts.values())
    group = GroupOutcome(found.id, status, status in ENDED, size, found.counts, found.deleted)
    return OutcomeEntry(group=group)


@get("/api/v1/unreported", summary="One's unfinished jobs and unreported failures", tags=_TAGS)
async def unreported(request: Call) -> Unreported:
    return await request.ask(outcomes.unreported, request.queries.read)


@action("/api/v1/reported", summary="Mark one's failures as reported", tags=_TAGS)
async def reported(request: Call, data: Reported) -> Reported:
    return Reported(await request.do(outcomes.note_reported, data.through))


ROUTES: Routes = {Level.VIEWER: [outcome, unreported, reported]}
