"""Ceilings and deserved amounts, worked out for one resource."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from dibs.model.resources import split_gpu_resource
from dibs.model.settings import QuotaMode
from dibs.scheduler.quota.queue_usage import QueueUsage


class WeightedShare(NamedTuple):
    weight: int
    least: int
    most: int


def set_ceilings(parent: QueueUsage, resource: str) -> None:
    stated = [child.queue.guarantee.get(resource, 0) for child in parent.children]
    in_all = [_guaranteed_below(child, resource) for child in parent.children]
    ceilings = _left_by_siblings(parent.ceiling[resource], stated)
    reaches = _left_by_siblings(parent.reach[resource], in_all)
    for child, ceiling, reach in zip(parent.children, ceilings, reaches, strict=True):
        if (most := child.capability.get(resource)) is not None:
            ceiling, reach = min(ceiling, most), min(reach, most)
        child.ceiling[resource], child.reach[resource] = ceiling, reach
        if child.children:
            set_ceilings(child, resource)


class Division:
    """How one resource is divided among a queue's children. Make a new one when ceilings change.

    A child without demand keeps its least, so dividing again costs nothing for it.
    """

    def __init__(self, parent: QueueUsage, resource: str, mode: QuotaMode) -> None:
        self._parent, self._resource = parent, resource
        self._least: dict[QueueUsage, int] = {}  # of the children that go by weight
        for child in parent.children:
            if goes_by_weight(child, resource, mode):
                self._least[child] = promised_below(child, resource, mode)
                child.set_deserved(resource, self._least[child])
            else:
                child.set_deserved(resource, _stated(child, resource, mode))
        self._fixed = sum(child.deserved[resource] for child in parent.children)
        # What one child cannot use goes to the others, so a lone child is not cut to its demand.
        self._is_cut_to_demand = len(self._least) > 1 or mode is QuotaMode.PROPORTION
        # Those that may deserve more than their least.
        self._active = dict.fromkeys(
            child for child in self._least if child.demand[resource] or not self._is_cut_to_demand
        )

    def note_demand(self, child: QueueUsage) -> bool:
        """Notes that a child's demand has changed. Returns whether its part goes by weight."""
        if goes := child in self._least:
            self._active[child] = None
        return goes

    def divide(self) -> list[QueueUsage]:
        """Sets what each child deserves, and returns those for which that has changed."""
        resource, active, parts = self._resource, list(self._active), []
        for child in active:
            least, most = self._least[child], child.ceiling[resource]
            if self._is_cut_to_demand:
                most = min(most, child.demand[resource])
            if most <= least:
                del self._active[child]
            parts.append(WeightedShare(child.queue.weight, least, max(least, most)))
        left = self._parent.deserved[resource] - self._fixed + sum(part.least for part in parts)
        changed = []
        for child, amount in zip(active, divide(left, parts), strict=True):
            if amount != child.deserved[resource]:
                child.set_deserved(resource, amount)
                changed.append(child)
        return changed


def goes_by_weight(usage: QueueUsage, resource: str, mode: QuotaMode) -> bool:
    if mode is QuotaMode.CAPACITY or (mode is QuotaMode.AUTO and resource in usage.queue.deserved):
        return False
    gpu = split_gpu_resource(resource)
    return not (gpu and gpu[1])  # a GPU model is never divided by weight


def divide(total: int, parts: Sequence[WeightedShare]) -> list[int]:
    """Divides `total` by water-filling: each gets one common level x its weight, within bounds."""
    if sum(part.most for part in parts) <= total:
        return [part.most for part in parts]
    # The levels at which each begins and stops rising, with what that does to the sum.
    marks = [(Fraction(p.least, p.weight), p.weight, -p.least) for p in parts]
    marks += [(Fraction(p.most, p.weight), -p.weight, p.most) for p in parts]
    marks.sort(key=lambda mark: (float(mark[0]), mark[0]))
    fixed, rising_weight = sum(part.least for part in parts), 0
    for level, weight, amount in marks:
        if (total - fixed) * level.denominator <= level.numerator * rising_weight:
            break
        fixed, rising_weight = fixed + amount, rising_weight + weight
    if not rising_weight:  # their minimums take all that there is, or more
        return [part.least for part in parts]
    return [min(max((total - fixed) * p.weight // rising_weight, p.least), p.most) for p in parts]


def _left_by_siblings(total: int, guarantees: list[int]) -> list[int]:
    unpromised = max(0, total - sum(guarantees))
    return [guarantee + unpromised for guarantee in guarantees]


def _guaranteed_below(usage: QueueUsage, resource: str) -> int:
    own = usage.queue.guarantee.get(resource, 0)
    if not usage.children:
        return own
    return max(own, sum(_guaranteed_below(child, resource) for child in usage.children))


def _stated(usage: QueueUsage, resource: str, mode: QuotaMode) -> int:
    if not (usage.queue.deserved or usage.queue.guarantee):
        return 0
    stated = 0 if mode is QuotaMode.PROPORTION else usage.queue.deserved.get(resource, 0)
    ceiling = usage.ceiling.get(resource, 0)
    return max(min(stated, ceiling), usage.queue.guarantee.get(resource, 0))


def promised_below(usage: QueueUsage, resource: str, mode: QuotaMode) -> int:
    """Returns what a queue states that it deserves, or what its children do if that is more."""
    if not usage.children:
        return _stated(usage, resource, mode)
    below = sum(promised_below(child, resource, mode) for child in usage.children)
    return max(_stated(usage, resource, mode), min(below, usage.ceiling.get(resource, 0)))
