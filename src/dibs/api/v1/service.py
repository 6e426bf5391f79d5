"""The server, its status and its settings."""

import os
from typing import Any

import psutil
from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.joining import ServerInfo
from dibs.api.routes import Routes
from dibs.api.views.status import StatusView, status_view
from dibs.control.jobs import actions
from dibs.model.people import Level
from dibs.model.settings import ShownSettings

routes = Routes("service")


class MachineLoad(Struct):
    load_avg_5min: float
    memory_percent: float


class Dispatched(Struct):
    job_ids: list[str]


@routes.get("/api/v1/server", "Which server this is")
async def server(request: Call) -> ServerInfo:
    return request.server_info


@routes.get("/api/v1/status", "Counts, settings, and each GPU with its holder")
async def status(request: Call) -> StatusView:
    return await status_view(request)


@routes.get("/api/v1/load", "The load and the memory use of the server's machine")
async def machine_load() -> MachineLoad:
    return MachineLoad(os.getloadavg()[1], psutil.virtual_memory().percent)


@routes.action("/api/v1/dispatch", "End each pause after a cancel; start what can", Level.ADMIN)
async def dispatch(request: Call) -> Dispatched:
    return Dispatched(await request.do(actions.process))


@routes.get("/api/v1/settings", "All settings")
async def settings(request: Call) -> ShownSettings:
    return request.queries.settings


@routes.patch("/api/v1/settings", "Change some settings: all, or none", Level.ADMIN)
async def change_settings(request: Call, data: dict[str, Any]) -> ShownSettings:
    await request.service.people.change_settings(request.user, data)
    return request.queries.settings


@routes.delete(
    "/api/v1/settings/{name:str}",
    "Return a setting to its configured or default value",
    Level.ADMIN,
)
async def reset_setting(request: Call, name: FromPath[str]) -> ShownSettings:
    await request.service.people.reset_setting(request.user, name)
    return request.queries.settings
