"""What a placement costs in fragmentation, under the mix of jobs that wait and run now."""

from collections.abc import Callable, Iterable, Sequence

from dibs.model.node import Device
from dibs.model.resources import Request
from dibs.model.units import UNIT
from dibs.scheduler.placement.cards import Cards
from dibs.scheduler.placement.fragmentation import Census, JobMix, Usefulness
from dibs.scheduler.placement.gpu_choice import suitable_gpus

# Gives how much of a resource, other than GPUs, a node has free.
FreeAmount = Callable[[str], int]
# What is left of a card, and what a replica would take of that.
_Cut = tuple[int, int]


class Packing:
    def __init__(self) -> None:
        self.census = Census()
        self.mix: JobMix = frozenset()
        self._measures: dict[str, Usefulness] = {}  # by `Cards.kinds`

    def follow_census(self) -> bool:
        """Takes up the mix of the jobs that are known now. True if it has changed."""
        if (mix := self.census.mix) is self.mix or mix == self.mix:
            return False
        self.mix, self._measures = mix, {}
        return True

    def least_loss(self, request: Request, cards: Cards, free: FreeAmount) -> int | None:
        """Returns the usefulness that a replica would cost a node; None if it has no room."""
        if request.gpus * request.least_part > cards.largest_gap:
            return None
        for name, amount in request.resources:
            if amount > free(name):
                return None
        fitting = suitable_gpus(cards.with_room(request), request) if request.gpus else []
        if len(fitting) < request.gpus:
            return None
        cuts = {_cut(cards, d, request) for d in fitting} if request.shares_gpu else {(UNIT, UNIT)}
        return min(self._losses(request, cards, free, cuts).values())

    def best_cards_first(
        self, request: Request, cards: Cards, free: FreeAmount, fitting: Sequence[Device]
    ) -> list[Device]:
        """Sorts cards that have room for a part by their loss, and then the fullest first."""
        cuts = {device.uuid: _cut(cards, device, request) for device in fitting}
        losses = self._losses(request, cards, free, set(cuts.values()))
        return sorted(fitting, key=lambda device: (losses[cuts[device.uuid]], cuts[device.uuid]))

    def _losses(
        self, request: Request, cards: Cards, free: FreeAmount, cuts: Iterable[_Cut]
    ) -> dict[_Cut, int]:
        if (measure := self._measures.get(cards.kinds)) is None:
            measure = self._measures[cards.kinds] = Usefulness(self.mix, cards.devices)
        gaps, taken = cards.gaps, dict(request.resources)
        before = measure.of(gaps, tuple([free(name) for name in measure.resources]))
        left = tuple([free(name) - taken.get(name, 0) for name in measure.resources])
        return {cut: before - measure.of(_after(gaps, cut, request.gpus), left) for cut in cuts}


def _cut(cards: Cards, device: Device, request: Request) -> _Cut:
    return cards.gap_on(device), request.amount_of(device.memory)


def _after(gaps: tuple[int, ...], cut: _Cut, cards: int) -> tuple[int, ...]:
    """Returns the gaps that are left, in order, once that many cards have had the cut."""
    (gap, amount), left = cut, list(gaps)
    for _ in range(cards):
        left.remove(gap)
    if gap > amount:
        left += [gap - amount] * cards
        left.sort()
    return tuple(left)
