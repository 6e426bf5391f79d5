"""Lists the GPUs that this server manages, from all sources, and who is using each."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from dibs.home import VISIBILITY_VARIABLES
from dibs.model.node import Device
from dibs.model.resources import AMD
from dibs.model.text import printable, quote
from dibs.model.units import format_size
from dibs.node.gpus.amd import AmdGpus
from dibs.node.gpus.owners import owner_of
from dibs.node.gpus.simulated import SimulatedGpus
from dibs.node.gpus.source import GpuProcess, GpuSource, Sample
from dibs.node.keeper.gpu_locks import is_locked, lock_path

_SECONDS_WITHOUT_GPUS = 60.0
# The name of a process that cannot be seen from here, as one in another container.
_UNKNOWN = "unknown"
# The MPS server has a context on every card, even with no clients. Linux cuts its name to this.
_MPS_SERVER = "nvidia-cuda-mps"
# A free card may have this much in use: the driver's own, or a desktop that it does not list.
_SLACK_BYTES, _SLACK_SHARE = 2 * 2**30, 0.05
_MOST_DESKTOP_SHARE = 0.25


class Occupant(NamedTuple):
    description: str
    visible: bool  # an invisible one may be an ended job's memory, not yet freed


class Reading(NamedTuple):
    device: Device  # its `outsider` names whoever is on it, ours or not
    sample: Sample
    outsider_unseen: bool  # no live process can be found for the outsider

    @property
    def own_memory(self) -> int | None:
        return _own_memory(self.device)


# Gives the handle of each replica on the machine, by the process id of its keeper.
Keepers = Callable[[], Mapping[int, str]]


class Survey:
    """Reads the GPUs, and blocks meanwhile. CUDA_VISIBLE_DEVICES in `environ` narrows the set."""

    def __init__(
        self,
        sources: Sequence[GpuSource],
        environ: Mapping[str, str],
        ignored_processes: Collection[str] = (),
    ) -> None:
        self._sources, self._environ, self._ignored = sources, environ, ignored_processes
        self.note: str | None = None
        self.interval = _SECONDS_WITHOUT_GPUS

    def take(self, granted: Collection[str] = (), keepers: Keepers = dict) -> list[Reading]:
        """Reads every managed device. `granted` has those that jobs hold, or are about to."""
        readings: list[Reading] = []
        notes: list[str] = []
        silent: list[str] = []
        intervals, first_index = [], 0
        for source in self._sources:
            busy = set(granted)
            try:
                discovery = source.discover()
                visible = self._visible(discovery.devices, notes)
                found = self._read(source, visible, first_index, keepers)
                busy.update(r.device.uuid for r in found if r.device.outsider)
            finally:
                source.release(busy)
            readings += found
            if discovery.note:
                (notes if discovery.devices else silent).append(discovery.note)
            if found:
                intervals.append(source.sample_every_seconds)
            first_index += max((device.index + 1 for device in discovery.devices), default=0)
        # A missing NVIDIA driver is no news on a machine that has AMD cards.
        self.note = "; ".join(notes if first_index else silent) or None
        self.interval = min(intervals, default=_SECONDS_WITHOUT_GPUS)
        return readings

    def occupant_in(self, sample: Sample, memory: int | None) -> Occupant | None:
        return find_occupant(sample, memory, self._ignored)

    def _read(
        self, source: GpuSource, devices: Sequence[Device], offset: int, keepers: Keepers
    ) -> list[Reading]:
        working = [device.uuid for device in devices if not device.fault]
        samples = source.sample(working) if working else {}
        pids = {process.pid for sample in samples.values() for process in sample.processes}
        if pids and not source.has_foreign_pids(pids):
            # Asked after sampling, so that a keeper's next job is not given its last one's process.
            owners = keepers()
            samples = {uuid: _identified(sample, owners) for uuid, sample in samples.items()}
        readings = []
        for device in devices:
            sample = samples.get(device.uuid, Sample())
            occupant = self._occupant(device, sample)
            seen = replace(
                device,
                index=device.index + offset,
                fault=device.fault or sample.fault,
                outsider=occupant.description if occupant else None,
            )
            readings.append(Reading(seen, sample, bool(occupant and not occupant.visible)))
        return readings

    def _visible(self, devices: Sequence[Device], notes: list[str]) -> Sequence[Device]:
        amd = all(device.vendor == AMD for device in devices)
        names = VISIBILITY_VARIABLES if amd else ["CUDA_VISIBLE_DEVICES"]
        name = next((name for name in names if name in self._environ), None)
        if name is None or not devices:
            return devices
        visible = select_visible(devices, self._environ[name])
        if len(visible) < len(devices):
            notes.append(
                f"the server started under {name}={quote(self._environ[name])}, which leaves it "
                f"{len(visible)} of {len(devices)}"
            )
        return visible

    def _occupant(self, device: Device, sample: Sample) -> Occupant | None:
        if occupant := self.occupant_in(sample, _own_memory(device)):
            return occupant
        if not (device.simulated or device.fault) and is_locked(lock_path(device.uuid)):
            return Occupant("another dibs queue", visible=True)
        return None


def _own_memory(device: Device) -> int | None:
    """Returns a device's memory, unless it is a slice such as 1c.3g.20gb, which shares that."""
    return None if re.search(r"MIG [0-9]+c\.", device.name) else device.memory


def _identified(sample: Sample, keepers: Mapping[int, str]) -> Sample:
    """Returns the sample with the name and the owner of each process."""
    processes = []
    for process in sample.processes:
        name = _name_of(process.pid)
        # An MPS server works for all of its clients, even if one job started it.
        is_own = name and not name.startswith(_MPS_SERVER)
        owner = owner_of(process.pid, keepers) if is_own else None
        processes.append(replace(process, name=name, owner=owner))
    return replace(sample, processes=tuple(processes))


def select_visible(devices: Sequence[Device], listed: str) -> list[Device]:
    """Selects as CUDA does: by indices or UUID prefixes, up to the first that names no device."""
    chosen: dict[str, Device] = {}
    for word in (word.strip().lower() for word in listed.split(",")):
        if word.isdigit():
            named = [d for d in devices if word == _number_of(d)]
        else:
            named = [d for d in devices if word and d.uuid.lower().startswith(word)]
        if len(named) != 1:
            break
        chosen[named[0].uuid] = named[0]
    return sorted(chosen.values(), key=lambda device: device.index)


def _number_of(device: Device) -> str:
    return device.visible_as if device.vendor == AMD else str(device.index)


def sources_for(simulated: str | None, machine: str = "") -> list[GpuSource]:
    if simulated:
        return [SimulatedGpus(simulated, machine)]
    # Imported late, since NVML's bindings take 2 MiB.
    from dibs.node.gpus.nvidia import NvidiaGpus

    return [NvidiaGpus(), AmdGpus()]


def find_occupant(sample: Sample, memory: int | None, ignored: Collection[str]) -> Occupant | None:
    """Returns whoever computes on the GPU, or else holds much of its `memory`."""
    counted: list[tuple[GpuProcess, str]] = []
    excused: list[int | None] = []
    for process in sample.processes:
        name = process.name or _UNKNOWN
        if name in ignored:
            excused.append(process.memory)
        elif not name.startswith(_MPS_SERVER):
            counted.append((process, name))
    for process, name in counted:
        if process.computes:
            return _named(process, name)
    if not (memory and sample.memory_used) or None in excused:
        return None
    drawn = sum(process.memory or 0 for process, _ in counted)
    unexplained = sample.memory_used - sum(filter(None, excused)) - drawn
    if drawn > max(_SLACK_BYTES, memory * _MOST_DESKTOP_SHARE):
        return _named(*max(counted, key=lambda pair: pair[0].memory or 0))
    if unexplained > max(_SLACK_BYTES, memory * _SLACK_SHARE) and _UNKNOWN not in ignored:
        return Occupant(f"an unseen process that holds {format_size(unexplained)}", visible=False)
    return None


def _named(process: GpuProcess, name: str) -> Occupant:
    return Occupant(f"process {process.pid} ({printable(name)})", visible=name != _UNKNOWN)


def _name_of(pid: int) -> str | None:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return None
