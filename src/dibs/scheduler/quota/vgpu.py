"""Volcano's quotas on virtual GPUs, which count every job on an NVIDIA card.

A capability holds under its own name. Borrowing and reclaim go by `nvidia.com/gpu`, so a `deserved`
or a `guarantee` also stands for an amount of that.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from dibs.model.node import Device
from dibs.model.queue import Amounts, Queue
from dibs.model.resources import (
    NVIDIA,
    VGPU_MEMORY,
    VGPU_NUMBER,
    VGPU_PERCENTAGES,
    VGPU_RESOURCES,
    Request,
    gpu_resource,
)
from dibs.model.units import UNIT
from dibs.scheduler.placement.gpu_choice import GpuKind

_GPU = gpu_resource(NVIDIA)
_MIB = 2**20


class VgpuQuotas:
    """What cards count for under the vGPU `names` that queues state. Most trees state none."""

    def __init__(self, named: Collection[str], devices: Iterable[Device]) -> None:
        self.names = [name for name in VGPU_RESOURCES if name in named]
        cards = [d for d in devices if d.vendor == NVIDIA and d.memory] if self.names else []
        self._memory_of = {(card.vendor, card.name): card.memory for card in cards}
        self._mean_memory = sum(card.memory or 0 for card in cards) // max(1, len(cards))

    def cost(self, request: Request, kind: GpuKind, cards: int) -> Amounts:
        """Returns what a request takes of that many cards of one kind."""
        if kind[0] != NVIDIA:
            return {}
        amount = request.amount_of(card_memory := self._memory_of.get(kind))
        memory = request.gpu_share * UNIT if request.gpu_share else (card_memory or 0) * amount
        each = {VGPU_NUMBER: UNIT, VGPU_MEMORY: memory // _MIB}
        each |= dict.fromkeys(VGPU_PERCENTAGES, 100 * amount)
        return {name: each[name] * cards for name in self.names if each[name]}

    def least_cost(self, request: Request, kinds: Collection[GpuKind], cards: int) -> Amounts:
        """Returns what a request takes under each name, whichever of those kinds it gets."""
        costs = [self.cost(request, kind, cards) for kind in kinds]
        least = {name: min((c.get(name, 0) for c in costs), default=0) for name in self.names}
        return {name: amount for name, amount in least.items() if amount}

    def totals(self, devices: Iterable[Device]) -> Amounts:
        """Returns what the cards offer under each name. A card holds up to a thousand jobs."""
        if not self.names:
            return {}
        sizes = [device.memory or 0 for device in devices if device.vendor == NVIDIA]
        offered = {VGPU_NUMBER: len(sizes) * UNIT * UNIT, VGPU_MEMORY: sum(sizes) * UNIT // _MIB}
        offered |= dict.fromkeys(VGPU_PERCENTAGES, len(sizes) * 100 * UNIT)
        return {name: offered[name] for name in self.names}

    def with_entitlements(self, queue: Queue) -> Queue:
        """Returns the queue with the GPUs that its vGPU `deserved` and `guarantee` stand for."""
        if not self.names:
            return queue
        deserved, guarantee, most = queue.deserved, queue.guarantee, self._in_gpus(queue.capability)
        if _GPU not in deserved and (gpus := self._in_gpus(deserved)):
            deserved = deserved | {_GPU: min(gpus + most)}
        if _GPU not in guarantee and (gpus := self._in_gpus(guarantee)):
            guarantee = guarantee | {_GPU: min(gpus + self._in_gpus(deserved) + most)}
        return replace(queue, deserved=deserved, guarantee=guarantee)

    def _in_gpus(self, quota: Amounts) -> list[int]:
        """Returns the most GPUs that each of a quota's names allows. A vGPU may be a whole card."""
        amounts = [quota[name] for name in (_GPU, VGPU_NUMBER) if name in quota]
        amounts += [quota[name] // 100 for name in VGPU_PERCENTAGES if name in quota]
        if self._mean_memory and VGPU_MEMORY in quota:
            amounts.append(-(-quota[VGPU_MEMORY] * _MIB // self._mean_memory))
        return amounts
