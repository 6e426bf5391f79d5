"""`/api/queue`."""

from datetime import datetime
from typing import Any

from litestar import get, post, put
from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes, read_status
from dibs.api.views.jobs import JobView, SubmitReply, job_view, moment, submit_reply
from dibs.api.views.status import StatusView, status_view
from dibs.control.jobs import actions, approvals
from dibs.model.errors import Invalid, NotFound, Rejected
from dibs.model.people import Level, priority_name
from dibs.model.reasons import Reason
from dibs.model.settings import Settings
from dibs.model.size_limits import MAX_PAGE_ROWS
from dibs.model.states import ENDED, UNFINISHED, Status
from dibs.model.submission import Submission

_QUEUE = "/api/queue"
_TAGS = ["SimpleTuner: queue"]


class QueueSubmission(Submission, kw_only=True):
    for_approval: bool = False


class QueueEntries(Struct):
    entries: list[JobView]
    total_pending: int
    total_running: int


class UserQueue(Struct):
    pending_count: int
    running_count: int
    blocked_count: int
    best_position: int | None
    pending_jobs: list[JobView]
    running_jobs: list[JobView]


class Position(Struct):
    job_id: str
    position: int
    status: Status
    priority: str
    queued_at: datetime
    waiting: Reason | None
    estimated_wait_seconds: float | None


class JobDone(Struct):
    job_id: str
    success: bool = True


class JobApproved(Struct):
    job_id: str
    approved_by: str
    reason: str | None
    success: bool = True


class JobRejected(Struct):
    job_id: str
    rejected_by: str
    reason: str | None
    success: bool = True


class NewPriority(Struct):
    priority: int | None


class PriorityChanged(Struct):
    job_id: str
    previous_effective_priority: int
    new_effective_priority: int
    priority_override: int | None
    success: bool = True


class SettingsChanged(Settings, frozen=True, kw_only=True):
    success: bool = True


class Processed(Struct):
    dispatched: int
    job_ids: list[str]
    success: bool = True


class CleanedUp(Struct):
    deleted: int
    days: int
    success: bool = True


class Polling(Struct):
    polling_enabled: bool
    success: bool = True


@get(_QUEUE, summary="The queue: running jobs, then pending ones in order", tags=_TAGS)
async def entries(
    request: Call,
    status: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
    include_completed: FromQuery[bool] = False,
) -> QueueEntries:
    statuses = frozenset(Status) if include_completed else UNFINISHED
    if status:
        statuses = frozenset({read_status(status)})
    jobs = await request.queries.page_in_queue_order(request.user, statuses, limit, offset)
    pending, running = request.queries.pending_and_running()
    return QueueEntries([job_view(request, job) for job in jobs], pending, running)


@get(_QUEUE + "/stats", summary="Counts, settings, and each GPU with its holder", tags=_TAGS)
async def stats(request: Call) -> StatusView:
    return await status_view(request)


@get(_QUEUE + "/me", summary="The caller's unfinished jobs", tags=_TAGS)
async def me(request: Call) -> UserQueue:
    return _user_queue(request, request.user.id)


@get(_QUEUE + "/user/{user_id:int}", summary="One user's unfinished jobs", tags=_TAGS)
async def user_queue(request: Call, user_id: FromPath[int]) -> UserQueue:
    request.queries.require_user(user_id)
    return _user_queue(request, user_id)


@get(_QUEUE + "/position/{job_id:str}", summary="A job's place in the queue", tags=_TAGS)
async def position(request: Call, job_id: FromPath[str]) -> Position:
    await request.queries.await_forecast()
    job = request.job_by_id(job_id)
    standing, name = request.queries.standing(job), priority_name(job.priority)
    queued_at = moment(job.queued_at)
    return Position(
        job.id,
        standing.position,
        job.status,
        name,
        queued_at,
        request.redactor.reason(standing.reason),
        standing.wait_seconds,
    )


@post(
    _QUEUE + "/submit",
    summary="Submit a job",
    description="A refusal is a 200 whose `success` is false.",
    status_code=200,
    tags=_TAGS,
)
async def queue_submit(request: Call, data: QueueSubmission) -> SubmitReply:
    data.requires_approval = data.for_approval or data.requires_approval
    try:
        submitted = await request.service.submissions.submit(
            request.user, data, request.idempotency_key
        )
    except (Invalid, NotFound, Rejected) as refusal:
        return SubmitReply(
            success=False, status="rejected", error=str(refusal), reason=str(refusal)
        )
    return submit_reply(request, submitted)


@post(_QUEUE + "/{job_id:str}/cancel", summary="Cancel a waiting job", status_code=200, tags=_TAGS)
async def cancel_waiting(request: Call, job_id: FromPath[str]) -> JobDone:
    return JobDone((await request.do(actions.cancel_waiting, job_id)).id)


@post(
    _QUEUE + "/{job_id:str}/approve", summary="Approve a blocked job", status_code=200, tags=_TAGS
)
async def approve_job(
    request: Call, job_id: FromPath[str], reason: FromQuery[str | None] = None
) -> JobApproved:
    answered = await request.do(approvals.approve_job, request.job_by_id(job_id).id, reason)
    return JobApproved(job_id, request.user.name, answered.review_notes)


@post(_QUEUE + "/{job_id:str}/reject", summary="Reject a blocked job", status_code=200, tags=_TAGS)
async def reject_job(request: Call, job_id: FromPath[str], reason: FromQuery[str]) -> JobRejected:
    approval_id = approvals.request_of(request.job_by_id(job_id))
    answered = await request.do(approvals.reject, approval_id, reason)
    return JobRejected(job_id, request.user.name, answered.review_notes)


@post(_QUEUE + "/{job_id:str}/priority", summary="Override a priority", status_code=200, tags=_TAGS)
async def set_priority(request: Call, job_id: FromPath[str], data: NewPriority) -> PriorityChanged:
    job, before = await request.do(actions.set_priority, job_id, data.priority)
    return PriorityChanged(job.id, before, job.effective_priority, job.priority_override)


@get(_QUEUE + "/concurrency", summary="All settings", tags=_TAGS)
async def concurrency(request: Call) -> Settings:
    return Settings(**_settings(request))


@post(_QUEUE + "/concurrency", summary="Change some settings", status_code=200, tags=_TAGS)
async def set_concurrency(request: Call, data: dict[str, Any] | None = None) -> SettingsChanged:
    # A client may send back the reply that it got.
    await request.do(
        actions.change_settings, {k: v for k, v in (data or {}).items() if k != "success"}
    )
    return SettingsChanged(**_settings(request))


def _settings(request: Call) -> dict[str, Any]:
    shown = request.queries.settings
    return {name: getattr(shown, name) for name in Settings.__struct_fields__}


@post(_QUEUE + "/process", summary="Start what can start, now", status_code=200, tags=_TAGS)
async def process(request: Call) -> Processed:
    job_ids = await request.do(actions.process)
    return Processed(len(job_ids), job_ids)


@post(_QUEUE + "/cleanup", summary="Erase jobs that ended long ago", status_code=200, tags=_TAGS)
async def cleanup(request: Call, days: FromQuery[int] = 30) -> CleanedUp:
    if not 1 <= days <= 365:
        raise Invalid(f"days must be from 1 to 365, not {days}")
    wanted = request.service.purgeable(ENDED, days * 86400)
    return CleanedUp(await request.service.purge(request.user, wanted), days)


@get(_QUEUE + "/polling/status", summary="Whether the queue is also polled", tags=_TAGS)
async def polling(request: Call) -> Polling:
    return Polling(request.queries.settings.polling_enabled)


@put(_QUEUE + "/polling/setting", summary="Turn polling on or off", tags=_TAGS)
async def set_polling(request: Call, enabled: FromQuery[bool]) -> Polling:
    await request.do(actions.change_settings, {"polling_enabled": enabled})
    return Polling(enabled)


def _user_queue(call: Call, user_id: int) -> UserQueue:
    jobs = [job for job in call.queries.unfinished() if job.user_id == user_id]
    pending, running, blocked = (
        [job for job in jobs if job.status is status]
        for status in (Status.PENDING, Status.RUNNING, Status.BLOCKED)
    )
    return UserQueue(
        len(pending),
        len(running),
        len(blocked),
        call.queries.standing(pending[0]).position if pending else None,
        [job_view(call, job) for job in pending[:MAX_PAGE_ROWS]],
        [job_view(call, job) for job in running[:MAX_PAGE_ROWS]],
    )


ROUTES: Routes = {
    Level.VIEWER: [
        entries,
        stats,
        me,
        position,
        queue_submit,
        cancel_waiting,
        concurrency,
        polling,
    ],
    Level.LEAD: [user_queue, set_priority],
    Level.ADMIN: [approve_job, reject_job, set_concurrency, process, cleanup, set_polling],
}
