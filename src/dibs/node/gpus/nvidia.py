"""NVIDIA cards and their MIG slices, through NVML."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace

from dibs.model.node import Device
from dibs.node.gpus.source import Discovery, Sample

# The device works, but does not offer this figure, or not to us.
_NOT_OFFERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)


class _Card(NamedTuple):
    bus: tuple[int, ...] | None
    devices: list[Device]  # the card itself, or its slices


class NvidiaGpus:
    sample_every_seconds = 5.0

    def __init__(self) -> None:
        self._initialised = False
        self._handles: dict[str, Any] = {}
        # By NVML's own index, so that a card keeps its identity when it stops answering.
        self._last_seen: dict[int, _Card] = {}

    def discover(self) -> Discovery:
        try:
            if not self._initialised:
                pynvml.nvmlInit()
                self._initialised = True
            total = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            known = [_broken(card, error) for card in self._last_seen.values()]
            return Discovery(_number(known), f"no NVIDIA driver: {error}")
        cards = [self._read_or_recall(position) for position in range(total)]
        empty = sum(not card.devices for card in cards)
        if empty:
            return Discovery(_number(cards), f"MIG is on for {empty} of its cards, with no slices")
        return Discovery(_number(cards), None if cards else "the NVIDIA driver sees no GPUs")

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]:
        return {uuid: _sample(self._handles[uuid]) for uuid in uuids if uuid in self._handles}

    def _read_or_recall(self, position: int) -> _Card:
        try:
            self._last_seen[position] = card = self._read_card(position)
        except pynvml.NVMLError as error:
            unknown = Device(uuid=f"unknown-{position}", index=0, name="unknown NVIDIA GPU")
            return _broken(self._last_seen.get(position, _Card(None, [unknown])), error)
        return card

    def _read_card(self, position: int) -> _Card:
        handle = pynvml.nvmlDeviceGetHandleByIndex(position)
        pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
        bus = (pci.domain, pci.bus, pci.device) if pci else None
        mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return _Card(bus, [self._read_device(one, mig=True) for one in _slices(handle)])
        return _Card(bus, [self._read_device(handle, mig=False)])

    def _read_device(self, handle: Any, mig: bool) -> Device:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        name = pynvml.nvmlDeviceGetName(handle)
        self._handles[uuid] = handle
        return Device(uuid=uuid, index=0, name=name, memory=memory and memory.total, mig=mig)


def _slices(card: Any) -> Iterator[Any]:
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # that is just an empty place
                raise


def _broken(card: _Card, error: Exception) -> _Card:
    return _Card(card.bus, [replace(device, fault=str(error)) for device in card.devices])


def _number(cards: list[_Card]) -> tuple[Device, ...]:
    """A card's index is its place on the bus. Further slices are numbered after the last card."""
    by_bus = iter(sorted((card for card in cards if card.bus), key=lambda card: card.bus or ()))
    cards = [next(by_bus) if card.bus else card for card in cards]
    # CUDA skips what it cannot use as a whole card, and its indices then differ from ours.
    plain = all(len(c.devices) == 1 and not (c.devices[0].mig or c.devices[0].fault) for c in cards)
    further = count(len(cards))
    devices = [
        replace(d, index=next(further) if nth else place, alias=None if plain else d.uuid)
        for place, card in enumerate(cards)
        for nth, d in enumerate(card.devices)
    ]
    return tuple(sorted(devices, key=lambda device: device.index))


def _sample(handle: Any) -> Sample:
    try:
        running = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    except pynvml.NVMLError as error:
        return Sample(fault=str(error))
    rates = _figure(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _figure(pynvml.nvmlDeviceGetMemoryInfo, handle)
    pids = tuple(process.pid for process in running)
    return Sample(pids, rates and rates.gpu, memory and memory.used)


def _optional(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _figure(query: Callable[[Any], Any], handle: Any) -> Any:
    """A number that is only shown. A slice, for one, has no utilisation of its own."""
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None
