"""`/api/admin/workers`: the native handlers, and SimpleTuner's own fields of a worker."""

import time

from litestar.params import FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.v1 import workers
from dibs.api.v1.workers import WorkerView
from dibs.model.people import Level

_WORKERS = "/api/admin/workers"
_WORKER = _WORKERS + "/{worker_id:str}"

routes = Routes("SimpleTuner: workers")


class GpuInfo(Struct):
    name: str | None = None
    vram_gb: float | None = None
    count: int = 0


class WorkerEntry(WorkerView, kw_only=True):
    gpu_info: GpuInfo
    provider: str = "worker"
    current_job_id: str | None
    uptime_seconds: float | None


class WorkerList(Struct):
    workers: list[WorkerEntry]
    total: int


@routes.get(_WORKERS, "Every worker", Level.ADMIN)
async def list_workers(request: Call, status_filter: FromQuery[str | None] = None) -> WorkerList:
    found = (await workers.list_workers.fn(request, status_filter)).workers
    return WorkerList([_entry(view) for view in found], len(found))


def _entry(view: WorkerView) -> WorkerEntry:
    gpus, since = view.devices, view.connected_at
    return WorkerEntry(
        **structs.asdict(view),
        gpu_info=GpuInfo(gpus[0].name, gpus[0].memory_gb, len(gpus)) if gpus else GpuInfo(),
        current_job_id=next(iter(view.job_ids), None),
        uptime_seconds=max(0.0, round(time.time() - since.timestamp(), 1)) if since else None,
    )


routes.alias(_WORKERS, workers.add_worker, Level.ADMIN)
routes.alias(_WORKER + "/token", workers.rotate_token, Level.ADMIN)
routes.alias(_WORKER + "/drain", workers.drain_worker, Level.ADMIN)
routes.alias(_WORKER + "/resume", workers.resume_worker, Level.ADMIN)
routes.alias(_WORKER, workers.remove_worker, Level.ADMIN)
