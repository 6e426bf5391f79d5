"""NVIDIA cards and their MIG slices, through NVML."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace

from dibs.model.node import Device
from dibs.node.gpus.nvml_session import NvmlSession
from dibs.node.gpus.source import Discovery, GpuProcess, Sample

# These errors mean that the device works, but does not offer a figure, or not to this account.
_NOT_OFFERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases of nvidia-ml-py do not name.
_RECOVERY_ACTION_FIELD = 230
# Action 5 is left out: it is about the fabric between machines, and the card itself works.
_RECOVERY_ACTIONS = {
    1: "a reset of the card",
    2: "a reboot",
    3: "an end to its peer-to-peer traffic",
    4: "a reset of the card, once its jobs have ended",
    6: "a reset of the card's PCIe bus",
    7: "a reboot",
}


class _Card(NamedTuple):
    bus: tuple[int, ...] | None
    devices: list[Device]  # the card itself, or its slices
    uuid: str = ""


class NvidiaGpus:
    sample_every_seconds = 5.0

    def __init__(self) -> None:
        self._session = NvmlSession()
        self._handles: dict[str, Any] = {}  # valid until `release`
        self._total = 0
        # By NVML's own index, so that a card keeps its identity when it stops answering.
        self._last_seen: dict[int, _Card] = {}
        self._awaiting_recovery: set[str] = set()

    def discover(self) -> Discovery:
        self._handles = {}
        try:
            self._session.open_all()
            self._total = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            known = [_with_fault(card, error) for card in self._last_seen.values()]
            return Discovery(_with_indices(known), f"no NVIDIA driver: {error}")
        cards = [self._read_or_last_seen(position) for position in range(self._total)]
        empty = sum(not card.devices for card in cards)
        if empty:
            note = f"MIG is on for {empty} of its cards, with no slices"
            return Discovery(_with_indices(cards), note)
        return Discovery(_with_indices(cards), None if cards else "the NVIDIA driver sees no GPUs")

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]:
        return {uuid: _sample(self._handles[uuid]) for uuid in uuids if uuid in self._handles}

    def release(self, busy: Collection[str]) -> None:
        watched = {
            card.uuid: position
            for position, card in self._last_seen.items()
            if any(device.uuid in busy for device in card.devices)
        }
        self._session.keep_only(watched, self._total)

    def _read_or_last_seen(self, position: int) -> _Card:
        try:
            self._last_seen[position] = card = self._read_card(position)
        except pynvml.NVMLError as error:
            unknown = Device(uuid=f"unknown-{position}", index=0, name="unknown NVIDIA GPU")
            return _with_fault(self._last_seen.get(position, _Card(None, [unknown])), error)
        return card

    def _read_card(self, position: int) -> _Card:
        handle = pynvml.nvmlDeviceGetHandleByIndex(position)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        pci = _if_offered(pynvml.nvmlDeviceGetPciInfo, handle)
        bus = (pci.domain, pci.bus, pci.device) if pci else None
        mode = _if_offered(pynvml.nvmlDeviceGetMigMode, handle)
        if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            devices = [self._read_device(one, mig=True) for one in _slices(handle)]
        else:
            devices = [self._read_device(handle, mig=False)]
        fault, xid = self._health(handle, uuid)
        return _Card(bus, [replace(device, fault=fault, xid=xid) for device in devices], uuid)

    def _health(self, handle: Any, uuid: str) -> tuple[str | None, str | None]:
        """Returns a card's fault and Xid. Both clear once the driver stops asking for a reset."""
        action = _if_readable(_recovery_action, handle)
        if action == 0 and uuid in self._awaiting_recovery:
            self._awaiting_recovery.remove(uuid)
            self._session.xids.pop(uuid, None)
        xid = self._session.xids.get(uuid)
        if action not in _RECOVERY_ACTIONS:
            return None, xid
        self._awaiting_recovery.add(uuid)
        fault = f"the driver asks for {_RECOVERY_ACTIONS[action]}"
        return f"{fault}, after {xid}" if xid else fault, xid

    def _read_device(self, handle: Any, mig: bool) -> Device:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        memory = _if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle)
        name = pynvml.nvmlDeviceGetName(handle)
        self._handles[uuid] = handle
        return Device(uuid=uuid, index=0, name=name, memory=memory and memory.total, mig=mig)


def _slices(card: Any) -> Iterator[Any]:
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # NOT_FOUND is just an empty place
                raise


def _recovery_action(card: Any) -> int | None:
    (field,) = pynvml.nvmlDeviceGetFieldValues(card, [_RECOVERY_ACTION_FIELD])
    return field.value.uiVal if field.nvmlReturn == pynvml.NVML_SUCCESS else None


def _with_fault(card: _Card, error: Exception) -> _Card:
    return card._replace(devices=[replace(device, fault=str(error)) for device in card.devices])


def _with_indices(cards: list[_Card]) -> tuple[Device, ...]:
    """Indexes devices by their card's place on the bus. Further slices follow the last card."""
    by_bus = iter(sorted((card for card in cards if card.bus), key=lambda card: card.bus or ()))
    cards = [next(by_bus) if card.bus else card for card in cards]
    # CUDA skips what it cannot use as a whole card, and its indices then differ from ours.
    plain = all(card.devices for card in cards) and not any(
        device.mig or device.fault or device.xid for card in cards for device in card.devices
    )
    further = count(len(cards))
    devices = [
        replace(d, index=next(further) if nth else place, alias=None if plain else d.uuid)
        for place, card in enumerate(cards)
        for nth, d in enumerate(card.devices)
    ]
    return tuple(sorted(devices, key=lambda device: device.index))


def _sample(handle: Any) -> Sample:
    try:
        computing = _if_offered(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    except pynvml.NVMLError as error:
        return Sample(fault=str(error))
    # The clients of an MPS server are listed apart: the list above has only the server.
    computing += _if_readable(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    drawing = _if_readable(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    processes = {p.pid: GpuProcess(p.pid, p.usedGpuMemory, computes=False) for p in drawing}
    processes |= {p.pid: GpuProcess(p.pid, p.usedGpuMemory) for p in computing}
    rates = _if_readable(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _if_readable(_unreserved_memory, handle)
    memory = memory or _if_readable(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Sample(tuple(processes.values()), rates and rates.gpu, memory and memory.used)


def _unreserved_memory(handle: Any) -> Any:
    """Memory figures whose `used` leaves out what the driver reserves, as nvidia-smi's does."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def _if_offered(query: Callable[[Any], Any], handle: Any) -> Any:
    """Runs a query. Returns None if the device does not offer it, and raises any other error."""
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _if_readable(query: Callable[[Any], Any], handle: Any) -> Any:
    """Runs a query that may fail on a healthy card, as for a slice's utilisation. None if so."""
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None
