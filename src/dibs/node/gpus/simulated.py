"""GPUs that the machine lacks, for trying dibs out."""

import re
from collections.abc import Sequence

from dibs.model.errors import Invalid
from dibs.model.node import Device
from dibs.model.resources import AMD, NVIDIA
from dibs.model.text import quote
from dibs.node.gpus.source import Discovery, GpuSource, Sample

_MOST_GPUS = 1024
_GIB_OF = {
    **dict.fromkeys(["t4", "p100"], 16),
    **dict.fromkeys(["a10", "a10g", "a30", "l4", "rtx3090", "rtx4090", "3090", "4090"], 24),
    **dict.fromkeys(["v100", "rtx5090", "5090"], 32),
    **dict.fromkeys(["a40", "a6000", "l40", "l40s"], 48),
    **dict.fromkeys(["a100", "h100"], 80),
    "h200": 141,
    "b200": 180,
    "mi300x": 192,
}


class SimulatedGpus(GpuSource):
    sample_every_seconds = 3600.0

    def __init__(self, declaration: str, machine: str = "") -> None:
        """Parses a declaration such as `a100:4,v100:4`. `machine` makes the UUIDs unique."""
        models = []
        for part in declaration.lower().split(","):
            match = re.fullmatch(r"(?:([a-z0-9][a-z0-9._-]{0,62}):)?([0-9]{1,4})", part.strip())
            if not match:
                raise Invalid(
                    f"simulate_gpus: {quote(part)} is not MODEL:COUNT; write it like a100:4,v100:4"
                )
            models += [match[1] or "gpu"] * int(match[2])
        if not 0 < len(models) <= _MOST_GPUS:
            raise Invalid(f"simulate_gpus: declare 1 to {_MOST_GPUS} GPUs, not {len(models)}")
        self._devices = tuple(_device(index, model, machine) for index, model in enumerate(models))

    def discover(self) -> Discovery:
        return Discovery(self._devices)

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]:
        return dict.fromkeys(uuids, Sample())


def _device(index: int, model: str, machine: str) -> Device:
    stated = re.search(r"-([0-9]{1,4})gb$", model)
    gib = int(stated[1]) if stated else _GIB_OF.get(model.partition("-")[0])
    return Device(
        uuid=f"GPU-simulated-{machine}{index:04d}",
        index=index,
        name=f"{model.upper()} (simulated)",
        memory=gib and gib * 2**30,
        vendor=AMD if re.match(r"mi[0-9]", model) else NVIDIA,
        simulated=True,
    )
