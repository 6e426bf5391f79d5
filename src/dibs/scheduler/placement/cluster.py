"""All the machines, indexed so that the tightest fit is found first."""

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
from dibs.scheduler.placement.gpu_choice import GpuKind, suitable_gpus
from dibs.scheduler.placement.machine import Machine, NodeAllocation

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
        self._numbers = count()
        self._by_tightness = _Ranking(_tightness, ())
        self._by_readiness: dict[Request, _Ranking] = {}
        self._most_free_gpus: int | None = None
        self._candidates: dict[tuple[Request, Affinity | None], list[dict[str, Machine]]] = {}
        self._feasible: dict[Request, dict[str, Machine]] = {}
        self._kinds: dict[Request | None, list[GpuKind]] = {}

    def set_node(self, node: Node) -> None:
        if machine := self.machines.get(node.name):
            machine.update(node, self.settings)
        else:
            machine = self.machines[node.name] = Machine(node, self.settings, next(self._numbers))
        self._changed(machine)
        self._forget_requests()

    def remove_node(self, name: str) -> None:
        machine = self.machines.pop(name)
        for ranking in (self._by_tightness, *self._by_readiness.values()):
            ranking.forget(machine)
        self._most_free_gpus = None
        self._forget_requests()

    def set_settings(self, settings: Settings) -> None:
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

    def totals(self) -> tuple[Amounts, list[Device]]:
        """Returns what queues can share: the amounts of all but GPUs, and the GPUs that work.

        Of a closed node, that is only what its jobs still hold.
        """
        amounts: defaultdict[str, int] = defaultdict(int)
        devices = []
        for machine in self.machines.values():
            node, held = machine.node, machine.holders
            for name, amount in node.resources.items():
                amounts[name] += amount - machine.free(name) if node.closed else amount
            devices += [d for d in node.devices if d.uuid in held or (d.usable and not node.closed)]
        return amounts, devices

    def feasible(self, request: Request) -> dict[str, Machine]:
        """Returns the machines that could hold a replica for some queue, closed ones too."""
        if request not in self._feasible:
            if len(self._feasible) + len(self._candidates) > _MOST_REQUESTS_REMEMBERED:
                self._forget_requests()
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
            machines = self.feasible(request) if request else self.machines
            self._kinds[request] = kinds_on(machines, request)
        return self._kinds[request]

    def could_ever_hold(self, request: Request, replicas: int, affinity: Affinity | None) -> bool:
        machines = self.candidates(request, affinity)[-1].values()
        if replicas <= len(machines):
            return True
        return sum(machine.capacity(request, replicas) for machine in machines) >= replicas

    def has_free_gpus(self, wanted: int) -> bool:
        """Whether any one machine has that many GPUs free."""
        if self._most_free_gpus is None:
            entries = self._by_tightness.entries()
            self._most_free_gpus = entries[-1][0] if entries else 0
        return self._most_free_gpus >= wanted

    def has_free_gpus_for(self, replicas: int, each: int) -> bool:
        """Whether enough GPUs, of whatever kind, are free for replicas of `each` GPUs."""
        for entry in reversed(self._by_tightness.entries()):
            if entry[0] < each or replicas <= 0:
                break
            replicas -= entry[0] // each
        return replicas <= 0

    def tightest_first(self, request: Request, among: dict[str, Machine]) -> Iterator[Machine]:
        """Yields machines with enough free GPUs, fullest first, so that whole nodes stay free.

        Those where the request would get a GPU that jobs keep failing on come last.
        """
        entries, last = self._by_tightness.entries(), []
        for nth in range(bisect_left(entries, (request.gpus,)), len(entries)):
            if machine := among.get(entries[nth][-1]):
                if machine.node.suspect_gpus and machine.needs_suspect_gpu(request):
                    last.append(machine)
                else:
                    yield machine
        yield from last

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

    def _changed(self, machine: Machine) -> None:
        self._most_free_gpus = None
        self._by_tightness.changed.add(machine)
        for ranking in self._by_readiness.values():
            ranking.changed.add(machine)


def kinds_on(machines: dict[str, Machine], request: Request | None) -> list[GpuKind]:
    """Returns the kinds of GPU that these machines would give the request; for None, all."""
    devices: list[Device] = []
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
    free = len(machine.free_devices), machine.free(CPU), machine.free(MEMORY)
    return *free, machine.number, machine.name
