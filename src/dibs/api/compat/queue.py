"""`/api/queue`: the queue, its settings and submitting, as SimpleTuner's clients know them."""

from datetime import datetime
from typing import Any

from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.compat.translation import QueueEntry, QueueSubmitted, narrow, queue_entry
from dibs.api.routes import Routes
from dibs.api.v1 import jobs, service
from dibs.api.views.jobs import JobView, job_view, job_views
from dibs.api.views.submissions import SubmitReply
from dibs.control.jobs import actions, approvals
from dibs.control.policy import server_settings
from dibs.control.services.pacing import map_paced
from dibs.control.state.census import JobKind
from dibs.model.errors import Invalid, NotFound, Rejected
from dibs.model.people import Level
from dibs.model.reasons import Reason
from dibs.model.settings import Settings
from dibs.model.size_limits import MAX_PAGE_ROWS
from dibs.model.states import ENDED, Status
from dibs.model.submission import Submission

_QUEUE = "/api/queue"

routes = Routes("SimpleTuner: queue")


class QueueSubmission(Submission, kw_only=True):
    for_approval: bool = False


class QueueEntries(Struct):
    entries: list[QueueEntry]
    total_pending: int
    total_running: int


class UserQueue(Struct):
    pending_count: int
    running_count: int
    blocked_count: int
    best_position: int | None
    pending_jobs: list[QueueEntry]
    running_jobs: list[QueueEntry]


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


@routes.get(_QUEUE, "The queue: running jobs, then pending ones in order")
async def entries(
    request: Call,
    status: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
    include_completed: FromQuery[bool] = False,
) -> QueueEntries:
    statuses = [status] if status else list(Status) if include_completed else None
    page = await jobs.queue_order.fn(request, statuses, limit, offset)
    return QueueEntries(
        await map_paced(queue_entry, page.jobs), page.total_pending, page.total_running
    )


@routes.get(_QUEUE + "/me", "The caller's unfinished jobs")
async def me(request: Call) -> UserQueue:
    return await _user_queue(request, request.user.id)


@routes.get(_QUEUE + "/user/{user_id:int}", "One user's unfinished jobs", Level.LEAD)
async def user_queue(request: Call, user_id: FromPath[int]) -> UserQueue:
    request.queries.require_user(user_id)
    return await _user_queue(request, user_id)


@routes.get(_QUEUE + "/position/{job_id:str}", "A job's place in the queue")
async def position(request: Call, job_id: FromPath[str]) -> Position:
    await request.queries.await_forecast()
    view = job_view(request, request.job_by_id(job_id))
    return narrow(view, Position, priority=view.priority_name)


@routes.action(
    _QUEUE + "/submit", "Submit a job", description="A refusal is a 200 whose `success` is false."
)
async def queue_submit(request: Call, data: QueueSubmission) -> QueueSubmitted:
    data.requires_approval = data.for_approval or data.requires_approval
    try:
        reply = await jobs.submit.fn(request, data)
    except (Invalid, NotFound, Rejected) as why:
        reply = SubmitReply(success=False, status="rejected", error=str(why), reason=str(why))
    return narrow(reply, QueueSubmitted)


@routes.action(_QUEUE + "/{job_id:str}/cancel", "Cancel a waiting job")
async def cancel_waiting(request: Call, job_id: FromPath[str]) -> JobDone:
    return JobDone((await request.do(actions.cancel_waiting, request.id_for(job_id))).id)


@routes.action(_QUEUE + "/{job_id:str}/approve", "Approve a blocked job", Level.ADMIN)
async def approve_job(
    request: Call, job_id: FromPath[str], reason: FromQuery[str | None] = None
) -> JobApproved:
    answered = await request.do(approvals.approve_job, request.job_by_id(job_id).id, reason)
    return JobApproved(job_id, request.user.name, answered.review_notes)


@routes.action(_QUEUE + "/{job_id:str}/reject", "Reject a blocked job", Level.ADMIN)
async def reject_job(request: Call, job_id: FromPath[str], reason: FromQuery[str]) -> JobRejected:
    approval_id = approvals.request_of(request.job_by_id(job_id))
    answered = await request.do(approvals.reject, approval_id, reason)
    return JobRejected(job_id, request.user.name, answered.review_notes)


@routes.action(_QUEUE + "/{job_id:str}/priority", "Override a priority", Level.LEAD)
async def set_priority(request: Call, job_id: FromPath[str], data: NewPriority) -> PriorityChanged:
    job, before = await request.do(actions.set_priority, request.id_for(job_id), data.priority)
    return PriorityChanged(job.id, before, job.effective_priority, job.priority_override)


@routes.get(_QUEUE + "/concurrency", "All settings")
async def concurrency(request: Call) -> Settings:
    return narrow(request.queries.settings, Settings)


@routes.action(_QUEUE + "/concurrency", "Change some settings", Level.ADMIN)
async def set_concurrency(request: Call, data: dict[str, Any] | None = None) -> SettingsChanged:
    # A client may send back the reply that it got.
    changes = {name: value for name, value in (data or {}).items() if name != "success"}
    await request.do(server_settings.change_settings, changes)
    return narrow(request.queries.settings, SettingsChanged, success=True)


@routes.action(_QUEUE + "/process", "Start what can start, now", Level.ADMIN)
async def process(request: Call) -> Processed:
    job_ids = await request.do(actions.process)
    return Processed(len(job_ids), job_ids)


@routes.action(_QUEUE + "/cleanup", "Erase jobs that ended long ago", Level.ADMIN)
async def cleanup(request: Call, days: FromQuery[int] = 30) -> CleanedUp:
    if not 1 <= days <= 365:
        raise Invalid(f"days must be from 1 to 365, not {days}")
    wanted = request.service.purgeable(ENDED, days * 86400)
    return CleanedUp(await request.service.purge(request.user, wanted), days)


@routes.get(_QUEUE + "/polling/status", "Whether the queue is also polled")
async def polling(request: Call) -> Polling:
    return Polling(request.queries.settings.polling_enabled)


@routes.put(_QUEUE + "/polling/setting", "Turn polling on or off", Level.ADMIN)
async def set_polling(request: Call, enabled: FromQuery[bool]) -> Polling:
    await request.do(server_settings.change_settings, {"polling_enabled": enabled})
    return Polling(enabled)


async def _user_queue(call: Call, user_id: int) -> UserQueue:
    async def first(status: Status) -> list[JobView]:
        def wanted(kind: JobKind) -> bool:
            return kind.user_id == user_id and kind.status is status

        return await job_views(
            call, await call.queries.unfinished(call.user, wanted, MAX_PAGE_ROWS)
        )

    counts = call.queries.count_unfinished(lambda kind: kind.user_id == user_id)
    pending, running = await first(Status.PENDING), await first(Status.RUNNING)
    return UserQueue(
        counts[Status.PENDING],
        counts[Status.RUNNING],
        counts[Status.BLOCKED],
        pending[0].position if pending else None,
        await map_paced(queue_entry, pending),
        await map_paced(queue_entry, running),
    )


routes.alias(_QUEUE + "/stats", service.status)
