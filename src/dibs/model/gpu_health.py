"""The server's own record of a GPU's failures, beside what its driver says."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.node import Device, Node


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
