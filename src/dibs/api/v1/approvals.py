"""Answering for a job or a sweep by its id. `/api/approvals` answers a request by its own."""

from litestar import post
from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.control.jobs import approvals
from dibs.model.approvals import ApprovalStatus
from dibs.model.group import GroupRef
from dibs.model.people import Level

_GROUP = "/api/v1/groups/{group:str}"
_TAGS = ["approvals"]


class ApprovalAnswer(Struct, forbid_unknown_fields=True):
    reason: str | None = None


class GroupVerdict(ApprovalAnswer):
    """`as_of` is the id of the sweep's newest open request, when that was read."""

    as_of: int | None = None


class Approved(Struct):
    request_id: int
    job_id: str
    status: ApprovalStatus
    success: bool = True


class Answered(Struct):
    group_id: str
    answered: int
    asked_for: str  # by the first of them


@post(
    "/api/v1/jobs/{job:str}/approve",
    summary="Approve a blocked job, unless it was edited",
    status_code=200,
    tags=_TAGS,
)
async def approve_by_job(
    request: Call, job: FromPath[str], data: ApprovalAnswer | None = None
) -> Approved:
    approvals.refuse_name(job, job_id := request.job(job).id)
    answered = await request.do(approvals.approve_job, job_id, data.reason if data else None)
    return Approved(answered.id, answered.job_id, answered.status)


@post(_GROUP + "/approve", summary="Approve all its blocked jobs", status_code=200, tags=_TAGS)
async def approve_group(
    request: Call, group: FromPath[str], data: GroupVerdict | None = None
) -> Answered:
    found = request.group(group)
    approvals.refuse_name(group, found.id)
    return await _answer(request, found, True, data or GroupVerdict())


@post(_GROUP + "/reject", summary="Reject all its blocked jobs", status_code=200, tags=_TAGS)
async def reject_group(
    request: Call, group: FromPath[str], data: GroupVerdict | None = None
) -> Answered:
    return await _answer(request, request.group(group), False, data or GroupVerdict())


async def _answer(request: Call, group: GroupRef, yes: bool, data: GroupVerdict) -> Answered:
    answered = await request.do(approvals.answer_group, group, yes, data.reason, data.as_of)
    return Answered(group.id, len(answered), approvals.demand_of(answered[0]))


ROUTES: Routes = {Level.LEAD: [approve_by_job, approve_group, reject_group]}
