"""Sweeps and arrays. In a path, `{group}` is an id, a unique name or a unique start of an id."""

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes, action, check_timeout
from dibs.api.v1.jobs import Deleted, Priority
from dibs.api.views.groups import Entry, GroupView, entry, group_view
from dibs.api.views.jobs import SubmitReply, submit_reply
from dibs.control.jobs import actions
from dibs.model.group import GroupRef
from dibs.model.people import Level
from dibs.model.submission import JobOptions

_GROUP = "/api/v1/groups/{group:str}"
_TAGS = ["groups"]


class GroupEntries(Struct):
    entries: list[Entry]


@get("/api/v1/jobs-and-groups", summary="Running, waiting, then ended; a group once", tags=_TAGS)
async def list_entries(request: Call, limit: FromQuery[int] = 50) -> GroupEntries:
    found = await request.service.groups.in_queue_order(request.user, limit)
    return GroupEntries([entry(request, each) for each in found])


@get("/api/v1/find", summary="The job or the group that a name or an id stands for", tags=_TAGS)
async def find(request: Call, name: FromQuery[str]) -> Entry:
    found = request.job_or_group(name)
    if isinstance(found, GroupRef):
        return Entry(group=await _view(request, found))
    return entry(request, found)


@get(_GROUP, summary="A group, with its progress", tags=_TAGS)
async def show_group(request: Call, group: FromPath[str]) -> GroupView:
    await request.queries.nudge_forecast()
    return await _view(request, request.group(group))


@get(_GROUP + "/wait", summary="A group, once its jobs have ended, or at the timeout", tags=_TAGS)
async def wait_for_group(
    request: Call, group: FromPath[str], timeout: FromQuery[float] = 30
) -> GroupView:
    check_timeout(timeout)
    return group_view(request, await request.service.groups.wait(request.group(group), timeout))


@post(_GROUP + "/retry", summary="Retry a group's failed and cancelled jobs", tags=_TAGS)
async def retry_group(
    request: Call,
    group: FromPath[str],
    failed: FromQuery[bool] = False,
    data: JobOptions | None = None,
) -> SubmitReply:
    submitted = await request.service.submissions.retry_group(
        request.user, request.group(group), failed, data or JobOptions(), request.idempotency_key
    )
    return submit_reply(request, submitted)


@action(_GROUP + "/hold", summary="Keep a group's waiting jobs from starting", tags=_TAGS)
async def hold_group(request: Call, group: FromPath[str]) -> GroupView:
    await request.do(actions.set_group_held, found := request.group(group), True)
    return await _view(request, found)


@action(_GROUP + "/release", summary="Let a group's held jobs start", tags=_TAGS)
async def release_group(request: Call, group: FromPath[str]) -> GroupView:
    await request.do(actions.set_group_held, found := request.group(group), False)
    return await _view(request, found)


@action(_GROUP + "/priority", summary="Set the priority of a group's waiting jobs", tags=_TAGS)
async def prioritise_group(request: Call, group: FromPath[str], data: Priority) -> GroupView:
    await request.do(actions.set_group_priority, found := request.group(group), data.priority)
    return await _view(request, found)


@delete(_GROUP, summary="Erase an ended group's jobs, with their logs", status_code=200, tags=_TAGS)
async def delete_group(request: Call, group: FromPath[str]) -> Deleted:
    return Deleted(await request.service.delete_group(request.user, request.group(group)))


async def _view(request: Call, group: GroupRef) -> GroupView:
    return group_view(request, await request.service.groups.summary(group))


ROUTES: Routes = {
    Level.VIEWER: [
        list_entries,
        find,
        show_group,
        wait_for_group,
        retry_group,
        hold_group,
        release_group,
        delete_group,
    ],
    Level.LEAD: [prioritise_group],
}
