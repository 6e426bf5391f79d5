"""The interface of a source of GPUs: NVIDIA's, AMD's or simulated ones."""

from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct

from dibs.model.node import Device


class Discovery(Struct, frozen=True):
    devices: tuple[Device, ...] = ()  # indexed from 0, in PCI order
    note: str | None = None  # why some or all are missing


class GpuProcess(Struct, frozen=True):
    pid: int
    memory: int | None = None  # bytes on this GPU, if the driver says
    computes: bool = True  # False if it only draws, as a desktop does
    # A survey fills these in, for a process that it can see.
    name: str | None = None
    owner: str | None = None  # the handle of the replica that it belongs to


class Sample(Struct, frozen=True):
    processes: tuple[GpuProcess, ...] = ()
    utilization_percent: int | None = None
    memory_used: int | None = None
    fault: str | None = None
    # By process id, the percent of each that has worked since the last sample, if the driver says.
    activity: dict[int, int] | None = None

    @property
    def busy_percent(self) -> int | None:
        """Its utilisation, which covers a second at most, or else that of its processes."""
        return self.utilization_percent or (
            min(100, sum(self.activity.values())) if self.activity else self.utilization_percent
        )


class GpuSource(Protocol):
    """One way of finding GPUs. A survey calls `discover`, `sample` and `release`, in that order.

    They may block for long, so they are called from one thread set aside for them.
    """

    sample_every_seconds: float

    def discover(self) -> Discovery: ...

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]: ...

    def has_foreign_pids(self, pids: Collection[int]) -> bool:
        """Whether these ids, from its samples, name other processes here than they do for it."""
        return False

    def release(self, busy: Collection[str]) -> None:
        """Lets go of the driver until the next survey. It may go on watching the `busy` GPUs."""
        return
