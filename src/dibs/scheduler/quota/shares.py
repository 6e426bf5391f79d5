"""Ceilings and deserved amounts, worked out for one resource from the root down."""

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
        child.ceiling[resource] = min(ceiling, child.capability.get(resource, ceiling))
        child.reach[resource] = min(reach, child.capability.get(resource, reach))
        set_ceilings(child, resource)


def set_deserved(parent: QueueUsage, resource: str, mode: QuotaMode) -> None:
    by_weight = [child for child in parent.children if goes_by_weight(child, resource, mode)]
    left = parent.deserved[resource]
    for child in parent.children:
        if not goes_by_weight(child, resource, mode):
            child.set_deserved(resource, _stated(child, resource, mode))
            left -= child.deserved[resource]

    parts = []
    for child in by_weight:
        least, most = promised_below(child, resource, mode), child.ceiling[resource]
        # What one child cannot use goes to the others, so a lone child is not cut to its demand.
        if len(by_weight) > 1 or mode is QuotaMode.PROPORTION:
            most = min(most, child.demand[resource])
        parts.append(WeightedShare(child.queue.weight, least, max(least, most)))
    for child, amount in zip(by_weight, divide(left, parts), strict=True):
        child.set_deserved(resource, amount)

    for child in parent.children:
        if child.children:
            set_deserved(child, resource, mode)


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
    below = sum(_guaranteed_below(child, resource) for child in usage.children)
    return max(usage.queue.guarantee.get(resource, 0), below)


def _stated(usage: QueueUsage, resource: str, mode: QuotaMode) -> int:
    stated = 0 if mode is QuotaMode.PROPORTION else usage.queue.deserved.get(resource, 0)
    ceiling = usage.ceiling.get(resource, 0)
    return max(min(stated, ceiling), usage.queue.guarantee.get(resource, 0))


def promised_below(usage: QueueUsage, resource: str, mode: QuotaMode) -> int:
    """Returns what a queue states that it deserves, or what its children do if that is more."""
    below = sum(promised_below(child, resource, mode) for child in usage.children)
    return max(_stated(usage, resource, mode), min(below, usage.ceiling.get(resource, 0)))
