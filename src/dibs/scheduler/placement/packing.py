"""What a placement costs in fragmentation, under the mix of jobs that wait and run now."""

from collections.abc import Hashable, Sequence

from dibs.model.node import Device
from dibs.model.queue import Amounts
from dibs.model.resources import Request
from dibs.model.units import UNIT
from dibs.scheduler.placement.cards import Cards
from dibs.scheduler.placement.fragmentation import Census, JobMix, Usefulness

_MOST_REMEMBERED = 1_000

# What is left of a card, and what a replica would take of that.
_Cut = tuple[int, int]


class Losses:
    """The usefulness that each request would cost a node. Nodes in one state share these."""

    def __init__(self, mix: JobMix, measure: Usefulness, cards: Cards, free: Amounts) -> None:
        self.mix, self._measure, self._free, self._gaps = mix, measure, free, cards.gaps
        self._amounts = [free.get(name, 0) for name in measure.resources]
        self._before = measure.of(self._gaps, tuple(self._amounts))
        # Each card that has a gap, with that and with how much of it a part may have.
        self._open = [(d, gap, cards.left_on(d)) for d in cards.usable if (gap := cards.gap_on(d))]
        self._least: dict[Request, int | None] = {}

    def least(self, request: Request) -> int | None:
        """Returns the loss on the best cards for a replica; None if the node has no room."""
        if request not in self._least:
            cuts = self._cuts(request)
            self._least[request] = min(self._of(request, cuts).values()) if cuts else None
        return self._least[request]

    def best_first(self, request: Request, cards: Cards, fitting: Sequence[Device]) -> list[Device]:
        """Sorts the cards that have room for a part by their loss, and then the fullest first."""
        if len(fitting) < 2:
            return list(fitting)
        cuts = {d.uuid: (cards.gap_on(d), request.amount_of(d.memory)) for d in fitting}
        losses = self._of(request, set(cuts.values()))
        return sorted(fitting, key=lambda device: (losses[cuts[device.uuid]], cuts[device.uuid]))

    def _cuts(self, request: Request) -> set[_Cut]:
        """Returns the different ways in which a replica could be placed."""
        for name, amount in request.resources:
            if amount > self._free.get(name, 0):
                return set()
        suitable = self._measure.amounts_for(request)
        if not request.shares_gpu:
            free = sum([gap == UNIT and d.index in suitable for d, gap, _ in self._open])
            return {(UNIT, UNIT)} if free >= request.gpus else set()
        return {
            (gap, taken)
            for device, gap, left in self._open
            if (taken := suitable.get(device.index)) and taken <= left
        }

    def _of(self, request: Request, cuts: set[_Cut]) -> dict[_Cut, int]:
        measure, left = self._measure, self._amounts.copy()
        for name, amount in request.resources:
            if name in measure.resources:
                left[measure.resources.index(name)] -= amount
        gaps, free = self._gaps, tuple(left)
        return {c: self._before - measure.of(_after(gaps, c, request.gpus), free) for c in cuts}


class Packing:
    def __init__(self) -> None:
        self.census = Census()
        self.mix: JobMix = frozenset()
        self._measures: dict[str, Usefulness] = {}  # by `Cards.kinds`
        self._losses: dict[Hashable, Losses] = {}

    def follow_census(self) -> bool:
        """Takes up the mix of the jobs that are known now. True if it has changed."""
        if (mix := self.census.mix) is self.mix or mix == self.mix:
            return False
        self.mix, self._measures, self._losses = mix, {}, {}
        return True

    def losses_on(self, cards: Cards, free: Amounts) -> Losses:
        """Returns the losses on a node with these cards, and these other resources free."""
        left = [
            (d.index, cards.promised.get(d.uuid), d.overdrawn and cards.overdrawn_on(d))
            for d in cards.usable
        ]
        if (state := (cards.kinds, *left, *free.items())) not in self._losses:
            if len(self._losses) > _MOST_REMEMBERED:
                self._losses.clear()
            if cards.kinds not in self._measures:
                self._measures[cards.kinds] = Usefulness(self.mix, cards.devices)
            self._losses[state] = Losses(self.mix, self._measures[cards.kinds], cards, free)
        return self._losses[state]


def _after(gaps: tuple[int, ...], cut: _Cut, cards: int) -> tuple[int, ...]:
    """Returns the gaps that are left, in order, once that many cards have had the cut."""
    (gap, amount), left = cut, list(gaps)
    for _ in range(cards):
        left.remove(gap)
    if gap > amount:
        left += [gap - amount] * cards
        left.sort()
    return tuple(left)
