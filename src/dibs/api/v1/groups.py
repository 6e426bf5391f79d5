"""Sweeps and arrays. In a path, `{group}` is any reference that `{job}` may be."""

from functools import partial

from litestar.params import FromPath, FromQuery
from litestar.response import Stream
from msgspec import Struct

from dibs.api.call import Call, check_timeout, read_status
from dibs.api.routes import Routes
from dibs.api.v1.jobs import Deleted, Priority
from dibs.api.views.groups import Edited, Entry, GroupView, entry, group_view
from dibs.api.views.submissions import SubmitReply, submit_reply
from dibs.control.jobs import actions
from dibs.control.services.pacing import map_paced
from dibs.control.services.sweep_tables import TableRequest
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter
from dibs.model.people import Level
from dibs.model.submission import Edit, JobOptions

_GROUP = "/api/v1/groups/{group:str}"

routes = Routes("groups")


class GroupEntries(Struct):
    entries: list[Entry]


@routes.get("/api/v1/jobs-and-groups", "Running, waiting, then ended; a group once")
async def list_entries(request: Call, limit: FromQuery[int] = 50) -> GroupEntries:
    found = await request.service.groups.in_queue_order(request.user, limit)
    return GroupEntries(await map_paced(partial(entry, request), found))


@routes.get("/api/v1/find", "The job or the group that a name or an id stands for")
async def find(
    request: Call,
    name: FromQuery[str],
    to_change: FromQuery[bool] = False,
    to_destroy: FromQuery[bool] = False,
) -> Entry:
    found = request.job_or_group(name, to_change, to_destroy)
    if isinstance(found, GroupRef):
        return Entry(group=await _view(request, found))
    return entry(request, found)


@routes.get(_GROUP, "A group, with its progress")
async def show_group(request: Call, group: FromPath[str]) -> GroupView:
    await request.queries.nudge_forecast()
    return await _view(request, request.group(group))


@routes.get(_GROUP + "/wait", "A group, once its jobs have ended, or at the timeout")
async def wait_for_group(
    request: Call, group: FromPath[str], timeout: FromQuery[float] = 30
) -> GroupView:
    check_timeout(timeout)
    return group_view(request, await request.service.groups.wait(request.group(group), timeout))


@routes.get(
    _GROUP + "/table", "A group's jobs with their values and results, as CSV", media_type="text/csv"
)
async def group_table(
    request: Call,
    group: FromPath[str],
    status: FromQuery[list[str] | None] = None,
    cause: FromQuery[str | None] = None,
    sort: FromQuery[str | None] = None,
) -> Stream:
    wanted = JobFilter(statuses=frozenset(map(read_status, status)) if status else None)
    asked = TableRequest(request.group(group), wanted, cause, sort)
    return Stream(await request.service.sweep_tables.as_csv(asked))


@routes.post(_GROUP + "/retry", "Retry a group's failed and cancelled jobs")
async def retry_group(
    request: Call,
    group: FromPath[str],
    failed: FromQuery[bool] = False,
    cause: FromQuery[str | None] = None,
    data: JobOptions | None = None,
) -> SubmitReply:
    submitted = await request.service.retries.retry_group(
        request.user, group, failed, data or JobOptions(), request.idempotency_key, cause
    )
    return submit_reply(request, submitted)


@routes.patch(_GROUP, "Edit a group's waiting jobs")
async def edit_group(request: Call, group: FromPath[str], data: Edit) -> Edited:
    found = request.group(group)
    warnings = await request.service.editing.edit(request.user, found, data)
    summary = await request.service.groups.summary(found)
    return Edited(group=group_view(request, summary), warnings=warnings)


@routes.action(_GROUP + "/hold", "Keep a group's waiting jobs from starting")
async def hold_group(request: Call, group: FromPath[str]) -> GroupView:
    await request.do(actions.set_group_held, found := request.group(group), True)
    return await _view(request, found)


@routes.action(_GROUP + "/release", "Let a group's held jobs start")
async def release_group(request: Call, group: FromPath[str]) -> GroupView:
    await request.do(actions.set_group_held, found := request.group(group), False)
    return await _view(request, found)


@routes.action(_GROUP + "/priority", "Set the priority of a group's waiting jobs", Level.LEAD)
async def prioritise_group(request: Call, group: FromPath[str], data: Priority) -> GroupView:
    await request.do(actions.set_group_priority, found := request.group(group), data.priority)
    return await _view(request, found)


@routes.delete(_GROUP, "Erase an ended group's jobs, with their logs")
async def delete_group(request: Call, group: FromPath[str]) -> Deleted:
    found = request.group(group, to_destroy=True)
    return Deleted(await request.service.delete_group(request.user, found))


async def _view(request: Call, group: GroupRef) -> GroupView:
    return group_view(request, await request.service.groups.summary(group))
