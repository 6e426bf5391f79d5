"""What `dibs wait` asks: how jobs ended, deleted ones too, and which have yet to be reported."""

import re
from functools import partial
from typing import Literal

from litestar.params import FromQuery
from msgspec import Struct

from dibs.api.call import Call, check_timeout
from dibs.api.routes import Routes
from dibs.api.views.jobs import JobView, job_views
from dibs.control.jobs import outcomes
from dibs.control.jobs.outcomes import JobResult, Unreported
from dibs.model.errors import Invalid
from dibs.model.group import status_of
from dibs.model.size_limits import MAX_AWAITED_JOBS
from dibs.model.states import ENDED, Status

_ID = "[0-9a-f]{8}"

routes = Routes("jobs")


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


class EndsView(Struct):
    """How some of one's own jobs stand. Other people's are left out."""

    completed: list[str]  # with nothing more to tell
    unfinished: list[str]
    others: list[JobOutcome]
    jobs: list[JobView]  # those that `show` asks for, unless they have been deleted


class Reported(Struct, forbid_unknown_fields=True):
    through: int


@routes.get("/api/v1/outcome", "How a job or a group stands, even if deleted")
async def outcome(request: Call, name: FromQuery[str]) -> OutcomeEntry:
    found = await request.service.result_of(request.user, name)
    if isinstance(found, JobResult):
        job, retry_id = found.job, found.retry.id if found.retry else None
        return OutcomeEntry(job=JobOutcome(job.id, job.status, job.ended, job.deleted, retry_id))
    status, size = status_of(found.counts), sum(found.counts.values())
    group = GroupOutcome(found.id, status, status in ENDED, size, found.counts, found.deleted)
    return OutcomeEntry(group=group)


@routes.get("/api/v1/ends", "How some of one's own jobs stand, once the first has ended")
async def ends(
    request: Call,
    jobs: FromQuery[str],
    timeout: FromQuery[float] = 30,
    show: FromQuery[Literal["none", "others", "ended", "all"]] = "none",
) -> EndsView:
    check_timeout(timeout)
    if not re.fullmatch(f"{_ID}(,{_ID}){{0,{MAX_AWAITED_JOBS - 1}}}", jobs):
        raise Invalid(f"jobs must be up to {MAX_AWAITED_JOBS} whole ids, with commas between them")
    asked, caller = jobs.split(","), request.user
    unfinished = await request.queries.await_ends(caller, asked, timeout)
    ended = list(set(asked).difference(unfinished))
    found = await request.queries.read(partial(outcomes.ends_of, job_ids=ended, user_id=caller.id))
    ids = [] if show == "none" else [each.job_id for each in found.others]
    if show in ("ended", "all"):
        ids += found.completed
    if show == "all":
        ids += unfinished
    shown = await request.queries.read(lambda reader: reader.with_ids(ids)) if ids else []
    others = [JobOutcome(e.job_id, e.status, True, e.deleted, e.retried_as) for e in found.others]
    return EndsView(found.completed, unfinished, others, await job_views(request, shown))


@routes.get("/api/v1/unreported", "One's unfinished jobs and unreported failures")
async def unreported(request: Call) -> Unreported:
    return await request.service.unreported(request.user)


@routes.action("/api/v1/reported", "Mark one's failures as reported")
async def reported(request: Call, data: Reported) -> Reported:
    return Reported(await request.do(outcomes.note_reported, data.through))
