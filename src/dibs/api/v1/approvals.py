"""Requests for approval: listing them, and answering by a request's, job's or sweep's id."""

import math
from datetime import datetime

from litestar.params import FromPath, FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.views.jobs import moment, moment_if
from dibs.control.jobs import approvals, group_approvals
from dibs.model.approvals import EXPIRY_SECONDS, Approval, ApprovalStatus
from dibs.model.group import GroupRef
from dibs.model.job import JobRecord
from dibs.model.people import Level

_APPROVALS = "/api/v1/approvals"
_REQUEST = _APPROVALS + "/{request_id:int}"
_JOB, _GROUP = "/api/v1/jobs/{job:str}", "/api/v1/groups/{group:str}"

routes = Routes("approvals")


class QuestionView(Struct, kw_only=True):
    """One job's open request for approval, or all those of a sweep."""

    title: str
    summary: str
    jobs: int
    gpu_hours: float | None  # null if a job has no time limit
    estimated_cost: float
    changed: str | None  # what an edit, or a retry within the sweep, has changed
    as_of: int  # the id of the newest request
    reference: str  # what `dibs approval approve` takes


class ApprovalView(Struct, kw_only=True):
    id: int
    job_id: str
    group_id: str | None
    user_id: int
    user: str
    rule_id: int | None
    status: ApprovalStatus
    reason: str  # the cause, with the job's size
    cause: str
    summary: str
    gpu_hours: float | None  # null if they are unbounded, or were not recorded
    unbounded: bool
    changed: str | None  # what the edits that led to this request changed
    sweep: QuestionView | None  # all open requests of its sweep, while this one is open
    approver_level: Level
    provider: str
    config_name: str | None
    estimated_cost: float
    hardware_type: str | None
    reviewed_by: int | None
    reviewer: str | None
    reviewed_at: datetime | None
    review_notes: str | None
    created_at: datetime
    requested_at: datetime
    expires_at: datetime


class ApprovalPage(Struct):
    approvals: list[ApprovalView]
    pending_count: int


class ApprovalAnswer(Struct, forbid_unknown_fields=True):
    reason: str | None = None


class GroupAnswer(ApprovalAnswer):
    """An answer for a sweep. `as_of` is the id of its newest open request that was read."""

    as_of: int | None = None


class RequestAnswered(Struct):
    request_id: int
    job_id: str
    status: ApprovalStatus
    success: bool = True


class GroupAnswered(Struct):
    group_id: str
    answered: int
    asked_for: str  # what the first of those jobs asks for


@routes.get(_APPROVALS, "Requests, newest first; below lead, the caller's")
async def list_approvals(
    request: Call,
    status: FromQuery[str | None] = None,
    mine: FromQuery[bool] = False,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> ApprovalPage:
    user_id = None if request.user.level.reaches(Level.LEAD) and not mine else request.user.id
    found, pending = await request.service.history.approvals(status, user_id, limit, offset)
    return ApprovalPage([_view(request, approval) for approval in found], pending)


@routes.action(_REQUEST + "/approve", "Approve a request", Level.LEAD)
async def approve(
    request: Call, request_id: FromPath[int], data: ApprovalAnswer | None = None
) -> RequestAnswered:
    return await answer_request(request, request_id, True, data)


@routes.action(_REQUEST + "/reject", "Reject a request", Level.LEAD)
async def reject(
    request: Call, request_id: FromPath[int], data: ApprovalAnswer | None = None
) -> RequestAnswered:
    return await answer_request(request, request_id, False, data)


@routes.action(_JOB + "/approve", "Approve a blocked job, unless it was edited", Level.LEAD)
async def approve_by_job(
    request: Call, job: FromPath[str], data: ApprovalAnswer | None = None
) -> RequestAnswered:
    approvals.refuse_name(job, job_id := request.job(job).id)
    return _answered(await request.do(approvals.approve_job, job_id, _reason(data)))


@routes.action(_JOB + "/reject", "Reject a blocked job", Level.LEAD)
async def reject_by_job(
    request: Call, job: FromPath[str], data: ApprovalAnswer | None = None
) -> RequestAnswered:
    found = request.job(job, to_destroy=True)
    approval_id = found.approval_id or approvals.request_of(
        found
    )  # a closed one says who closed it
    return await answer_request(request, approval_id, False, data)


@routes.action(_GROUP + "/approve", "Approve all of a group's blocked jobs", Level.LEAD)
async def approve_group(
    request: Call, group: FromPath[str], data: GroupAnswer | None = None
) -> GroupAnswered:
    found = request.group(group)
    approvals.refuse_name(group, found.id)
    return await _answer(request, found, True, data or GroupAnswer())


@routes.action(_GROUP + "/reject", "Reject all of a group's blocked jobs", Level.LEAD)
async def reject_group(
    request: Call, group: FromPath[str], data: GroupAnswer | None = None
) -> GroupAnswered:
    found = request.group(group, to_destroy=True)
    return await _answer(request, found, False, data or GroupAnswer())


async def _answer(request: Call, group: GroupRef, yes: bool, data: GroupAnswer) -> GroupAnswered:
    answered = await request.service.do_in_steps(
        group_approvals.answer_group, request.user, group, yes, data.reason, data.as_of
    )
    return GroupAnswered(group.id, len(answered), approvals.demand_of(answered[0]))


async def answer_request(
    call: Call, request_id: int, yes: bool, answer: ApprovalAnswer | None
) -> RequestAnswered:
    use_case = approvals.approve if yes else approvals.reject
    return _answered(await call.do(use_case, request_id, _reason(answer)))


def _reason(answer: ApprovalAnswer | None) -> str | None:
    return answer.reason if answer else None


def _answered(approval: Approval) -> RequestAnswered:
    return RequestAnswered(approval.id, approval.job_id, approval.status)


def _view(call: Call, approval: Approval) -> ApprovalView:
    fields = structs.asdict(approval)
    del fields["expires_steady"], fields["grounds"], fields["demand"], fields["change"]
    member = call.ask(approvals.job_awaiting, approval.id) if approval.group_id else None
    fields["sweep"] = member and question_view(call, member)
    fields["gpu_hours"] = _bounded(approval.demand.gpu_hours) if approval.demand else None
    fields["unbounded"] = approval.demand is not None and fields["gpu_hours"] is None
    fields["cause"] = approval.reason
    if approval.demand:
        fields["reason"] += f"; it asks for {approval.demand.describe()}"
    fields["changed"] = approval.change and approval.change.describe()
    fields |= dict.fromkeys(("created_at", "requested_at"), moment(approval.created_at))
    fields["reviewed_at"] = moment_if(approval.reviewed_at)
    return ApprovalView(**fields, expires_at=moment(approval.created_at + EXPIRY_SECONDS))


def question_view(call: Call, job: JobRecord) -> QuestionView | None:
    if (question := call.queries.question_about(job)) is None:
        return None
    return QuestionView(
        title=job.spec.point.title if job.spec.point and job.group_id else job.spec.title,
        summary=question.summary,
        jobs=question.jobs,
        gpu_hours=_bounded(question.gpu_hours),
        estimated_cost=question.usd,
        changed=question.change.describe() if question.change else None,
        as_of=question.newest_id,
        reference=question.reference,
    )


def _bounded(gpu_hours: float) -> float | None:
    """Returns the hours as JSON can hold them: None where they have no bound."""
    return None if math.isinf(gpu_hours) else round(gpu_hours, 4)
