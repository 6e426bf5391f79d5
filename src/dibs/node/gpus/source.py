"""What every way of finding GPUs offers."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from dibs.model.node import Device


class Discovery(Struct, frozen=True):
    devices: tuple[Device, ...] = ()  # indexed from 0, in PCI order
    note: str | None = None  # why some or all are missing


class Sample(Struct, frozen=True):
    pids: tuple[int, ...] = ()  # of the processes that compute on it
    utilization_percent: int | None = None
    memory_used: int | None = None
    fault: str | None = None


class GpuSource(Protocol):
    """Its calls may block for long, so they are made from one thread set aside for them."""

    sample_every_seconds: float

    def discover(self) -> Discovery: ...

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]: ...
