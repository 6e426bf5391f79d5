"""Chooses victims card by card, on a machine whose cards are shared.

Taken by rank alone, small victims on different cards would use up what their queue borrows, and
free no card.
"""

from collections.abc import Callable
from typing import NamedTuple

from dibs.model.node import Device
from dibs.model.resources import Request
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.placement.gpu_choice import GpuQuota, choose_gpus, suitable_gpus
from dibs.scheduler.placement.machine import Machine


class CardClearing(NamedTuple):
    allocations: Allocations
    machine: Machine
    request: Request
    may_take: Callable[[Allocation], bool]  # asked before each removal
    rank: Callable[[Allocation], tuple[float, ...]]

    def remove_victims(self, gpu_quota: GpuQuota | None) -> list[Allocation]:
        """Clears the cheapest cards until enough have room, or no more can be cleared.

        Returns the victims, which it has taken out of the allocations.
        """
        machine, request, removed = self.machine, self.request, list[Allocation]()
        cards = suitable_gpus(machine.offered(machine.cards.usable, request), request)
        if gpu_quota:
            cards = [d for d in cards if gpu_quota.covers(d, request.amount_of(d.memory))]
        while (
            choose_gpus(machine.open_to(request), request, gpu_quota and gpu_quota.copy()) is None
        ):
            if not (choices := list(filter(None, map(self._victims_on, cards)))):
                break
            cheapest = min(choices, key=lambda some: (max(map(self.rank, some)), len(some)))
            self.allocations.swap(cheapest, ())
            removed += cheapest
        return removed

    def _victims_on(self, card: Device) -> list[Allocation]:
        """Returns victims that make room on one card; none if it has room, or cannot get any."""
        held, by_job = dict(self.machine.cards.holders.get(card.uuid, {})), self.allocations.by_job
        takeable = [by_job[job_id] for job_id in held if self.may_take(by_job[job_id])]
        staying = sum(held.values()) - sum(held[victim.job.id] for victim in takeable)
        if not takeable or staying + self.request.amount_of(card.memory) > UNIT:
            return []
        by_rank = sorted(takeable, key=self.rank)
        # The last victim may hold more than its queue still borrows, so the largest should be last.
        smallest_first = sorted(by_rank, key=lambda victim: held[victim.job.id])
        return self._take_in_order(card, by_rank) or self._take_in_order(card, smallest_first)

    def _take_in_order(self, card: Device, holders: list[Allocation]) -> list[Allocation]:
        taken, cards = [], self.machine.cards
        for holder in holders:
            if not cards.has_room(card, self.request) and self.may_take(holder):
                self.allocations.remove(holder)
                taken.append(holder)
        cleared = cards.has_room(card, self.request)
        self.allocations.swap((), taken)
        return taken if cleared else []
