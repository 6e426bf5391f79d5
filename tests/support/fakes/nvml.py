"""NVML, faked in place of its shared library, so that nvidia-ml-py itself runs on top.

The machine is a JSON file that is read on every call, so a test can change it under a server:

    {"driver": true, "cards": [{"uuid", "name", "bus", "memory", ...}]}

A card or a slice may also have:

    pids, mps_pids, graphics_pids   its processes: each a pid, or [pid, bytes]
    used, reserved, busy            bytes in use, bytes that the driver keeps, percent
    slices                          puts a card into MIG mode; None is an empty place
    error, hangs                    what every query of it does
    recovery_action                 without it, the driver is too old to offer one
    activity                        [pid, percent] of each busy process; without it, not offered
    compute_mode                    as NVML numbers them
    nvlink, switch, numa            cards with equal `nvlink` are linked, and with equal `switch`
                                    are behind one PCIe switch; `numa` lists its nearest nodes
    xids                            every Xid that it has raised; add one to raise it

As nvml.h says: nothing works before nvmlInit or after the last nvmlShutdown, which also ends all
handles, and an event is recorded only if it comes after its card was registered.
"""

import ctypes
import json
import os
import sys
import time
from itertools import count
from pathlib import Path

import pynvml

MIB = 2**20


def card(name="NVIDIA H100 80GB HBM3", bus=1, memory=81559 * MIB, **more):
    # The machine-wide locks go by UUID, so tests that run side by side must not share one.
    return {
        "uuid": f"GPU-{os.urandom(8).hex()}",
        "name": name,
        "bus": bus,
        "memory": memory,
        **more,
    }


def mig_slice(**more):
    found = card("NVIDIA A100-SXM4-40GB MIG 1g.5gb", memory=4864 * MIB, **more)
    return found | {"uuid": found["uuid"].replace("GPU", "MIG")}


def _write(path, value):
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(value))
    partial.replace(path)


class FakeNvml:
    def __init__(self, path):
        self.path = Path(path)

    def set(self, *cards, driver=True):
        _write(self.path, {"driver": driver, "cards": cards})

    @property
    def cards(self):
        return json.loads(self.path.read_text())["cards"]

    @property
    def open_cards(self):
        """The places of the cards that NVML has open, and that therefore cannot be reset."""
        return json.loads(self.path.with_suffix(".open").read_text())

    @property
    def program(self):
        """Runs `dibs` with this fake in place."""
        return [sys.executable, __file__, str(self.path)]

    def install(self, setattr=setattr):
        setattr(pynvml, "nvmlLib", _Library(self.path))
        setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def _error(name):
    return pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{name}"))


class _Library:
    """Gives each function of `_Driver` the C library's manners: pointers in, a return code out."""

    def __init__(self, path):
        self._driver = _Driver(path)

    def __getattr__(self, name):
        function = getattr(self._driver, name)

        def call(*arguments):
            try:
                if not self._driver.inits and name != "nvmlInitWithFlags":
                    raise _error("UNINITIALIZED")
                function(*(getattr(each, "_obj", each) for each in arguments))
            except pynvml.NVMLError as error:
                return error.value
            return pynvml.NVML_SUCCESS

        return call


class _Driver:
    def __init__(self, path):
        self._path, self.inits, self._addresses = path, 0, count(8, 8)
        self._objects = {}  # by address: a device's place, or an event set's next Xid on each card
        self._open = set()

    def _machine(self):
        return json.loads(self._path.read_text())

    def _note_open(self, places):
        self._open = set(places)
        _write(self._path.with_suffix(".open"), sorted(self._open))

    def _point(self, pointer, thing):
        self._objects[address := next(self._addresses)] = thing
        ctypes.c_void_p.from_buffer(pointer).value = address

    def _object(self, pointer):
        if (address := ctypes.cast(pointer, ctypes.c_void_p).value) not in self._objects:
            raise _error("INVALID_ARGUMENT")
        return self._objects[address]

    def _card_at(self, place):
        if place >= len(self._machine()["cards"]):
            raise _error("INVALID_ARGUMENT")
        while (found := self._machine()["cards"][place]).get("hangs"):
            time.sleep(0.02)
        if "error" in found:
            raise _error(found["error"])
        return found

    def _device(self, handle):
        place, *nth = self._object(handle)
        return self._card_at(place)["slices"][nth[0]] if nth else self._card_at(place)

    def _whole_card(self, handle):
        if len(self._object(handle)) > 1:
            raise _error("INVALID_ARGUMENT")
        return self._device(handle)

    def nvmlInitWithFlags(self, flags):
        if not (machine := self._machine())["driver"]:
            raise _error("DRIVER_NOT_LOADED")
        self.inits += 1
        if not flags & pynvml.NVML_INIT_FLAG_NO_ATTACH:
            self._note_open(range(len(machine["cards"])))

    def nvmlShutdown(self):
        self.inits -= 1
        if not self.inits:
            self._objects.clear()
            self._note_open(())

    def nvmlDeviceGetCount_v2(self, total):
        total.value = len(self._machine()["cards"])

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        self._card_at(index.value)
        if index.value not in self._open:
            self._note_open({*self._open, index.value})
        self._point(handle, (index.value,))

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = self._device(handle)["uuid"].encode()

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = self._device(handle)["name"].encode()

    def nvmlDeviceGetPciInfo_v3(self, handle, info):
        info.bus = self._whole_card(handle)["bus"]

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        device = self._device(handle)
        if device["memory"] is None:
            raise _error("NOT_SUPPORTED")
        if "slices" in device:
            raise _error("NO_PERMISSION")
        memory.total = device["memory"]
        memory.used = device.get("used", 0) + device.get("reserved", 0)
        memory.free = memory.total - memory.used

    def nvmlDeviceGetMemoryInfo_v2(self, handle, memory):
        if memory.version != pynvml.nvmlMemory_v2:
            raise _error("ARGUMENT_VERSION_MISMATCH")
        self.nvmlDeviceGetMemoryInfo(handle, memory)
        memory.reserved = self._device(handle).get("reserved", 0)
        memory.used -= memory.reserved

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        if "slices" in (device := self._whole_card(handle)):
            raise _error("NOT_SUPPORTED")
        rates.gpu = device.get("busy", 0)

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, *answer):
        self._list_processes(handle, "pids", *answer)

    def nvmlDeviceGetMPSComputeRunningProcesses_v3(self, handle, *answer):
        self._list_processes(handle, "mps_pids", *answer)

    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, handle, *answer):
        self._list_processes(handle, "graphics_pids", *answer)

    def _list_processes(self, handle, kind, size, infos):
        if "slices" in (device := self._device(handle)):
            raise _error("NO_PERMISSION")
        processes = device.get(kind, [])
        room, size.value = size.value, len(processes)
        if room < len(processes):
            raise _error("INSUFFICIENT_SIZE")
        unknown = pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
        for nth, process in enumerate(processes):
            pid, memory = process if isinstance(process, list) else (process, unknown)
            infos[nth].pid, infos[nth].usedGpuMemory = pid, memory

    def nvmlDeviceGetProcessUtilization(self, handle, samples, size, since):
        if "slices" in (device := self._whole_card(handle)) or "activity" not in device:
            raise _error("NOT_SUPPORTED")
        now, busy = time.time_ns() // 1000, [each for each in device["activity"] if each[1]]
        if samples is None:  # the size that it asks for is that of its buffer, however empty
            size.value = 100
            raise _error("INSUFFICIENT_SIZE")
        if not busy or since.value >= now:
            raise _error("NOT_FOUND")
        size.value = len(busy)
        for nth, (pid, percent) in enumerate(busy):
            samples[nth].pid, samples[nth].smUtil, samples[nth].timeStamp = pid, percent, now

    def nvmlDeviceGetComputeMode(self, handle, mode):
        mode.value = self._whole_card(handle).get("compute_mode", pynvml.NVML_COMPUTEMODE_DEFAULT)

    def _have_same(self, key, *handles):
        one, other = map(self._whole_card, handles)
        return key in one and one[key] == other.get(key)

    def nvmlDeviceGetP2PStatus(self, one, other, capability, status):
        works = capability != pynvml.NVML_P2P_CAPS_INDEX_NVLINK or self._have_same(
            "nvlink", one, other
        )
        status.value = pynvml.NVML_P2P_STATUS_OK if works else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def nvmlDeviceGetTopologyCommonAncestor(self, one, other, level):
        level.value = pynvml.NVML_TOPOLOGY_SYSTEM
        if self._have_same("switch", one, other):
            level.value = pynvml.NVML_TOPOLOGY_SINGLE
        elif self._have_same("numa", one, other):
            level.value = pynvml.NVML_TOPOLOGY_HOSTBRIDGE

    def nvmlDeviceGetMemoryAffinity(self, handle, size, words, scope):
        if "numa" not in (device := self._whole_card(handle)):
            raise _error("NOT_SUPPORTED")
        for node in device["numa"]:
            if node < 64 * size:
                words[node // 64] |= 1 << node % 64

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        if "slices" not in self._whole_card(handle):
            raise _error("NOT_SUPPORTED")
        current.value = pending.value = pynvml.NVML_DEVICE_MIG_ENABLE

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, most):
        most.value = 7 if "slices" in self._whole_card(handle) else 0

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index, found):
        slices = self._whole_card(handle)["slices"]
        if index.value >= len(slices) or slices[index.value] is None:
            raise _error("NOT_FOUND")
        self._point(found, (*self._object(handle), index.value))

    def nvmlDeviceGetFieldValues(self, handle, size, fields):
        action = self._whole_card(handle).get("recovery_action")
        for field in fields:
            if field.fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and action is not None:
                field.valueType, field.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, action
            else:  # the call succeeds, and the value means nothing
                field.nvmlReturn, field.value.uiVal = pynvml.NVML_ERROR_NOT_SUPPORTED, 1

    def nvmlEventSetCreate(self, events):
        self._point(events, {})

    def nvmlEventSetFree(self, events):
        self._object(events).clear()
        del self._objects[ctypes.cast(events, ctypes.c_void_p).value]

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        raised = self._whole_card(handle).get("xids", [])
        if kinds.value & pynvml.nvmlEventTypeXidCriticalError:
            self._object(events).setdefault(self._object(handle)[0], len(raised))

    def nvmlEventSetWait_v2(self, events, event, milliseconds):
        registered, cards = self._object(events), self._machine()["cards"]
        for place, nth in registered.items():
            if unread := cards[place].get("xids", [])[nth:]:
                registered[place] += 1
                self._point(device := pynvml.c_nvmlDevice_t(), (place,))
                event.device, event.eventData = device, unread[0]
                event.eventType = pynvml.nvmlEventTypeXidCriticalError
                event.gpuInstanceId = event.computeInstanceId = 0xFFFFFFFF
                return
        raise _error("TIMEOUT")


if __name__ == "__main__":
    from dibs.cli.main import main
    from dibs.node import monitor
    from dibs.node.gpus import owners
    from dibs.node.gpus.nvidia import NvidiaGpus

    FakeNvml(sys.argv.pop(1)).install()
    NvidiaGpus.sample_every_seconds = float(os.environ.get("FAKE_NVML_SECONDS", "0.1"))
    monitor.PATIENCE_SECONDS = float(os.environ.get("FAKE_NVML_PATIENCE", "45"))
    monitor.DRAIN_SECONDS = float(os.environ.get("FAKE_NVML_DRAIN", "15"))
    owners.CONTROL_DEVICE = "/dev/none"  # the machine may have a real one, which no test opens
    main()
