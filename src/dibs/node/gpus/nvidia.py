"""NVIDIA cards and their MIG slices, through NVML."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace

from dibs.model.node import Device
from dibs.node.gpus import owners
from dibs.node.gpus.nvidia_links import CardLinks, read_links
from dibs.node.gpus.source import Discovery, GpuProcess, GpuSource, Sample

log = logging.getLogger(__name__)

# The Xids after which NVIDIA's catalogue asks for a reset or a reboot. A program's own bugs raise
# others, such as 13, 31, 43, 45 and 109, and leave the card sound.
_HARDWARE_XIDS = {
    46: "the GPU timed out",
    48: "a double-bit ECC error",
    62: "its microcontroller halted",
    64: "it could not remap bad memory",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its firmware timed out",
    120: "a firmware error",
    136: "a link failed to train",
    140: "an unrecovered ECC error",
    143: "it failed to initialise",
    155: "an NVLink error",
    156: "it retired a part",
    158: "a fatal timeout",
}
# Reading events needs a limit, since a card may raise errors as fast as they are read.
_MOST_EVENTS_AT_ONCE = 10_000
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


class NvmlSession:
    """Opens and shuts NVML, and hears of hardware errors in between.

    NVML reports an Xid only to a process that has the card open, and a card that any process has
    open cannot be reset or put into MIG mode. So between two surveys only the cards that are in use
    stay open: those cannot be reset anyway.
    """

    def __init__(self) -> None:
        self.xids: dict[str, str] = {}  # each card's latest hardware error, by its UUID
        self._flags: int | None = None  # what NVML was opened with; None while it is shut
        self._events: Any = None
        self._watched: Mapping[str, int] = {}  # NVML's index of each card, by its UUID
        self._unwatchable: set[str] = set()

    def open_all(self) -> None:
        """Makes every card reachable. Raises NVMLError if there is no working driver."""
        if self._flags == 0:
            self._read_events()
        else:
            self._shut()
            self._open(0)

    def keep_only(self, cards: Mapping[str, int], total: int) -> None:
        """Closes all of the `total` cards except `cards`, whose Xids it goes on receiving."""
        if cards and cards == self._watched and len(cards) == total and self._flags == 0:
            return
        # NVML cannot let go of one card, so it is shut and opened again.
        self._shut()
        self._watched = cards
        if cards:
            with suppress(pynvml.NVMLError):  # the next survey reports a driver that has gone
                self._open(0 if len(cards) == total else pynvml.NVML_INIT_FLAG_NO_ATTACH)

    def _open(self, flags: int) -> None:
        if flags:
            pynvml.nvmlInitWithFlags(flags)
        else:
            pynvml.nvmlInit()
        self._flags = flags
        for uuid, position in self._watched.items():
            try:
                self._events = self._events or pynvml.nvmlEventSetCreate()
                card = pynvml.nvmlDeviceGetHandleByIndex(position)
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(card, kind, self._events)
            except pynvml.NVMLError as error:
                if uuid not in self._unwatchable:
                    self._unwatchable.add(uuid)
                    log.warning("cannot watch %s for Xid errors: %s", uuid, error)

    def _shut(self) -> None:
        if self._events:
            self._read_events()
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        if self._flags is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._flags = self._events = None

    def _read_events(self) -> None:
        if not self._events:
            return
        for _ in range(_MOST_EVENTS_AT_ONCE):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError:  # a timeout, once none is left
                return
            if meaning := _HARDWARE_XIDS.get(event.eventData):
                # The time tells this error from an earlier one that an admin has dismissed.
                when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
                with suppress(pynvml.NVMLError):  # the survey reports a card that does not answer
                    uuid = pynvml.nvmlDeviceGetUUID(event.device)
                    self.xids[uuid] = f"Xid {event.eventData} ({meaning}) at {when}"


class _Card(NamedTuple):
    bus: tuple[int, ...] | None
    devices: list[Device]  # the card itself, or its slices
    uuid: str = ""


class NvidiaGpus(GpuSource):
    sample_every_seconds = 5.0

    def __init__(self) -> None:
        self._session = NvmlSession()
        self._handles: dict[str, Any] = {}  # valid until `release`
        self._total = 0
        # By NVML's own index, so that a card keeps its identity when it stops answering.
        self._last_seen: dict[int, _Card] = {}
        self._awaiting_recovery: set[str] = set()
        self._links: dict[str, CardLinks] = {}  # by UUID
        self._activity_read_at: dict[str, int] = {}  # by UUID: the time of its latest sample

    def discover(self) -> Discovery:
        self._handles = {}
        try:
            self._session.open_all()
            self._total = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            known = [_with_fault(card, error) for card in self._last_seen.values()]
            return Discovery(_with_indices(known), f"no NVIDIA driver: {error}")
        cards = [self._read_or_last_seen(position) for position in range(self._total)]
        note = None if cards else "the NVIDIA driver sees no GPUs"
        if empty := sum(not card.devices for card in cards):
            note = f"MIG is on for {empty} of its cards, with no slices"
        return Discovery(self._with_links(_with_indices(cards)), note)

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]:
        samples = {uuid: _sample(self._handles[uuid]) for uuid in uuids if uuid in self._handles}
        return {
            uuid: replace(sample, activity=self._activity(uuid)) if sample.processes else sample
            for uuid, sample in samples.items()
        }

    def has_foreign_pids(self, pids: Collection[int]) -> bool:
        return owners.are_foreign(pids)

    def release(self, busy: Collection[str]) -> None:
        watched = {
            card.uuid: position
            for position, card in self._last_seen.items()
            if any(device.uuid in busy for device in card.devices)
        }
        self._session.keep_only(watched, self._total)

    def _with_links(self, devices: tuple[Device, ...]) -> tuple[Device, ...]:
        """Adds the links, which are read again only when another card has appeared."""
        whole = {d.uuid: self._handles[d.uuid] for d in devices if not (d.mig or d.fault)}
        if not whole.keys() <= self._links.keys():
            self._links = read_links(whole)
        return tuple(replace(d, **self._links.get(d.uuid, CardLinks())._asdict()) for d in devices)

    def _activity(self, uuid: str) -> dict[int, int] | None:
        """Returns how busy each process has been since the last call, leaving out the idle."""
        since = self._activity_read_at.get(uuid, 0)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handles[uuid], since)
        except pynvml.NVMLError as error:
            return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
        self._activity_read_at[uuid] = max((each.timeStamp for each in samples), default=since)
        found: dict[int, int] = {}
        for each in samples:
            if percent := max(each.smUtil, each.memUtil, each.encUtil, each.decUtil):
                found[each.pid] = max(found.get(each.pid, 0), each.smUtil or percent)
        return found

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
        mode = _if_readable(pynvml.nvmlDeviceGetComputeMode, handle)
        shareable = mode in (None, pynvml.NVML_COMPUTEMODE_DEFAULT)
        total = memory and memory.total
        return Device(uuid=uuid, index=0, name=name, memory=total, mig=mig, shareable=shareable)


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
