"""Every node, of whatever kind, and its GPUs."""

from datetime import datetime

from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.views.drains import BookedView, DrainView, booked_view, drain_views
from dibs.api.views.jobs import moment_if
from dibs.api.views.status import GpuView, gpu_view
from dibs.control.execution import gpu_failures
from dibs.control.nodes import node_status
from dibs.control.nodes.node_status import NodeOverview
from dibs.model.node import Place
from dibs.model.people import Level
from dibs.model.units import format_quantity
from dibs.model.workers import WorkerStatus

routes = Routes("nodes")


class NodeView(Struct, kw_only=True):
    """A node. `closed` says why it takes no new jobs."""

    name: str
    place: Place
    worker_id: str | None
    machine_id: str | None
    status: WorkerStatus
    closed: str | None
    drain_reason: str | None
    drains: list[DrainView]
    booked: list[BookedView]
    labels: dict[str, str]
    resources: dict[str, str]
    allocated: dict[str, str]  # of those resources
    shared_fs: bool
    runs_as: str | None  # the account of a node that takes only the jobs of those whom it trusts
    devices: list[GpuView]
    gpu_note: str | None
    running_jobs: int
    job_ids: list[str]
    last_heartbeat: datetime | None


class Nodes(Struct):
    nodes: list[NodeView]


class ResumedGpu(Struct):
    """A GPU that was resumed. `fault` is one that its driver still reports."""

    node: str
    index: int
    fault: str | None


@routes.get("/api/v1/nodes", "Every node, with its GPUs and their holders")
async def list_nodes(request: Call) -> Nodes:
    return Nodes([node_view(request, each) for each in request.ask(node_status.all_nodes)])


@routes.action(
    "/api/v1/nodes/{node:str}/gpus/{index:int}/resume",
    "Let a GPU that is rested, or has had an Xid, take jobs",
    Level.ADMIN,
)
async def resume_gpu(request: Call, node: FromPath[str], index: FromPath[int]) -> ResumedGpu:
    return ResumedGpu(node, index, await request.do(gpu_failures.resume, node, index))


def node_view(call: Call, standing: NodeOverview) -> NodeView:
    node, worker, presence = standing.node, standing.worker, standing.presence
    allocated = call.ask(node_status.allocated_on, node.name)
    return NodeView(
        name=node.name,
        place=node.place,
        worker_id=worker.id if worker else None,
        machine_id=standing.machine_id,
        status=standing.status,
        closed=node.closed,
        drain_reason=worker.drain_reason if worker else None,
        drains=drain_views(call, standing.drains),
        booked=[booked_view(call, each) for each in standing.booked],
        labels=node.labels,
        resources={name: format_quantity(amount) for name, amount in node.resources.items()},
        allocated={name: format_quantity(amount) for name, amount in allocated.items()},
        shared_fs=node.shared_fs,
        runs_as=node.account if node.trusted is not None else None,
        devices=[gpu_view(gpu, not node.closed) for gpu in standing.gpus],
        gpu_note=node.gpu_note,
        running_jobs=standing.running,
        job_ids=standing.job_ids,
        last_heartbeat=moment_if(presence.last_heartbeat if presence else None),
    )
