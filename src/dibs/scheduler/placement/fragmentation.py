"""Measures how much of a node's free GPUs the usual jobs could use.

Placing a job where this falls least is the fragmentation gradient descent of Weng et al. (USENIX
ATC 2023). Their measure counts the free amounts that one more job of a kind could use. Ours adds
what such jobs could fill together, so that it also sees CPUs or memory run out before GPUs do.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from dibs.model.node import Device
from dibs.model.resources import Request

_MOST_KINDS = 40
# Weights are this coarse so that they seldom change, since a change outdates every measure.
_WEIGHT_STEPS = 200
# A job for one whole card always has this weight, so that parts fill shared cards first.
_WHOLE_CARD, _WHOLE_CARD_WEIGHT = Request(gpus=1), _WEIGHT_STEPS // 5
# How much more a usable amount counts than one that could be filled.
_USABLE_WEIGHT = 3
_MOST_REMEMBERED = 2_000
_PLENTY = 2**30

# Kinds of job, each with its weight.
JobMix = frozenset[tuple[Request, int]]


@lru_cache(maxsize=4096)
def kind_of(request: Request) -> Request:
    """Returns the part of a request that says what it takes of a node."""
    return Request(
        gpus=request.gpus,
        gpu_vendor=request.gpu_vendor,
        gpu_model=request.gpu_model,
        gpu_memory=request.gpu_memory,
        gpu_fraction=request.gpu_fraction,
        gpu_share=request.gpu_share,
        devices=request.devices,
        resources=request.resources,
    )


class Census:
    """Counts the GPU jobs that wait or run, by kind."""

    def __init__(self) -> None:
        self._counts: Counter[Request] = Counter()
        self._sharing = 0  # how many ask for a part of a card
        self._mix: JobMix | None = frozenset()

    def count(self, request: Request, replicas: int) -> None:
        """Counts that many more replicas, or fewer if the number is negative."""
        if request.gpus:
            self._counts[kind := kind_of(request)] += replicas
            if not self._counts[kind]:
                del self._counts[kind]
            if request.shares_gpu:
                self._sharing += replicas
            self._mix = None

    @property
    def mix(self) -> JobMix:
        """The commonest kinds. It is empty while no job asks for a part of a card."""
        if self._mix is None:
            self._mix = frozenset(self._weights()) if self._sharing else frozenset()
        return self._mix

    def _weights(self) -> Iterable[tuple[Request, int]]:
        counts = self._counts
        common = heapq.nlargest(_MOST_KINDS, counts.items(), key=itemgetter(1))
        if len(counts) > _MOST_KINDS:  # ties go by the request, not by the order of arrival
            tied = (pair for pair in counts.items() if pair[1] == common[-1][1])
            above = [pair for pair in common if pair[1] > common[-1][1]]
            common = above + heapq.nsmallest(_MOST_KINDS - len(above), tied, key=_tie_break)
        total = sum(count for _, count in common)
        weights = Counter({kind: -(-count * _WEIGHT_STEPS // total) for kind, count in common})
        weights[_WHOLE_CARD] += _WHOLE_CARD_WEIGHT
        return weights.items()


def _tie_break(pair: tuple[Request, int]) -> tuple[object, ...]:
    kind = pair[0]
    sizes = kind.gpus, kind.least_part, kind.gpu_share or 0, kind.gpu_memory or 0
    return sizes, kind.resources, kind.gpu_model or "", kind.gpu_vendor or "", kind.devices


class _Size(NamedTuple):
    """The kinds of job that take the same of a node's cards."""

    cards: int
    each: int  # of a card
    # Each kind's weight, and its other resources by their place in `Usefulness.resources`.
    kinds: list[tuple[int, list[tuple[int, int]]]]


# What a node's other resources allow of the kinds of one size. Of those of which they could hold a
# job: their weight, the fewest jobs of any, and each one's weight with its number of jobs.
_Allowed = tuple[int, int, list[tuple[int, int]]]


def _rounded_up(amount: int) -> int:
    """Returns an amount raised by at most a sixteenth, so that nodes nearly alike share figures."""
    shift = amount.bit_length() - 5
    return amount | ((1 << shift) - 1) if shift > 0 else amount


class Usefulness:
    """The measure for one mix of jobs, on nodes with one set of cards. More is better."""

    def __init__(self, mix: JobMix, devices: Sequence[Device]) -> None:
        self.resources = sorted({name for kind, _ in mix for name, _ in kind.resources})
        self._devices = devices
        self.amounts_for = lru_cache(_MOST_REMEMBERED)(self._amounts_for)
        self.of = lru_cache(_MOST_REMEMBERED)(self._measure)
        self._by_gaps = lru_cache(_MOST_REMEMBERED)(self._what_gaps_allow)
        self._by_resources = lru_cache(_MOST_REMEMBERED)(self._what_resources_allow)
        sizes: dict[tuple[int, int], _Size] = {}
        for kind, weight in mix:
            if amounts := self.amounts_for(kind):
                key = min(amounts.values()), kind.gpus
                needs = [(self.resources.index(name), amount) for name, amount in kind.resources]
                sizes.setdefault(key, _Size(kind.gpus, key[0], [])).kinds.append((weight, needs))
        self._sizes = [sizes[key] for key in sorted(sizes)]

    def _amounts_for(self, request: Request) -> dict[int, int]:
        """Returns what the request would take of each card that suits it, by the card's index."""
        return {d.index: request.amount_of(d.memory) for d in self._devices if d.suits(request)}

    def _measure(self, gaps: tuple[int, ...], free: tuple[int, ...]) -> int:
        """Returns the measure, given what is left of each card, in order, and of `resources`."""
        if not (by_gaps := self._by_gaps(gaps)):
            return 0
        total, by_resources = 0, self._by_resources(tuple(map(_rounded_up, free)))
        for nth, usable, fitting, size in by_gaps:
            weight, fewest, counts = by_resources[nth]
            total += weight * usable
            if fitting <= fewest:
                total += weight * size * fitting
            else:
                for share, most in counts:
                    total += share * size * (most if most < fitting else fitting)
        return total

    def _what_gaps_allow(self, gaps: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
        """Returns, for each size that fits: its place, usable amount, count that fit, amount."""
        found, wide = [], list(gaps[::-1])
        for nth, (cards, each, _) in enumerate(self._sizes):
            while wide and wide[-1] < each:
                wide.pop()
            if not wide:
                break
            places = len(wide) if wide[0] < 2 * each else sum([gap // each for gap in wide])
            if places >= cards:
                found.append((nth, sum(wide) * _USABLE_WEIGHT, places // cards, each * cards))
        return found

    def _what_resources_allow(self, free: tuple[int, ...]) -> list[_Allowed]:
        allowed = []
        for size in self._sizes:
            total, fewest, counts = 0, _PLENTY, []
            for weight, needs in size.kinds:
                most = _PLENTY
                for place, amount in needs:
                    if (fitting := free[place] // amount) < most:
                        most = fitting
                if most > 0:
                    total, fewest = total + weight, most if most < fewest else fewest
                    counts.append((weight, most))
            allowed.append((total, fewest, counts))
        return allowed
