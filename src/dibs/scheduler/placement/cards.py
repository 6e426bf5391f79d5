"""One node's GPUs, and how much of each is promised to whom."""

import math
import sys
from collections.abc import Iterable, Mapping

from dibs.model.node import Device, Node
from dibs.model.resources import Grant, Request
from dibs.model.units import UNIT, Amount


class Cards:
    def __init__(self) -> None:
        self.holders: dict[str, dict[str, Amount]] = {}  # by UUID, by job id
        self.promised: dict[str, int] = {}  # by UUID, of the cards that have holders
        self.devices: tuple[Device, ...] = ()
        self.kinds = ""  # equal on nodes whose cards suit the same requests
        self.usable: list[Device] = []
        self.free: list[Device] = []  # usable, and held by nobody
        self.shared = 0  # how many grants are for less than a card
        # The most that one replica could get: all the free cards, or else the largest part.
        self.largest_gap = 0
        self._is_any_overdrawn = False
        self._gaps: tuple[int, ...] | None = None

    def set_node(self, node: Node) -> None:
        self.devices = node.devices
        kinds = [(d.index, d.vendor, d.name, d.memory, d.mig, d.shareable) for d in node.devices]
        self.kinds = sys.intern(repr(kinds))
        self.usable = [device for device in node.devices if device.usable and not node.closed]
        self.usable.sort(key=lambda device: device.uuid in node.suspect_gpus)
        self._is_any_overdrawn = any(device.overdrawn for device in self.usable)
        self._refresh()

    def add(self, job_id: str, grants: Iterable[Grant]) -> None:
        for uuid, amount in grants:
            self.holders.setdefault(uuid, {})[job_id] = amount
            self.promised[uuid] = self.promised.get(uuid, 0) + amount
            self.shared += amount < UNIT
        self._refresh()

    def remove(self, job_id: str, grants: Iterable[Grant]) -> None:
        for uuid, amount in grants:
            self.shared -= amount < UNIT
            if len(self.holders[uuid]) == 1:
                del self.holders[uuid], self.promised[uuid]
            else:
                del self.holders[uuid][job_id]
                self.promised[uuid] -= amount
        self._refresh()

    def left_on(self, device: Device) -> int:
        """Returns how much of a usable card could still be granted in parts."""
        overdrawn = device.overdrawn and self.overdrawn_on(device)
        return max(0, UNIT - self.promised.get(device.uuid, 0) - overdrawn)

    def overdrawn_on(self, device: Device) -> int:
        """Returns what is overdrawn of a card, less what the jobs that have left it had taken."""
        holders = self.holders.get(device.uuid, ())
        freed = sum([amount for job_id, amount in device.overdrawn_by if job_id not in holders])
        held = sum([amount for job_id, amount in device.overdrawn_by if job_id in holders])
        return max(device.overdrawn - freed, min(held, device.overdrawn))

    def has_room(self, device: Device, request: Request) -> bool:
        """Whether a usable card has room for what the request takes of it."""
        if request.shares_gpu:
            return self.left_on(device) >= request.amount_of(device.memory)
        return device.uuid not in self.promised

    def with_room(self, request: Request) -> list[Device]:
        """Returns the cards that have room for the request, whether they suit it or not."""
        if (fraction := request.gpu_fraction) and not self._is_any_overdrawn:
            promised, bearable = self.promised, UNIT - fraction
            return [d for d in self.usable if promised.get(d.uuid, 0) <= bearable]
        if fraction or request.gpu_share:
            return [device for device in self.usable if self.has_room(device, request)]
        return self.free

    def gap_on(self, device: Device) -> int:
        """Returns the most that any job could get of a usable card."""
        return self.left_on(device) if device.uuid in self.promised else UNIT

    @property
    def gaps(self) -> tuple[int, ...]:
        """The gap on each card that has one, smallest first."""
        if self._gaps is None:
            if self._is_any_overdrawn:
                gaps = [self.gap_on(device) for device in self.usable]
            else:
                gaps = [UNIT - self.promised.get(device.uuid, 0) for device in self.usable]
            self._gaps = tuple(sorted([gap for gap in gaps if gap > 0]))
        return self._gaps

    def could_fit_beside(self, request: Request, staying: Iterable[Iterable[Grant]]) -> bool:
        """Whether these grants leave enough cards for the request. It may wrongly say yes."""
        to_spare = len(self.free) + len(self.holders) - request.gpus
        bearable, taken = UNIT - request.least_part, dict[str, int]()
        for grants in staying:
            for uuid, amount in grants:
                before = taken.get(uuid, 0)
                taken[uuid] = before + amount
                if before <= bearable < before + amount and (to_spare := to_spare - 1) < 0:
                    return False
        return True

    def wait_for(
        self, device: Device, request: Request, ends: Mapping[str, float]
    ) -> tuple[float, int]:
        """Returns when a card will have room, given when its jobs end, and how many must end."""
        holders = self.holders.get(device.uuid, {})
        missing = request.amount_of(device.memory) - self.left_on(device)
        at, ended = -math.inf, 0
        for job_id in sorted(holders, key=lambda each: (ends[each], -holders[each])):
            if missing <= 0:
                break
            at, ended, missing = ends[job_id], ended + 1, missing - holders[job_id]
        return at, ended

    def _refresh(self) -> None:
        self.free = [device for device in self.usable if device.uuid not in self.promised]
        self._gaps = None
        if self.free or not self.shared:
            self.largest_gap = len(self.free) * UNIT
        else:
            self.largest_gap = gaps[-1] if (gaps := self.gaps) else 0
