"""The queue and the machine as replies show them."""

from datetime import datetime

from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.views.drains import BookedView, DrainView, booked_view, drain_views
from dibs.api.views.jobs import moment
from dibs.control.nodes import node_status
from dibs.control.nodes.node_status import Gpu, count_workers
from dibs.model.settings import ShownSettings
from dibs.model.units import UNIT, as_number, format_quantity
from dibs.model.workers import WorkerStatus


class GpuHolderView(Struct):
    """A job on a GPU, and how much of the card it has. A hidden job's id is null."""

    job_id: str | None
    fraction: float


class GpuView(Struct, kw_only=True):
    index: int
    uuid: str
    name: str
    vendor: str
    memory: int | None
    memory_gb: float | None
    mig: bool
    simulated: bool
    allocated: bool
    job_id: str | None  # of the first holder that the caller may see
    holders: list[GpuHolderView]
    available: bool  # all of it
    free_fraction: float  # what jobs can still get of it
    fault: str | None
    outsider: str | None
    trespassers: list[str | None]  # jobs that compute on it and were not given it; null if hidden
    overdrawn_fraction: float  # what is in use beyond the parts that were granted
    drained: str | None
    utilization_percent: int | None
    memory_used: int | None
    idle_seconds: float | None


class LocalView(Struct, kw_only=True):
    node: str
    resources: dict[str, str]
    running_jobs: int
    pending_jobs: int
    allocated_gpus: list[int]
    available_gpus: list[int]
    total_gpus: int
    max_concurrent_gpus: int | None
    max_concurrent_jobs: int | None
    simulated: bool
    gpu_note: str | None
    closed: str | None  # why it takes no new jobs
    booked: list[BookedView]
    devices: list[GpuView]


class WorkerCounts(Struct):
    total_workers: int
    connecting_workers: int
    idle_workers: int
    busy_workers: int
    draining_workers: int
    offline_workers: int


class LogUsageView(Struct):
    """What jobs' logs take on the server. With many logs, it is measured less often than asked."""

    files: int
    bytes: int
    measured_at: datetime


class StatusView(ShownSettings, frozen=True, kw_only=True):
    """The settings, with counts and the machine. `queue_depth` and `running` count cloud jobs."""

    queue_depth: int
    running: int
    unwatched: list[str]  # cloud jobs that may be running out of dibs's sight
    by_status: dict[str, int]
    by_user: dict[str, int]
    avg_wait_seconds: float | None
    drains: list[DrainView]  # of all nodes
    logs: LogUsageView | None  # null until they have been measured
    local: LocalView
    workers: WorkerCounts | None


def gpu_view(gpu: Gpu, node_is_open: bool = True) -> GpuView:
    device = gpu.device
    is_open = device.usable and node_is_open
    return GpuView(
        index=device.index,
        uuid=device.uuid,
        name=device.name,
        vendor=device.vendor,
        memory=device.memory,
        memory_gb=device.memory and round(device.memory / 2**30, 1),
        mig=device.mig,
        simulated=device.simulated,
        allocated=gpu.held,
        job_id=next((holder.job_id for holder in gpu.holders if holder.job_id), None),
        holders=[GpuHolderView(each.job_id, as_number(each.amount)) for each in gpu.holders],
        available=is_open and not gpu.held,
        free_fraction=as_number(max(0, UNIT - gpu.promised - device.overdrawn) if is_open else 0),
        fault=device.fault,
        outsider=device.outsider,
        trespassers=gpu.trespassers,
        overdrawn_fraction=as_number(device.overdrawn),
        drained=device.drained,
        **structs.asdict(gpu.use),
    )


async def status_view(call: Call) -> StatusView:
    logs = await call.service.log_retention.usage()
    overview = await call.queries.overview(call.user)
    node, here = overview.node, call.ask(node_status.named, overview.node.name)
    closed = here.node.closed if here else None
    devices = [gpu_view(gpu, not closed) for gpu in overview.gpus]
    workers = call.ask(count_workers)
    counts = WorkerCounts(workers.total(), *(workers[status] for status in WorkerStatus))
    return StatusView(
        **structs.asdict(overview.settings),
        queue_depth=overview.pending_in_cloud,
        running=overview.running_in_cloud,
        unwatched=overview.unwatched,
        by_status={status.value: count for status, count in overview.by_status.items()},
        by_user={str(user): count for user, count in overview.by_user.items()},
        avg_wait_seconds=overview.mean_wait,
        workers=counts if workers else None,
        drains=drain_views(call, call.ask(node_status.all_drains)),
        logs=logs and LogUsageView(logs.totals.files, logs.totals.size, moment(logs.measured_at)),
        local=LocalView(
            node=node.name,
            resources={name: format_quantity(amount) for name, amount in node.resources.items()},
            running_jobs=overview.running_here,
            pending_jobs=overview.pending_here,
            allocated_gpus=[device.index for device in devices if device.allocated],
            available_gpus=[device.index for device in devices if device.available],
            total_gpus=len(devices),
            max_concurrent_gpus=overview.settings.local_gpu_max_concurrent,
            max_concurrent_jobs=overview.settings.local_job_max_concurrent,
            simulated=any(device.simulated for device in devices),
            gpu_note=node.gpu_note,
            closed=closed,
            booked=[booked_view(call, each) for each in here.booked] if here else [],
            devices=devices,
        ),
    )
