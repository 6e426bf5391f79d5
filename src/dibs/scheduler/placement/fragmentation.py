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

_MOST_KINDS = 48
# Weights are this coarse so that they seldom change, since a change outdates every measure.
_WEIGHT_STEPS = 200
# A job for one whole card always has this weight, so that parts fill shared cards first.
_WHOLE_CARD, _WHOLE_CARD_WEIGHT = Request(gpus=1), _WEIGHT_STEPS // 5
# How much more a usable amount counts than one that could be filled.
_USABLE_WEIGHT = 3
_MOST_REMEMBERED = 20_000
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


class _Kind(NamedTuple):
    weight: int
    cards: int
    each: int  # of a card
    needs: tuple[tuple[int, int], ...]  # other resources, by their place in `resources`


class Usefulness:
    """The measure for one mix of jobs, on nodes with one set of cards. More is better."""

    def __init__(self, mix: JobMix, devices: Sequence[Device]) -> None:
        self.resources = sorted({name for kind, _ in mix for name, _ in kind.resources})
        self._devices = devices
        self.amounts_for = lru_cache(_MOST_REMEMBERED)(self._amounts_for)
        self._kinds = [
            _Kind(
                weight,
                kind.gpus,
                min(amounts.values()),
                tuple((self.resources.index(name), amount) for name, amount in kind.resources),
            )
            for kind, weight in mix
            if (amounts := self.amounts_for(kind))
        ]
        self._by_gaps = lru_cache(_MOST_REMEMBERED)(self._what_gaps_allow)
        self._by_resources = lru_cache(_MOST_REMEMBERED)(self._what_resources_allow)
        self.of = lru_cache(_MOST_REMEMBERED)(self._measure)

    def _amounts_for(self, request: Request) -> dict[int, int]:
        """Returns what the request would take of each card that suits it, by the card's index."""
        return {d.index: request.amount_of(d.memory) for d in self._devices if d.suits(request)}

    def _measure(self, gaps: tuple[int, ...], free: tuple[int, ...]) -> int:
        """Returns the measure, given what is left of each card, in order, and of `resources`."""
        if not any(gaps):
            return 0
        total, allowed = 0, self._by_resources(free)
        for nth, usable, fitting, each in self._by_gaps(gaps):
            if most := allowed[nth]:
                total += usable + each * (most if most < fitting else fitting)
        return total

    def _what_gaps_allow(self, gaps: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
        """Returns, for each kind that fits: its place, usable amount, count that fit, size."""
        found, by_size = [], dict[int, tuple[int, int]]()
        for nth, (weight, cards, each, _) in enumerate(self._kinds):
            if each not in by_size:
                wide = [gap for gap in gaps if gap >= each]
                by_size[each] = sum(wide), sum([gap // each for gap in wide])
            usable, places = by_size[each]
            if fitting := places // cards:
                found.append(
                    (nth, weight * usable * _USABLE_WEIGHT, fitting, weight * each * cards)
                )
        return found

    def _what_resources_allow(self, free: tuple[int, ...]) -> list[int]:
        """Returns how many jobs of each kind the other resources could hold."""
        allowed = []
        for kind in self._kinds:
            most = _PLENTY
            for place, amount in kind.needs:
                if (fitting := free[place] // amount) < most:
                    most = fitting
            allowed.append(most if most > 0 else 0)
        return allowed
