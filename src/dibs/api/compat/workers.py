"""`/api/admin/workers`. In a path, `{worker_id}` may be a worker's name."""

import time
from datetime import datetime

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.api.joining import worker_command
from dibs.api.v1.nodes import NodeView, node_fields
from dibs.api.views.jobs import moment, moment_if
from dibs.control.nodes import node_status, worker_admin
from dibs.control.nodes.node_status import NodeStanding
from dibs.control.nodes.worker_admin import NewWorker
from dibs.model.people import Level
from dibs.model.workers import Worker

_WORKERS = "/api/admin/workers"
_WORKER = _WORKERS + "/{worker_id:str}"
_TAGS = ["SimpleTuner: workers"]


class GpuInfo(Struct):
    name: str | None
    vram_gb: float | None
    count: int


class WorkerView(NodeView, kw_only=True):
    worker_type: str
    gpu_info: GpuInfo
    provider: str = "worker"
    current_job_id: str | None
    connected_at: datetime | None
    created_at: datetime
    connected: bool
    uptime_seconds: float | None
    version: str | None


class WorkerList(Struct):
    workers: list[WorkerView]
    total: int


class WorkerToken(Struct):
    """`token` is shown this once."""

    worker_id: str
    name: str
    token: str
    connection_command: str
    warnings: list[str]
    success: bool = True


class WorkerState(Struct):
    worker_id: str
    name: str
    status: str
    success: bool = True


@get(_WORKERS, summary="Every worker", tags=_TAGS)
async def list_workers(request: Call, status_filter: FromQuery[str | None] = None) -> WorkerList:
    found = [_view(each) for each in request.ask(node_status.workers, status_filter)]
    return WorkerList(found, len(found))


@post(_WORKERS, summary="Add a worker, and make its token", status_code=200, tags=_TAGS)
async def add_worker(request: Call, data: NewWorker) -> WorkerToken:
    return _with_token(request, *await request.do(worker_admin.add, data))


@post(_WORKER + "/token", summary="Replace its token", status_code=200, tags=_TAGS)
async def rotate_token(request: Call, worker_id: FromPath[str]) -> WorkerToken:
    return _with_token(request, *await request.do(worker_admin.rotate_token, worker_id))


@post(
    _WORKER + "/drain",
    summary="Let it finish its jobs and take no more",
    status_code=200,
    tags=_TAGS,
)
async def drain_worker(
    request: Call, worker_id: FromPath[str], reason: FromQuery[str | None] = None
) -> WorkerState:
    worker = await request.do(worker_admin.drain, worker_id, reason)
    return WorkerState(worker.id, worker.name, "draining")


@post(_WORKER + "/resume", summary="Let a drained worker take jobs", status_code=200, tags=_TAGS)
async def resume_worker(request: Call, worker_id: FromPath[str]) -> WorkerState:
    worker = await request.do(worker_admin.resume, worker_id)
    return WorkerState(worker.id, worker.name, request.ask(node_status.of_worker, worker).status)


@delete(_WORKER, summary="Remove it; a busy one needs force", status_code=200, tags=_TAGS)
async def remove_worker(
    request: Call, worker_id: FromPath[str], force: FromQuery[bool] = False
) -> WorkerState:
    worker = await request.do(worker_admin.remove, worker_id, force)
    return WorkerState(worker.id, worker.name, "deleted")


def _with_token(call: Call, worker: Worker, token: str, warnings: list[str]) -> WorkerToken:
    command = worker_command(call.server_info, token, worker.persistent)
    return WorkerToken(worker.id, worker.name, token, command, warnings)


def _view(standing: NodeStanding) -> WorkerView:
    worker, presence, fields = standing.worker, standing.presence, node_fields(standing)
    assert worker is not None
    assert presence is not None
    first = next(iter(fields["devices"]), None)
    since = presence.connected_at
    return WorkerView(
        **fields,
        worker_type="persistent" if worker.persistent else "ephemeral",
        gpu_info=GpuInfo(first and first.name, first and first.memory_gb, len(fields["devices"])),
        current_job_id=next(iter(standing.job_ids), None),
        connected_at=moment_if(since),
        created_at=moment(worker.created_at),
        connected=presence.connected,
        uptime_seconds=since and max(0.0, round(time.time() - since, 1)),
        version=worker.facts.version if worker.facts else None,
    )


ROUTES: Routes = {
    Level.ADMIN: [
        list_workers,
        add_worker,
        rotate_token,
        drain_worker,
        resume_worker,
        remove_worker,
    ]
}
