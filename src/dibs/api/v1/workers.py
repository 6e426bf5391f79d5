"""Managing workers. In a path, `{worker_id}` is a worker's id or its name."""

from datetime import datetime

from litestar.params import FromPath, FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.joining import worker_command
from dibs.api.routes import Routes
from dibs.api.v1.nodes import NodeView, node_view
from dibs.api.views.jobs import moment, moment_if
from dibs.control.nodes import node_status, worker_admin
from dibs.control.nodes.node_status import NodeOverview
from dibs.control.nodes.worker_admin import NewWorker
from dibs.model.people import Level
from dibs.model.workers import Worker

_WORKERS = "/api/v1/workers"
_WORKER = _WORKERS + "/{worker_id:str}"

routes = Routes("workers")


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


@routes.get(_WORKERS, "Every worker, oldest first", Level.ADMIN)
async def list_workers(request: Call, status: FromQuery[str | None] = None) -> Workers:
    return Workers([_view(request, each) for each in request.ask(node_status.workers, status)])


@routes.post(_WORKERS, "Add a worker, and make its token", Level.ADMIN)
async def add_worker(request: Call, data: NewWorker) -> WorkerToken:
    return _with_token(
        request, *await request.do(worker_admin.add, data, await request.repeat_key())
    )


@routes.action(_WORKER + "/token", "Replace a worker's token", Level.ADMIN)
async def rotate_token(request: Call, worker_id: FromPath[str]) -> WorkerToken:
    return _with_token(request, *await request.do(worker_admin.rotate_token, worker_id))


@routes.action(_WORKER + "/drain", "Let a worker finish its jobs and take no more", Level.ADMIN)
async def drain_worker(
    request: Call, worker_id: FromPath[str], reason: FromQuery[str | None] = None
) -> WorkerState:
    worker = await request.do(worker_admin.drain, worker_id, reason)
    return WorkerState(worker.id, worker.name, "draining")


@routes.action(_WORKER + "/resume", "Let a drained worker take jobs", Level.ADMIN)
async def resume_worker(request: Call, worker_id: FromPath[str]) -> WorkerState:
    worker = await request.do(worker_admin.resume, worker_id)
    return WorkerState(worker.id, worker.name, request.ask(node_status.of_worker, worker).status)


@routes.delete(_WORKER, "Remove a worker; if busy, by force", Level.ADMIN)
async def remove_worker(
    request: Call, worker_id: FromPath[str], force: FromQuery[bool] = False
) -> WorkerState:
    worker = await request.do(worker_admin.remove, worker_id, force)
    return WorkerState(worker.id, worker.name, "deleted")


def _with_token(call: Call, worker: Worker, token: str, warnings: list[str]) -> WorkerToken:
    command = worker_command(call.server_info, token, worker.persistent)
    return WorkerToken(worker.id, worker.name, token, command, warnings)


def _view(call: Call, standing: NodeOverview) -> WorkerView:
    worker, presence = standing.worker, standing.presence
    assert worker is not None
    assert presence is not None
    return WorkerView(
        **structs.asdict(node_view(call, standing)),
        worker_type="persistent" if worker.persistent else "ephemeral",
        connected=presence.connected,
        connected_at=moment_if(presence.connected_at),
        created_at=moment(worker.created_at),
        version=worker.facts.version if worker.facts else None,
    )
