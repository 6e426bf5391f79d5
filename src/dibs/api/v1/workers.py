"""Managing workers. In a path, `{worker_id}` is a worker's id or its name."""

from datetime import datetime

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes, action
from dibs.api.joining import worker_command
from dibs.api.v1.nodes import NodeView, node_fields
from dibs.api.views.jobs import moment, moment_if
from dibs.control.nodes import node_status, worker_admin
from dibs.control.nodes.node_status import NodeOverview
from dibs.control.nodes.worker_admin import NewWorker
from dibs.model.people import Level
from dibs.model.workers import Worker

_WORKERS = "/api/v1/workers"
_WORKER = _WORKERS + "/{worker_id:str}"
_TAGS = ["workers"]


class WorkerView(NodeView, kw_only=True):
    worker_type: str
    connected: bool
    connected_at: datetime | None
    created_at: datetime
    version: str | None


class Workers(Struct):
    workers: list[WorkerView]


class WorkerToken(Struct):
    """A worker's new token, which is shown this once."""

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


@get(_WORKERS, summary="Every worker, oldest first", tags=_TAGS)
async def list_workers(request: Call, status: FromQuery[str | None] = None) -> Workers:
    return Workers([_view(each) for each in request.ask(node_status.workers, status)])


@post(_WORKERS, summary="Add a worker, and make its token", tags=_TAGS)
async def add_worker(request: Call, data: NewWorker) -> WorkerToken:
    return _with_token(request, *await request.do(worker_admin.add, data))


@action(_WORKER + "/token", summary="Replace a worker's token", tags=_TAGS)
async def rotate_token(request: Call, worker_id: FromPath[str]) -> WorkerToken:
    return _with_token(request, *await request.do(worker_admin.rotate_token, worker_id))


@action(_WORKER + "/drain", summary="Let a worker finish its jobs and take no more", tags=_TAGS)
async def drain_worker(
    request: Call, worker_id: FromPath[str], reason: FromQuery[str | None] = None
) -> WorkerState:
    worker = await request.do(worker_admin.drain, worker_id, reason)
    return WorkerState(worker.id, worker.name, "draining")


@action(_WORKER + "/resume", summary="Let a drained worker take jobs", tags=_TAGS)
async def resume_worker(request: Call, worker_id: FromPath[str]) -> WorkerState:
    worker = await request.do(worker_admin.resume, worker_id)
    return WorkerState(worker.id, worker.name, request.ask(node_status.of_worker, worker).status)


@delete(_WORKER, summary="Remove a worker; if busy, by force", status_code=200, tags=_TAGS)
async def remove_worker(
    request: Call, worker_id: FromPath[str], force: FromQuery[bool] = False
) -> WorkerState:
    worker = await request.do(worker_admin.remove, worker_id, force)
    return WorkerState(worker.id, worker.name, "deleted")


def _with_token(call: Call, worker: Worker, token: str, warnings: list[str]) -> WorkerToken:
    command = worker_command(call.server_info, token, worker.persistent)
    return WorkerToken(worker.id, worker.name, token, command, warnings)


def _view(standing: NodeOverview) -> WorkerView:
    worker, presence = standing.worker, standing.presence
    assert worker is not None
    assert presence is not None
    return WorkerView(
        **node_fields(standing),
        worker_type="persistent" if worker.persistent else "ephemeral",
        connected=presence.connected,
        connected_at=moment_if(presence.connected_at),
        created_at=moment(worker.created_at),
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
