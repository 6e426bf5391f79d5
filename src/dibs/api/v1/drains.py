"""Draining and resuming nodes of any kind, and their GPUs, now or in a maintenance window."""

from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.views.drains import DrainView, drain_views
from dibs.control.nodes import drains, node_status
from dibs.control.nodes.drains import NewDrain, Resumption
from dibs.model.people import Level

routes = Routes("nodes")


class NodeChange(Struct, kw_only=True):
    """The node that was drained or resumed. `name` and `status` are null for every node."""

    name: str | None
    worker_id: str | None
    status: str | None
    success: bool = True


class DrainedNode(NodeChange, kw_only=True):
    drain: DrainView | None  # null for a worker's plain drain, which its `drain_reason` shows
    interrupted: list[str]  # the running jobs that will be stopped for it
    warnings: list[str]


class ResumedNode(NodeChange, kw_only=True):
    ended: list[DrainView]
    left: list[DrainView]
    fault: str | None  # of the GPU, if one was named and its driver still reports one


@routes.action("/api/v1/nodes/drain", "Drain nodes or a GPU, now or at a time", Level.ADMIN)
async def drain_nodes(request: Call, data: NewDrain) -> DrainedNode:
    done = await request.do(drains.drain, data, await request.repeat_key())
    node = request.ask(node_status.named, done.node)
    is_now = data.at is None and data.gpu is None
    return DrainedNode(
        name=done.node,
        worker_id=node.worker.id if node and node.worker else None,
        status=("draining" if is_now else node.status) if node else None,
        drain=drain_views(request, [done.drain])[0] if done.drain else None,
        interrupted=[job.id for job in done.interrupted],
        warnings=done.warnings,
    )


@routes.action("/api/v1/nodes/resume", "End drains, or call off a window", Level.ADMIN)
async def resume_nodes(request: Call, data: Resumption) -> ResumedNode:
    done = await request.do(drains.resume, data)
    node = request.ask(node_status.named, done.node)
    devices = node.node.devices if node else ()
    return ResumedNode(
        name=done.node,
        worker_id=node.worker.id if node and node.worker else None,
        status=node.status if node else None,
        ended=drain_views(request, done.ended),
        left=drain_views(request, done.left),
        fault=next((each.fault for each in devices if each.index == data.gpu), None),
    )
