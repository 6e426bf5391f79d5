"""Follows each replica from one survey to the next: overuse, trespass and idleness."""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.backend_messages import AttemptRef, GpuFinding, Holding, Overuse
from dibs.model.node import Device, GpuUse
from dibs.model.units import UNIT, Amount
from dibs.node.gpus.sharing import SharedCard
from dibs.node.gpus.survey import Reading

# Nothing is known of the time between two surveys that are further apart than this.
_LONGEST_GAP_SECONDS = 180.0
# A finding that lasts is told again after this share of its age, and at least this often.
_REPEAT_SHARE, _REPEAT_SECONDS = 0.25, 30.0
# `overdrawn` moves in steps of this many thousandths, since each change makes the scheduler decide.
_STEP = 10
_LEAST_FALL = 3 * _STEP


class _Watched(Struct):
    ref: AttemptRef
    holding: Holding
    idle_gpu_seconds: float
    idle_since: dict[str, float] = {}  # by UUID
    # What the last survey alone saw. A sample is not taken at one instant, so blame takes two.
    overuse: Overuse | None = None
    trespassed: frozenset[str] = frozenset()
    # The outline of its last finding, when that first was so, and when to tell it again.
    told: tuple[object, ...] = ()
    told_first: float = 0.0
    repeat_at: float = math.inf


class GpuWatch:
    """The replicas on this machine, with or without GPUs, and what they do on its cards."""

    def __init__(self) -> None:
        self._replicas: dict[str, _Watched] = {}  # by handle, oldest first
        self._holders: dict[str, dict[str, Holding]] = {}  # by UUID, by handle
        self._leaving: set[str] = set()
        self._surveyed_at = -math.inf
        # Each card's use by its UUID, and by its handle that of each replica that shares one.
        self.use: dict[str, GpuUse] = {}

    @property
    def held(self) -> set[str]:
        return set(self._holders)

    def handles(self) -> list[str]:
        """Returns the replicas' handles, oldest first. Any thread may call it."""
        return list(self._replicas)

    def add(self, ref: AttemptRef, holding: Holding) -> None:
        self._replicas[ref.handle] = _Watched(ref, holding, holding.idle_gpu_seconds)
        for uuid in holding.uuids:
            self._holders.setdefault(uuid, {})[ref.handle] = holding

    def note_leaving(self, handle: str) -> None:
        if handle in self._replicas:
            self._leaving.add(handle)

    def remove(self, handle: str) -> Holding:
        """Forgets a replica, and returns its holding with all of its idle time."""
        if (watched := self._replicas.pop(handle, None)) is None:
            return Holding()
        self._leaving.discard(handle)
        self.use.pop(handle, None)
        for uuid in watched.holding.uuids:
            del self._holders[uuid][handle]
            if not self._holders[uuid]:
                del self._holders[uuid]
                self.use.pop(uuid, None)
        return replace(watched.holding, idle_gpu_seconds=watched.idle_gpu_seconds)

    def promised(self, uuid: str) -> int:
        return sum(holding.amount for holding in self._holders.get(uuid, {}).values())

    def is_shared(self, uuid: str) -> bool:
        return any(holding.part for holding in self._holders.get(uuid, {}).values())

    def card(self, reading: Reading) -> SharedCard:
        """Returns the card with those of its holders that have a part of it."""
        holders = self._holders.get(reading.device.uuid, {})
        sharers = {handle: holding for handle, holding in holders.items() if holding.part}
        # A replica that has ended since the sample was taken is no outsider.
        processes = (
            p for p in reading.sample.processes if not p.owner or p.owner in self._replicas
        )
        sample = replace(reading.sample, processes=tuple(processes))
        return SharedCard(reading.own_memory, sample, sharers)

    def with_overdrawn(self, device: Device, card: SharedCard, published: Device) -> Device:
        """Returns the device with the figures to publish of what is overdrawn, and by whom."""
        before = dict(published.overdrawn_by)
        by_job = {self._replicas[h].ref.job_id: over for h, over in card.overdrawn_by().items()}
        steady = {job: steadied(over, before.get(job, Amount(0))) for job, over in by_job.items()}
        overdrawn = steadied(card.overdrawn(), published.overdrawn)
        return replace(device, overdrawn=overdrawn, overdrawn_by=tuple(sorted(steady.items())))

    def take(self, readings: Sequence[Reading], now: float) -> list[GpuFinding]:
        """Takes in a survey, and returns the findings that are new or due to be told again."""
        gap, self._surveyed_at = now - self._surveyed_at, now
        overuse: dict[str, Overuse] = {}
        trespassed: dict[str, set[str]] = {}
        idle: dict[str, list[str]] = {}
        uses: dict[str, GpuUse] = {}
        for reading in readings:
            uuid, sample = reading.device.uuid, reading.sample
            holders, card = self._holders.get(uuid, {}), self.card(reading)
            uses[uuid] = GpuUse(sample.utilization_percent, sample.memory_used)
            overuse |= card.overuse(self._leaving)
            for process in sample.processes:
                if process.computes and process.owner and process.owner not in holders:
                    trespassed.setdefault(process.owner, set()).add(uuid)
            for handle, holding in holders.items():
                busy = card.utilization_of(handle) if holding.part else sample.busy_percent
                if holding.part:
                    shown = sample.utilization_percent if busy is None else busy
                    uses[handle] = GpuUse(shown, card.held.get(handle))
                if busy == 0:
                    idle.setdefault(handle, []).append(uuid)
        findings = []
        for handle, watched in self._replicas.items():
            if watched.holding.uuids or watched.trespassed or handle in trespassed:
                _count_idleness(watched, idle.get(handle, []), gap, now)
                finding = _confirmed(watched, overuse.get(handle), trespassed.get(handle), now)
                if _is_due(watched, finding, now):
                    findings.append(finding)
        self.use = dict(self._with_idleness(uses, now))
        return findings

    def _with_idleness(
        self, uses: Mapping[str, GpuUse], now: float
    ) -> Iterator[tuple[str, GpuUse]]:
        """Yields each use with its idle time. A card is idle while all of its holders are."""
        for key, use in uses.items():
            if key in self._replicas:
                since = [min(self._replicas[key].idle_since.values(), default=math.inf)]
            else:
                holders = (self._replicas[handle] for handle in self._holders.get(key, ()))
                since = [watched.idle_since.get(key, math.inf) for watched in holders]
            seconds = now - max(since, default=math.inf)
            yield key, replace(use, idle_seconds=round(seconds, 1)) if seconds >= 0 else use


def steadied(overdrawn: Amount, published: Amount) -> Amount:
    """Returns the figure to publish: never too low, and not moved by every small change."""
    rounded = Amount(min(UNIT, -(-overdrawn // _STEP) * _STEP))
    return published if 0 < rounded < published < rounded + _LEAST_FALL else rounded


def _count_idleness(watched: _Watched, idle: list[str], gap: float, now: float) -> None:
    """Adds the time since the last survey for each card that was idle in both."""
    before = watched.idle_since if gap <= _LONGEST_GAP_SECONDS else {}
    watched.idle_since = {uuid: before.get(uuid, now) for uuid in idle}
    if still := sum(uuid in before for uuid in idle):
        watched.idle_gpu_seconds += still * gap * watched.holding.amount / UNIT


def _confirmed(
    watched: _Watched, overuse: Overuse | None, trespassed: set[str] | None, now: float
) -> GpuFinding:
    """Returns what this survey and the last one both saw."""
    before, watched.overuse = watched.overuse, overuse
    if before and overuse:
        overuse = replace(overuse, must_go=overuse.must_go and before.must_go)
    earlier, watched.trespassed = watched.trespassed, frozenset(trespassed or ())
    return GpuFinding(
        ref=watched.ref,
        overuse=before and overuse,
        trespassed=tuple(sorted(earlier & watched.trespassed)),
        idle={uuid: now - since for uuid, since in watched.idle_since.items() if since < now},
        idle_gpu_seconds=watched.idle_gpu_seconds,
    )


def _is_due(watched: _Watched, finding: GpuFinding, now: float) -> bool:
    """Whether to tell the finding now. If so, it notes when to tell it again."""
    must_go = finding.overuse and finding.overuse.must_go
    outline: tuple[object, ...] = (must_go, finding.trespassed, *finding.idle)
    if outline == (None, ()):
        outline = ()
    if outline != watched.told:
        watched.told, watched.told_first = outline, now
    elif now < watched.repeat_at:
        return False
    pause = min((now - watched.told_first) * _REPEAT_SHARE, _REPEAT_SECONDS)
    watched.repeat_at = now + pause if outline else math.inf
    return True
