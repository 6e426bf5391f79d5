"""Editing a job, or the waiting jobs of a group."""

from litestar import patch
from litestar.params import FromPath

from dibs.api.call import Call, Routes
from dibs.api.views.groups import Entry, group_view
from dibs.api.views.jobs import job_view
from dibs.model.people import Level
from dibs.model.submission import Edit


class Edited(Entry, kw_only=True):
    warnings: list[str]


@patch("/api/v1/jobs/{job:str}", summary="Change a job's options", tags=["jobs"])
async def edit_job(request: Call, job: FromPath[str], data: Edit) -> Edited:
    found = request.job(job)
    warnings = await request.service.editing.edit(request.user, found, data)
    await request.queries.nudge_forecast()
    return Edited(job=job_view(request, request.queries.job(found.id)), warnings=warnings)


@patch("/api/v1/groups/{group:str}", summary="Edit a group's waiting jobs", tags=["groups"])
async def edit_group(request: Call, group: FromPath[str], data: Edit) -> Edited:
    found = request.group(group)
    warnings = await request.service.editing.edit(request.user, found, data)
    summary = await request.service.groups.summary(found)
    return Edited(group=group_view(request, summary), warnings=warnings)


ROUTES: Routes = {Level.VIEWER: [edit_job, edit_group]}
