"""Machines in the order of what each kind of job would cost them in fragmentation."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from dibs.model.resources import CPU, MEMORY, Request
from dibs.scheduler.placement.fragmentation import kind_of
from dibs.scheduler.placement.machine import Machine

_MOST_KINDS = 256
# A sort key is one integer, which compares several times faster than a tuple. From the top it has
# the loss, the largest gap, the free CPUs and memory, and the machine's number, in fields so wide.
_FIELD_BITS, _NUMBER_BITS = 64, 32
_MOST_IN_FIELD, _NUMBER_MASK = 2**_FIELD_BITS - 1, 2**_NUMBER_BITS - 1
_FULLEST_BITS = 3 * _FIELD_BITS + _NUMBER_BITS


class _Order:
    def __init__(self) -> None:
        self.sorted: list[int] = []
        self.keys: dict[int, int] = {}  # by the machine's number
        self.version = 0  # of the index, when this was last brought up to date


class LossIndex:
    """Keeps one order for each kind of job, and brings it up to date only when it is read."""

    def __init__(self) -> None:
        self._orders: dict[Request, _Order] = {}
        self._versions = count(1)
        # By number, the last to change last: each machine's version, and the machine.
        self._changes: dict[int, tuple[int, Machine]] = {}
        self._fullness: dict[int, int] = {}  # the low part of each machine's keys

    def note_change(self, machine: Machine) -> None:
        self._changes.pop(machine.number, None)
        self._fullness.pop(machine.number, None)
        self._changes[machine.number] = next(self._versions), machine

    def remove(self, machine: Machine) -> None:
        del self._changes[machine.number]
        self._fullness.pop(machine.number, None)
        self.forget_orders()

    def forget_orders(self) -> None:
        self._orders.clear()

    def least_first(self, request: Request) -> Iterator[Machine]:
        """Yields the machines that have room for a replica: least loss first, then the fullest."""
        if (kind := kind_of(request)) not in self._orders:
            if len(self._orders) == _MOST_KINDS:
                del self._orders[next(iter(self._orders))]
            self._orders[kind] = _Order()
        self._update(order := self._orders[kind], kind)
        return (self._changes[key & _NUMBER_MASK][1] for key in order.sorted)

    def _update(self, order: _Order, kind: Request) -> None:
        least, known, keys = kind.gpus * kind.least_part, order.version, order.keys
        order.version = next(self._versions)
        for version, machine in reversed(self._changes.values()):
            if version < known:
                return
            if (before := keys.pop(machine.number, None)) is not None:
                del order.sorted[bisect_left(order.sorted, before)]
            if machine.cards.largest_gap < least or (loss := machine.losses.least(kind)) is None:
                continue
            if (fullness := self._fullness.get(machine.number)) is None:
                fullness = self._fullness[machine.number] = _fullness_of(machine)
            keys[machine.number] = key = (loss << _FULLEST_BITS) + fullness
            insort(order.sorted, key)


def _fullness_of(machine: Machine) -> int:
    packed = machine.cards.largest_gap
    for amount in (machine.free(CPU), machine.free(MEMORY)):
        packed = (packed << _FIELD_BITS) + (min(amount, _MOST_IN_FIELD) if amount > 0 else 0)
    return (packed << _NUMBER_BITS) + machine.number
