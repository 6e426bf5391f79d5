"""Machines and their GPUs."""

import re
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.gpu_models import is_model
from dibs.model.resources import CPU, NVIDIA, Request
from dibs.model.units import UNIT, Amount

# A card reports a little less than is printed on its box.
_MEMORY_TOLERANCE = 0.97
# In "NVIDIA A100-SXM4-40GB MIG 1g.5gb", the slice's profile, and the memory of the whole card.
_PROFILE = re.compile(r"\b[0-9]+g\b")
_CARDS_MEMORY = re.compile(r"(?i)[0-9]+GB(?=.*[ -]MIG[ -])")
# A holder that leaves its GPU at 0% for this long is not just between two steps.
IDLE_AFTER_SECONDS = 60

# The causes of a Kubernetes node's being closed that also hide how its jobs are doing.
NOT_READY, API_AWAY = "not ready", "the Kubernetes API cannot be reached"


class Place(StrEnum):
    """The kind of place that an attempt runs in."""

    LOCAL = "local"  # the server's own machine
    WORKER = "worker"
    KUBERNETES = "kubernetes"
    CLOUD = "cloud"


class Device(Struct, frozen=True, kw_only=True):
    """One GPU, or one MIG slice. The UUID identifies it; the index can change across boots."""

    uuid: str
    index: int
    name: str
    memory: int | None = None  # bytes
    vendor: str = NVIDIA
    mig: bool = False
    simulated: bool = False
    # What the vendor's *_VISIBLE_DEVICES variable calls it, where that is not the index.
    alias: str | None = None
    fault: str | None = None
    # Its card's latest hardware error. The server makes that a fault until an admin dismisses it.
    xid: str | None = None
    # Who, outside this queue, is using it.
    outsider: str | None = None
    drained: str | None = None  # the drain that keeps jobs off it; only the scheduler sets this
    shareable: bool = True  # False if its compute mode admits one process only
    # The part of its memory that is in use beyond what was promised, and so cannot be granted.
    overdrawn: Amount = Amount(0)
    overdrawn_by: tuple[tuple[str, Amount], ...] = ()  # how much of that is each job's, by its id
    # How it is connected to the machine's other cards, as far as is known.
    linked: tuple[str, ...] = ()  # the UUIDs of those that it reaches by NVLink or XGMI
    pcie_switch: str | None = None  # the same for all cards behind one switch
    numa_node: int | None = None

    @property
    def usable(self) -> bool:
        return self.fault is None and self.outsider is None and self.drained is None

    def without_overdrawn(self) -> "Device":
        return replace(self, overdrawn=Amount(0), overdrawn_by=())

    @property
    def visible_as(self) -> str:
        return self.alias or str(self.index)

    def suits(self, request: Request) -> bool:
        return (
            (not request.devices or self.index in request.devices)
            and request.gpu_vendor in (None, self.vendor)
            and (request.gpu_model is None or self._is_model(request.gpu_model))
            # CUDA shows a process only one slice, however many it is given.
            and not (self.mig and request.gpus > request.merged)
            and (self.memory or 0) >= (request.gpu_memory or 0) * _MEMORY_TOLERANCE
            and (self.memory or 0) >= (request.gpu_share or 0)
            and (self.shareable or not request.shares_gpu)
        )

    def _is_model(self, model: str) -> bool:
        """Whether it is that model. A slice matches its card's memory only with its profile."""
        if not is_model(self.name, model):
            return False
        if not self.mig or _PROFILE.search(model.lower()):
            return True
        return is_model(_CARDS_MEMORY.sub("", self.name), model)


class Node(Struct, frozen=True, kw_only=True):
    name: str
    devices: tuple[Device, ...] = ()  # in index order
    resources: dict[str, int] = {}  # all but GPUs, in thousandths
    labels: dict[str, str] = {}
    place: Place = Place.WORKER
    closed: str | None = None  # why it takes no new jobs, and counts in no queue's share
    shared_fs: bool = True  # whether it sees the submitters' files
    single_use: bool = False  # it takes one job, and leaves
    gpu_note: str | None = None  # why there are no GPUs, or fewer than one might expect
    suspect_gpus: tuple[str, ...] = ()  # UUIDs of those that jobs keep failing on; chosen last
    # A node that is not root runs all jobs as one account, and only for the users that it trusts.
    account: str | None = None
    trusted: frozenset[str] | None = None  # None takes everyone's
    unknown_options: frozenset[str] = frozenset()  # run options that its release would ignore

    def trusts(self, users: frozenset[str]) -> bool:
        return self.trusted is None or users <= self.trusted

    @property
    def local(self) -> bool:
        return self.place is Place.LOCAL

    @property
    def cores(self) -> int:
        return max(1, self.resources.get(CPU, 0) // UNIT)


class GpuUse(Struct, frozen=True):
    """A device's latest sample."""

    utilization_percent: int | None = None
    memory_used: int | None = None  # bytes
    idle_seconds: float | None = None  # how long its holder has left it at 0%


class FastFailure(Struct, frozen=True):
    """A job that failed soon after its start."""

    user_id: int
    kind: str  # the same for jobs that one mistake could break
    at: float  # on the steady clock


class GpuHealth(Struct, frozen=True, kw_only=True, omit_defaults=True):
    failures: tuple[FastFailure, ...] = ()  # in a row
    suspect: bool = False  # it is chosen last
    rest: str | None = None  # why it takes no jobs
    rest_until: float | None = None  # on the steady clock
    rests: int = 0  # since a job last ran well on it
    dismissed_xid: str | None = None


def with_health(node: Node, health: Mapping[str, GpuHealth]) -> Node:
    """Returns the node for the scheduler: resting GPUs, and those with an Xid, have a fault."""
    devices = tuple(_with_fault(device, health.get(device.uuid)) for device in node.devices)
    suspects = tuple(d.uuid for d in devices if d.uuid in health and health[d.uuid].suspect)
    return replace(node, devices=devices, suspect_gpus=suspects)


def _with_fault(device: Device, health: GpuHealth | None) -> Device:
    dismissed = health and health.dismissed_xid == device.xid
    fault = device.fault or (None if dismissed else device.xid) or (health.rest if health else None)
    return device if fault == device.fault else replace(device, fault=fault)
