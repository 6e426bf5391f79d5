"""`/api/configs` and `/api/system`: named configs, and the machine's load and GPUs."""

import time

from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.v1 import configs, service
from dibs.api.views.status import GpuView, gpu_view
from dibs.control.nodes.node_status import local_gpus
from dibs.model.resources import AMD

_CONFIG = "/api/configs/{name:str}"

routes = Routes("SimpleTuner: configs and system")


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


@routes.action(_CONFIG + "/validate", "Check a named config")
async def validate_config(request: Call, name: FromPath[str]) -> Validation:
    found = await configs.check_config.fn(request, name)
    return Validation(name, found.valid, found.valid, found.errors, found.warnings)


@routes.get("/api/system/status", "The machine's load and GPUs")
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
    load = await service.machine_load.fn()
    return SystemStatus(
        time.time(),
        load.load_avg_5min,
        load.memory_percent,
        gpus,
        GpuInventory(backend, len(gpus), capabilities),
        allocation if include_allocation else None,
    )


routes.alias(_CONFIG, configs.named_config)
