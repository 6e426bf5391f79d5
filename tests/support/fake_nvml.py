"""NVML, faked at its function boundary, with its real error types.

The machine is a JSON file that is read on every call, so a test can change it under a server:

    {"driver": true, "cards": [{"uuid", "name", "bus", "memory", "pids", "slices", "error"}]}
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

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


class FakeNvml:
    def __init__(self, path):
        self.path = Path(path)

    def set(self, *cards, driver=True):
        partial = self.path.with_suffix(".new")
        partial.write_text(json.dumps({"driver": driver, "cards": cards}))
        partial.replace(self.path)

    @property
    def program(self):
        """Runs `dibs` with this fake in place."""
        return [sys.executable, __file__, str(self.path)]

    def install(self, setattr=setattr):
        for name in dir(self):
            if name.startswith("nvml"):
                assert hasattr(pynvml, name), f"NVML has no {name}"
                setattr(pynvml, name, getattr(self, name))

    def _machine(self):
        return json.loads(self.path.read_text())

    def _device(self, handle):
        while (found := self._machine()["cards"][handle[0]]).get("hangs"):
            time.sleep(0.02)
        if "error" in found:
            raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{found['error']}"))
        return found["slices"][handle[1]] if len(handle) == 2 else found

    def nvmlInit(self):
        if not self._machine()["driver"]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    def nvmlDeviceGetCount(self):
        return len(self._machine()["cards"])

    def nvmlDeviceGetHandleByIndex(self, index):
        self._device((index,))
        return (index,)

    def nvmlDeviceGetUUID(self, handle):
        return self._device(handle)["uuid"]

    def nvmlDeviceGetName(self, handle):
        return self._device(handle)["name"]

    def nvmlDeviceGetPciInfo(self, handle):
        return SimpleNamespace(domain=0, bus=self._device(handle)["bus"], device=0)

    def nvmlDeviceGetMemoryInfo(self, handle):
        device = self._device(handle)
        if device["memory"] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=device["memory"], used=device.get("used", 0))

    def nvmlDeviceGetUtilizationRates(self, handle):
        if len(handle) == 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return SimpleNamespace(gpu=self._device(handle).get("busy", 0), memory=0)

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [SimpleNamespace(pid=pid) for pid in self._device(handle).get("pids", [])]

    def nvmlDeviceGetMigMode(self, handle):
        if "slices" not in self._device(handle):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        slices = self._device(handle)["slices"]
        if index >= len(slices) or slices[index] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return (*handle, index)


if __name__ == "__main__":
    from dibs.cli.main import main
    from dibs.node import monitor
    from dibs.node.gpus.nvidia import NvidiaGpus

    FakeNvml(sys.argv.pop(1)).install()
    NvidiaGpus.sample_every_seconds = float(os.environ.get("FAKE_NVML_SECONDS", "0.1"))
    monitor.PATIENCE_SECONDS = float(os.environ.get("FAKE_NVML_PATIENCE", "45"))
    main()
