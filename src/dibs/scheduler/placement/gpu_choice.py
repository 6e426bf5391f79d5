"""Which of a node's GPUs a replica gets."""

from collections.abc import Iterable, Mapping

from dibs.model.node import Device
from dibs.model.resources import Request
from dibs.model.units import Amount

# What quotas can tell apart: a device's vendor and name.
GpuKind = tuple[str, str]


class GpuQuota:
    """How much more of GPUs a job may take. Each kind draws on some of the counters in `left`."""

    def __init__(self, left: dict[str, int], draws: Mapping[GpuKind, tuple[str, ...]]) -> None:
        self.left, self.draws = left, draws

    def copy(self) -> "GpuQuota":
        return GpuQuota(dict(self.left), self.draws)

    def could_cover(self, count: int, each: Amount) -> bool:
        """Whether it could cover `each` of that many cards somewhere. It may wrongly say yes."""
        draws = self.draws.values()
        covered = (min([count, *(self.left[c] // each for c in some)]) for some in draws)
        return sum(max(0, cards) for cards in covered) >= count

    def covers(self, device: Device, amount: Amount) -> bool:
        return all(self.left[c] >= amount for c in self.draws[device.vendor, device.name])

    def spend_on(self, devices: Iterable[Device], request: Request) -> list[Device] | None:
        """Takes the first devices that the quota covers; if they are too few for the job, none."""
        left, chosen = dict(self.left), []
        for device in devices:
            counters = self.draws[device.vendor, device.name]
            amount = request.amount_of(device.memory)
            if all(left[counter] >= amount for counter in counters):
                for counter in counters:
                    left[counter] -= amount
                chosen.append(device)
                if len(chosen) == request.gpus:
                    self.left = left
                    return chosen
        return None


def choose_gpus(
    devices: Iterable[Device], request: Request, gpu_quota: GpuQuota | None = None
) -> list[Device] | None:
    """Returns the first GPUs that suit the request and the quota, of one model if possible."""
    if not request.gpus:
        return []
    suitable = suitable_gpus(devices, request)
    if len(suitable) < request.gpus:
        return None
    if request.devices:
        # The order that the user wrote is the order that the job sees.
        suitable.sort(key=lambda device: request.devices.index(device.index))
    first = suitable[0].name
    if not gpu_quota and all([device.name == first for device in suitable[1 : request.gpus]]):
        return suitable[: request.gpus]
    same_model: dict[str, list[Device]] = {}
    # One process can use two models, but not two vendors, nor a MIG slice beside a whole card.
    compatible: dict[tuple[str, bool], list[Device]] = {}
    for device in suitable:
        same_model.setdefault(device.name, []).append(device)
        compatible.setdefault((device.vendor, device.mig), []).append(device)
    for group in (*same_model.values(), *compatible.values()):
        chosen = gpu_quota.spend_on(group, request) if gpu_quota else group[: request.gpus]
        if chosen and len(chosen) == request.gpus:
            return chosen
    return None


def suitable_gpus(devices: Iterable[Device], request: Request) -> list[Device]:
    if request.devices or request.gpu_model or request.gpu_memory or request.gpu_share:
        return [device for device in devices if device.suits(request)]
    if request.gpu_fraction:
        devices = [device for device in devices if device.shareable]
    if request.gpus > request.merged:
        devices = [device for device in devices if not device.mig]
    vendor = request.gpu_vendor
    return [device for device in devices if device.vendor == vendor] if vendor else list(devices)
