"""All the machines, indexed so that the best fit is found first."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from msgspec.structs import replace

from dibs.model.node import Device, Node
from dibs.model.queue import Affinity, Amounts
from dibs.model.resources import CPU, MEMORY, Request
from dibs.model.settings import Settings
from dibs.model.units import UNIT, Amount
from dibs.scheduler.placement.gpu_choice import GpuKind, suitable_gpus
from dibs.scheduler.placement.loss_index import LossIndex
from dibs.scheduler.placement.machine import Machine, NodeAllocation
from dibs.scheduler.placement.packing import Packing

_MOST_RANKINGS = 16
_MOST_REQUESTS_REMEMBERED = 10_000


# A machine's sort key, which ends with its name.
_Entry = tuple[Any, ...]


class _Ranking:
    """Machines sorted by a key. It re-sorts on read, since most changes are undone before then."""

    def __init__(
        self, key: Callable[[Machine], _Entry | None], machines: Iterable[Machine]
    ) -> None:
        self._key = key
        self._sorted: list[_Entry] = []
        self._entries: dict[Machine, _Entry | None] = {}
        self.changed = set(machines)

    def forget(self, machine: Machine) -> None:
        self.changed.discard(machine)
        if entry := self._entries.pop(machine, None):
            del self._sorted[bisect_left(self._sorted, entry)]

    def entries(self) -> list[_Entry]:
        """Returns the sorted keys. A machine whose key is None is left out."""
        while self.changed:
            machine = self.changed.pop()
            if (entry := self._key(machine)) != (before := self._entries.get(machine)):
                if before:
                    del self._sorted[bisect_left(self._sorted, before)]
                if entry:
                    insort(self._sorted, entry)
                self._entries[machine] = entry
        return self._sorted


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.machines: dict[str, Machine] = {}
        self.single_use: set[str] = set()  # the machines that take one job, and then no more
        self._numbers = count()
        self._by_tightness = _Ranking(_tightness, ())
        self._by_readiness: dict[Request, _Ranking] = {}
        self.packing = Packing()
        self._by_loss = LossIndex()
        self.hardware_changes = 0
        self._largest_gap: int | None = None
        self._emptiest: Machine | None = None  # when that was last worked out
        self._amounts: dict[Request, tuple[Amount, Amount]] = {}
        self._candidates: dict[tuple[Request, Affinity | None], list[dict[str, Machine]]] = {}
        self._feasible: dict[Request, dict[str, Machine]] = {}
        self._kinds: dict[Request | None, list[GpuKind]] = {}

    def set_node(self, node: Node) -> None:
        if machine := self.machines.get(node.name):
            before = machine.cards.kinds
            machine.update(node, self.settings)
            self.hardware_changes += machine.cards.kinds != before
        else:
            machine = Machine(node, self.settings, next(self._numbers), self.packing)
            self.machines[node.name] = machine
            self.hardware_changes += 1
        (self.single_use.add if node.single_use else self.single_use.discard)(node.name)
        self._changed(machine)
        self._forget_requests()

    def remove_node(self, name: str) -> None:
        machine = self.machines.pop(name)
        self.single_use.discard(name)
        for ranking in (self._by_tightness, *self._by_readiness.values()):
            ranking.forget(machine)
        self._by_loss.remove(machine)
        self._largest_gap = self._emptiest = None
        self.hardware_changes += 1
        self._forget_requests()

    def set_settings(self, settings: Settings) -> None:
        if settings == self.settings:
            return
        self.settings = settings
        for machine in self.machines.values():
            machine.update(machine.node, settings)
            self._changed(machine)

    def add_job(self, name: str, job_id: str, held: NodeAllocation) -> None:
        (machine := self.machines[name]).add_job(job_id, held)
        self._changed(machine)

    def remove_job(self, name: str, job_id: str) -> None:
        (machine := self.machines[name]).remove_job(job_id)
        self._changed(machine)

    def follow_census(self) -> None:
        """Packs for the jobs that are known now."""
        if self.packing.follow_census():
            self._by_loss.forget_orders()

    def totals(self) -> tuple[Amounts, list[Device]]:
        """Returns what queues can share: the amounts of all but GPUs, and the GPUs that work.

        Of a closed node, that is only what its jobs still hold.
        """
        amounts: defaultdict[str, int] = defaultdict(int)
        devices = []
        for machine in self.machines.values():
            node, held = machine.node, machine.cards.holders
            for name, amount in node.resources.items():
                amounts[name] += amount - machine.free(name) if node.closed else amount
            devices += [d for d in node.devices if d.uuid in held or (d.usable and not node.closed)]
        return amounts, devices

    def feasible(self, request: Request) -> dict[str, Machine]:
        """Returns the machines that could hold a replica for some queue, closed ones too."""
        if request not in self._feasible:
            if len(self._feasible) + len(self._candidates) > _MOST_REQUESTS_REMEMBERED:
                self._forget_requests()
            if barred := request.off_limits:  # these tell apart machines with equal hardware
                machines = self.feasible(replace(request, off_limits=frozenset())).items()
                left = {
                    n: m
                    for n, m in machines
                    if n not in barred and (barred.isdisjoint(m.devices) or m.capacity(request, 1))
                }
                return self._feasible.setdefault(request, left)
            fitting = {m.hardware for m in _samples(self.machines) if m.capacity(request, 1)}
            self._feasible[request] = {
                name: machine
                for name, machine in self.machines.items()
                if machine.hardware in fitting and machine.accepts(request)
            }
        return self._feasible[request]

    def candidates(self, request: Request, affinity: Affinity | None) -> list[dict[str, Machine]]:
        """Returns widening sets of machines that could hold a replica, closed ones too.

        The first has only the most preferred machines, and the last has them all.
        """
        if (found := self._candidates.get((request, affinity))) is None:
            rules = affinity or Affinity()
            feasible = [m for m in self.feasible(request).values() if rules.allows(m.group)]
            if request.gpus and any(machine.has_slices for machine in feasible):
                # A job that a whole card would suit waits for one, rather than take a MIG slice.
                whole = [machine for machine in feasible if machine.has_whole_card_for(request)]
                if any(not machine.node.closed for machine in whole):
                    feasible = whole
            # A worker that has room comes before the server's own machine.
            near = request.preferred_node
            preference = {
                m: (m.name == near, rules.preference(m.group), not m.node.local) for m in feasible
            }
            found = self._candidates[request, affinity] = [
                {m.name: m for m in feasible if preference[m] >= level}
                for level in sorted(set(preference.values()) or {(False, 0, False)}, reverse=True)
            ]
        return found

    def kinds(self, request: Request | None) -> list[GpuKind]:
        """Returns the kinds of GPU that the request could be given; for None, all kinds."""
        if request not in self._kinds:
            anywhere = request and replace(request, off_limits=frozenset())
            machines = self.feasible(anywhere) if anywhere else self.machines
            self._kinds[request] = kinds_on(machines, request)
        return self._kinds[request]

    def could_ever_hold(self, request: Request, replicas: int, affinity: Affinity | None) -> bool:
        machines = self.candidates(request, affinity)[-1].values()
        if replicas <= len(machines):
            return True
        return sum(machine.capacity(request, replicas) for machine in machines) >= replicas

    def amounts(self, request: Request) -> tuple[Amount, Amount]:
        """Returns the least and the most that the request would take of a card that suits it."""
        if not request.gpu_share:
            return request.least_part, request.least_part
        if request not in self._amounts:
            devices = (d for machine in _samples(self.machines) for d in machine.node.devices)
            found = {request.amount_of(d.memory) for d in devices if d.suits(request)} or {UNIT}
            self._amounts[request] = min(found), max(found)
        return self._amounts[request]

    def has_gap(self, wanted: int) -> bool:
        """Whether any one machine has that amount of GPUs free: whole cards, or a part of one."""
        if self._largest_gap is None:
            # While the machine that was emptiest has enough, the order need not be renewed.
            if (last := self._emptiest) and last.cards.largest_gap >= wanted and last.takes_jobs:
                return True
            entries = self._by_tightness.entries()
            self._largest_gap = entries[-1][0] if entries else 0
            self._emptiest = self.machines[entries[-1][-1]] if entries else None
        return self._largest_gap >= wanted

    def has_gaps_for(self, request: Request, replicas: int) -> bool:
        """Whether enough of GPUs, of whatever kind, may be free for that many replicas."""
        each = request.gpus * self.amounts(request)[0]
        if replicas == 1 or request.shares_gpu:
            return self.has_gap(each)
        for entry in reversed(self._by_tightness.entries()):
            if entry[0] < each or replicas <= 0:
                break
            replicas -= entry[0] // each
        return replicas <= 0

    def tightest_first(self, request: Request, among: dict[str, Machine]) -> Iterator[Machine]:
        """Yields machines with enough free GPUs, fullest first, so that whole nodes stay free."""
        entries, least = self._by_tightness.entries(), request.gpus * self.amounts(request)[0]
        for nth in range(bisect_left(entries, (least,)), len(entries)):
            if machine := among.get(entries[nth][-1]):
                yield machine

    def best_first(self, request: Request, among: dict[str, Machine]) -> Iterable[Machine]:
        """Gives the machines that may have room for a replica, in the order of choice.

        That is the fullest first or, once jobs share cards, the one that it spoils least. Those
        that would give it poorly linked cards come later, and those with a suspect card last.
        """
        return among.values() if len(among) == 1 else self._ranked(request, among)

    def _ranked(self, request: Request, among: dict[str, Machine]) -> Iterator[Machine]:
        order = self._least_loss_first if self.packing.mix else self.tightest_first
        poorly_linked, suspect = [], []
        for machine in order(request, among):
            if machine.node.suspect_gpus and machine.needs_suspect_gpu(request):
                suspect.append(machine)
            elif machine.topology and machine.splits_links(request):
                poorly_linked.append(machine)
            else:
                yield machine
        yield from poorly_linked
        yield from suspect

    def _least_loss_first(self, request: Request, among: dict[str, Machine]) -> Iterator[Machine]:
        return (m for m in self._by_loss.least_first(request) if m.name in among and m.takes_jobs)

    def soonest_first(self, request: Request, among: dict[str, Machine]) -> Iterator[Machine]:
        """Yields the machines that will ever have room for the request, soonest first."""
        if request.authors:  # one ranking serves all users
            request = replace(request, authors=frozenset())

        def by_readiness(machine: Machine) -> _Entry | None:
            ready = machine.readiness(request)
            return ready and (*ready, -machine.free(CPU), machine.number, machine.name)

        if request not in self._by_readiness:
            if len(self._by_readiness) == _MOST_RANKINGS:
                del self._by_readiness[next(iter(self._by_readiness))]
            self._by_readiness[request] = _Ranking(by_readiness, self.machines.values())
        entries = self._by_readiness[request].entries()
        return (among[entry[-1]] for entry in entries if entry[-1] in among)

    def _forget_requests(self) -> None:
        self._feasible.clear()
        self._candidates.clear()
        self._kinds.clear()
        self._amounts.clear()

    def _changed(self, machine: Machine) -> None:
        self._largest_gap = None
        self._by_tightness.changed.add(machine)
        self._by_loss.note_change(machine)
        for ranking in self._by_readiness.values():
            ranking.changed.add(machine)


def kinds_on(machines: dict[str, Machine], request: Request | None) -> list[GpuKind]:
    """Returns the kinds of GPU that these machines would give the request; for None, all."""
    devices: list[Device] = []
    if request and request.off_limits:  # a sample stands for machines that have other UUIDs
        request = replace(request, off_limits=frozenset())
    for machine in _samples(machines):
        own = machine.node.devices
        devices += suitable_gpus(machine.offered(own, request), request) if request else own
    return sorted({(device.vendor, device.name) for device in devices})


def _samples(machines: dict[str, Machine]) -> Iterable[Machine]:
    """Returns one machine for each kind of hardware."""
    return {machine.hardware: machine for machine in machines.values()}.values()


def _tightness(machine: Machine) -> _Entry | None:
    if not machine.takes_jobs:
        return None
    free = machine.cards.largest_gap, machine.free(CPU), machine.free(MEMORY)
    return *free, machine.number, machine.name
