"""The server, its status and its settings."""

import os
from typing import Any

import psutil
from litestar import delete, get, patch
from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call, Routes, action
from dibs.api.joining import ServerInfo
from dibs.api.views.status import StatusView, status_view
from dibs.control.jobs import actions
from dibs.control.policy import server_settings
from dibs.model.people import Level
from dibs.model.settings import ShownSettings

_TAGS = ["service"]


class MachineLoad(Struct):
    load_avg_5min: float
    memory_percent: float


class Dispatched(Struct):
    job_ids: list[str]


@get("/api/v1/server", summary="Which server this is", tags=_TAGS)
async def server(request: Call) -> ServerInfo:
    return request.server_info


@get("/api/v1/status", summary="Counts, settings, and each GPU with its holder", tags=_TAGS)
async def status(request: Call) -> StatusView:
    return await status_view(request)


@get("/api/v1/load", summary="The load and the memory use of the server's machine", tags=_TAGS)
async def machine_load() -> MachineLoad:
    return MachineLoad(os.getloadavg()[1], psutil.virtual_memory().percent)


@action("/api/v1/dispatch", summary="End each pause after a cancel; start what can", tags=_TAGS)
async def dispatch(request: Call) -> Dispatched:
    return Dispatched(await request.do(actions.process))


@get("/api/v1/settings", summary="All settings", tags=_TAGS)
async def settings(request: Call) -> ShownSettings:
    return request.queries.settings


@patch("/api/v1/settings", summary="Change some settings: all, or none", tags=_TAGS)
async def change_settings(request: Call, data: dict[str, Any]) -> ShownSettings:
    await request.do(server_settings.change_settings, data)
    return request.queries.settings


@delete(
    "/api/v1/settings/{name:str}",
    summary="Return a setting to its configured or default value",
    status_code=200,
    tags=_TAGS,
)
async def reset_setting(request: Call, name: FromPath[str]) -> ShownSettings:
    await request.do(server_settings.reset_setting, name)
    return request.queries.settings


ROUTES: Routes = {
    Level.VIEWER: [server, status, machine_load, settings],
    Level.ADMIN: [dispatch, change_settings, reset_setting],
}
