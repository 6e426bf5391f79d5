"""What one sample says of a shared card: who holds how much, who is busy, and who must go."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from dibs.model.backend_messages import Holding, Overuse
from dibs.model.units import UNIT, Amount
from dibs.node.gpus.source import GpuProcess, Sample

# Memory that is no job's, such as a desktop's, keeps no part from being granted up to this much.
_SLACK_BYTES, _SLACK_SHARE = 512 * 2**20, 0.03
# A framework's own limit leaves out CUDA's context, so this much too much stops no job.
_CONTEXT_BYTES, _CONTEXT_SHARE = 768 * 2**20, 0.1


class SharedCard:
    """One sample of a card, with the replicas that have parts of it, by handle. It may have none.

    A replica is measured only if the driver names its processes and says what each holds.
    """

    def __init__(self, memory: int | None, sample: Sample, sharers: Mapping[str, Holding]) -> None:
        self._memory, self._sample, self._sharers = memory, sample, sharers
        self._own: dict[str, list[GpuProcess]] = {}
        self._others: list[GpuProcess] = []
        for process in sample.processes:
            if process.owner and process.owner in sharers:
                self._own.setdefault(process.owner, []).append(process)
            else:
                self._others.append(process)
        self.held = {  # bytes
            handle: _memory_of(processes)
            for handle, processes in self._own.items()
            if all(process.memory is not None for process in processes)
        }
        self._promised = {handle: each.memory_on(memory) for handle, each in sharers.items()}
        self._bookings = [handle for handle, each in sharers.items() if each.booking]

    def without_sharers(self) -> Sample:
        """Returns the sample less all that is, or may be, the sharers'."""
        # A booking's programs are started by hand, so any process that is no job's may be one.
        if self._bookings:
            return Sample(tuple(process for process in self._others if process.owner))
        if not self.held or len(self.held) < len(self._own):
            return Sample(tuple(process for process in self._others if process.name))
        used = self._sample.memory_used
        rest = used and used - sum(self.held.values())
        return replace(self._sample, processes=tuple(self._others), memory_used=rest)

    def overdrawn(self) -> Amount:
        """Returns how much of the card is in use beyond the parts that are promised."""
        if not self._memory:
            return Amount(0)
        named = _memory_of([process for process in self._others if process.name])
        unnamed = (self._sample.memory_used or 0) - sum(self.held.values()) - named
        # Where the driver names no job's processes, any job may hold the memory that is in use.
        unmeasured = (self._own if self.held else self._sharers).keys() - self.held.keys()
        stray = named + max(0, unnamed - self._promised_to(unmeasured - {*self._bookings}))
        stray -= self._promised_to(self._bookings)
        if stray <= max(_SLACK_BYTES, self._memory * _SLACK_SHARE):
            stray = 0
        return _part_of(self._memory, stray + sum(self._excess().values()))

    def overdrawn_by(self) -> dict[str, Amount]:
        """Returns how much of the card each replica that is over its part holds beyond that."""
        memory = self._memory
        return {h: _part_of(memory, over) for h, over in self._excess().items()} if memory else {}

    def overuse(self, leaving: Collection[str]) -> dict[str, Overuse]:
        """Returns the replicas that are over their parts. `leaving` are being stopped already.

        Those furthest over must go, until the card has room for the part of each that stays. Only
        the sharers' own memory counts, so nobody goes for what an outsider holds.
        """
        if not self._memory:
            return {}
        excess = {handle: over for handle, over in self._excess().items() if handle not in leaving}
        staying = self._sharers.keys() - leaving
        lacking = self._promised_to(staying) + sum(excess.values()) - self._memory
        found = {}
        for handle in sorted(excess, key=excess.__getitem__, reverse=True):
            held, promised = self.held[handle], self._promised[handle]
            allowed = min(_CONTEXT_BYTES, promised * _CONTEXT_SHARE)
            found[handle] = Overuse(held, promised, lacking > 0 and excess[handle] > allowed)
            if found[handle].must_go:
                lacking -= held
        by_hand = _memory_of([p for p in self._others if p.name and p.computes and not p.owner])
        if by_hand > (booked := self._promised_to(self._bookings)):
            found |= dict.fromkeys(self._bookings, Overuse(by_hand, booked))
        return found

    def utilization_of(self, handle: str) -> int | None:
        """Returns how busy one replica keeps the card, in percent, if that can be told."""
        whole, activity = self._sample.busy_percent, self._sample.activity or {}
        if own := sum(activity.get(process.pid, 0) for process in self._own.get(handle, ())):
            return min(100, own)
        if not whole:
            return whole
        # The work is surely the neighbours' only if the driver gives all of it to their processes.
        # That of an MPS server's clients, or of a container that a job started, it does not.
        sharers_pids = {process.pid for each in self._own.values() for process in each}
        if activity and activity.keys() <= sharers_pids:
            return None if any(process.computes for process in self._others) else 0
        return whole if len(self._sharers) == 1 else None

    def _excess(self) -> dict[str, int]:
        over = {handle: held - self._promised[handle] for handle, held in self.held.items()}
        return {handle: size for handle, size in over.items() if size > 0}

    def _promised_to(self, handles: Collection[str]) -> int:
        return sum(self._promised[handle] for handle in handles)


def _part_of(card_memory: int, size: int) -> Amount:
    return Amount(min(UNIT, -(-size * UNIT // card_memory)))


def _memory_of(processes: list[GpuProcess]) -> int:
    return sum(process.memory or 0 for process in processes)
