"""`/api/configs` and `/api/system`."""

import os
import time
from typing import Any

import psutil
from litestar import get, post
from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.api.views.status import GpuView, gpu_view
from dibs.control.nodes.node_status import local_gpus
from dibs.model.people import Level
from dibs.model.resources import AMD

_CONFIG = "/api/configs/{name:str}"
_TAGS = ["SimpleTuner: configs and system"]


class NamedConfig(Struct):
    name: str
    config: dict[str, Any]


class Validation(Struct):
    name: str
    valid: bool
    is_valid: bool
    errors: list[str]
    warnings: list[str]
    success: bool = True


class GpuInventory(Struct):
    backend: str
    count: int
    capabilities: dict[str, bool]


class GpuAllocation(Struct):
    allocated_gpus: list[int]
    available_gpus: list[int]
    running_local_jobs: int
    devices: list[GpuView]


class SystemStatus(Struct, omit_defaults=True):
    timestamp: float
    load_avg_5min: float
    memory_percent: float
    gpus: list[GpuView]
    gpu_inventory: GpuInventory
    gpu_allocation: GpuAllocation | None = None


@get(_CONFIG, summary="A named config", tags=_TAGS)
async def named_config(request: Call, name: FromPath[str]) -> NamedConfig:
    return NamedConfig(name, await request.service.submissions.named_config(request.user, name))


@post(_CONFIG + "/validate", summary="Check a named config", status_code=200, tags=_TAGS)
async def validate_config(request: Call, name: FromPath[str]) -> Validation:
    errors, warnings = await request.service.submissions.validate_config(request.user, name)
    return Validation(name, not errors, not errors, errors, warnings)


@get("/api/system/status", summary="The machine's load and GPUs", tags=_TAGS)
async def system_status(request: Call, include_allocation: FromQuery[bool] = False) -> SystemStatus:
    gpus = [gpu_view(gpu) for gpu in request.ask(local_gpus)]
    backend = "cpu" if not gpus else "rocm" if gpus[0].vendor == AMD else "cuda"
    capabilities = {
        "supports_cuda": backend == "cuda",
        "supports_rocm": backend == "rocm",
        "mig": any(gpu.mig for gpu in gpus),
        "simulated": any(gpu.simulated for gpu in gpus),
    }
    allocation = GpuAllocation(
        [gpu.index for gpu in gpus if gpu.allocated],
        [gpu.index for gpu in gpus if gpu.available],
        request.queries.running_here(),
        gpus,
    )
    return SystemStatus(
        time.time(),
        os.getloadavg()[1],
        psutil.virtual_memory().percent,
        gpus,
        GpuInventory(backend, len(gpus), capabilities),
        allocation if include_allocation else None,
    )


ROUTES: Routes = {
    Level.VIEWER: [named_config, validate_config, system_status],
}
