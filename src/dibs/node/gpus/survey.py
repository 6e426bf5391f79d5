"""Joins what the sources find into the GPUs that this server manages, and who else is on them."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import psutil
from msgspec.structs import replace

from dibs.home import VISIBILITY_VARIABLES
from dibs.model.node import Device
from dibs.model.resources import AMD
from dibs.model.text import printable, quote
from dibs.node.gpus.amd import AmdGpus
from dibs.node.gpus.nvidia import NvidiaGpus
from dibs.node.gpus.simulated import SimulatedGpus
from dibs.node.gpus.source import GpuSource, Sample
from dibs.node.keeper.gpu_locks import is_locked, lock_path

_DISCOVER_EVERY_SAMPLES = 12


class Survey:
    """Blocking. `environ` is the server's, whose CUDA_VISIBLE_DEVICES narrows what it manages."""

    def __init__(
        self,
        sources: Sequence[GpuSource],
        environ: Mapping[str, str],
        ignored_processes: Collection[str] = (),
    ) -> None:
        self._sources, self._environ, self._ignored = sources, environ, ignored_processes
        self._managed: list[tuple[GpuSource, list[Device]]] = []
        self._discovered_at = float("-inf")
        self._unwell = False
        self.note: str | None = None

    @property
    def interval(self) -> float:
        found = [source.sample_every_seconds for source, devices in self._managed if devices]
        return min(found, default=60.0)

    def take(self) -> list[tuple[Device, Sample]]:
        """Every managed device, with `outsider` naming whoever is on it, ours or not."""
        age = time.monotonic() - self._discovered_at
        if self._unwell or age > self.interval * _DISCOVER_EVERY_SAMPLES:
            self._discover()
        found = self._sample()
        if not self._unwell and any(device.fault for device, _ in found):
            # A card that has just dropped out changes how CUDA numbers the others.
            self._discover()
            found = self._sample()
        self._unwell = any(device.fault for device, _ in found)
        return sorted(found, key=lambda pair: pair[0].index)

    def _sample(self) -> list[tuple[Device, Sample]]:
        found = []
        for source, devices in self._managed:
            working = [device.uuid for device in devices if not device.fault]
            samples = source.sample(working) if working else {}
            for device in devices:
                sample = samples.get(device.uuid, Sample())
                fault, user = device.fault or sample.fault, self._user(device, sample)
                found.append((replace(device, fault=fault, outsider=user), sample))
        return found

    def _discover(self) -> None:
        self._discovered_at = time.monotonic()
        self._managed, first_index = [], 0
        notes: list[str] = []
        silent: list[str] = []
        for source in self._sources:
            discovery = source.discover()
            if discovery.note:
                (notes if discovery.devices else silent).append(discovery.note)
            visible = self._visible(discovery.devices, notes)
            renumbered = [replace(d, index=d.index + first_index) for d in visible]
            self._managed.append((source, renumbered))
            first_index += max((device.index + 1 for device in discovery.devices), default=0)
        # A missing NVIDIA driver is no news on a machine that has AMD cards.
        self.note = "; ".join(notes if first_index else silent) or None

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

    def _user(self, device: Device, sample: Sample) -> str | None:
        for pid in sample.pids:
            name = "unknown"
            with suppress(psutil.Error):
                name = psutil.Process(pid).name()
            if name not in self._ignored:
                return f"process {pid} ({printable(name)})"
        if not (device.simulated or device.fault) and is_locked(lock_path(device.uuid)):
            return "another dibs queue"
        return None


def select_visible(devices: Sequence[Device], listed: str) -> list[Device]:
    """As CUDA reads it: indices or the starts of UUIDs, up to the first that names nothing."""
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
    return [SimulatedGpus(simulated, machine)] if simulated else [NvidiaGpus(), AmdGpus()]
