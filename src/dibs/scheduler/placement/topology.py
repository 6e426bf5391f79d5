"""Chooses the best-connected cards of a node: by NVLink, then PCIe switch, then NUMA node."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import comb

from dibs.model.node import Device

# Each kind of connection outweighs any number of the next.
_NVLINK, _SWITCH, _NUMA = 2**40, 2**20, 1
# With more possible sets than this, each is grown from one card instead.
_MOST_SETS_TRIED = 200
_MOST_REMEMBERED = 1024


class Topology:
    def __init__(self, devices: Sequence[Device]) -> None:
        self._closeness = {
            one.uuid: {other.uuid: _closeness(one, other) for other in devices} for one in devices
        }
        self._best: dict[tuple[tuple[str, ...], int], tuple[str, ...]] = {}

    @staticmethod
    def of(devices: Sequence[Device]) -> "Topology | None":
        """Returns the cards' topology, or None if nothing is known of it."""
        known = any(d.linked or d.pcie_switch or d.numa_node is not None for d in devices)
        return Topology(devices) if known else None

    def best_set(self, devices: Sequence[Device], count: int) -> list[Device]:
        """Returns the `count` cards that are best connected to each other.

        Of equal sets it takes the least connected to the rest, which keeps good sets for later.
        """
        uuids = tuple(device.uuid for device in devices)
        if (uuids, count) not in self._best:
            if len(self._best) > _MOST_REMEMBERED:
                self._best.clear()
            to_all = {one: sum(self._closeness[one][other] for other in uuids) for one in uuids}
            self._best[uuids, count] = min(
                self._sets(uuids, count),
                key=lambda chosen: (-self._within(chosen), sum(map(to_all.__getitem__, chosen))),
            )
        return [device for device in devices if device.uuid in self._best[uuids, count]]

    def links_within(self, devices: Sequence[Device]) -> int:
        """Returns how many pairs of these cards NVLink joins."""
        return self._within([device.uuid for device in devices]) // _NVLINK

    def _within(self, uuids: Sequence[str]) -> int:
        return sum([self._closeness[one][other] for one, other in combinations(uuids, 2)])

    def _sets(self, uuids: tuple[str, ...], count: int) -> Iterator[tuple[str, ...]]:
        if comb(len(uuids), count) <= _MOST_SETS_TRIED:
            yield from combinations(uuids, count)
            return
        for first in uuids:
            chosen = [first]
            pull = {other: self._closeness[first][other] for other in uuids if other != first}
            while len(chosen) < count:
                chosen.append(nearest := max(pull, key=pull.__getitem__))
                del pull[nearest]
                pull = {other: n + self._closeness[nearest][other] for other, n in pull.items()}
            yield tuple(chosen)


def _closeness(one: Device, other: Device) -> int:
    if one is other:
        return 0
    closeness = _NVLINK if other.uuid in one.linked or one.uuid in other.linked else 0
    if one.pcie_switch and one.pcie_switch == other.pcie_switch:
        closeness += _SWITCH
    if one.numa_node is not None and one.numa_node == other.numa_node:
        closeness += _NUMA
    return closeness
