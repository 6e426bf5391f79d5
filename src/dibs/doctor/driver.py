"""Checks that this machine's GPUs answer, asking as a server would."""

import glob
import queue
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dibs.doctor.check import Finding, Setup, fail, ok, warn
from dibs.model.node import Device
from dibs.model.resources import AMD, NVIDIA
from dibs.model.text import plural
from dibs.node.gpus.survey import Survey, sources_for

PCI_DEVICES = "/sys/bus/pci/devices"
PATIENCE_SECONDS = 45.0

_VENDORS = {"0x10de": NVIDIA, "0x1002": AMD}
_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators
# What NVML says on a machine that has no NVIDIA card.
_NO_DRIVER = ("Library Not Found", "Driver Not Loaded")
_RESET = "see `dmesg` for the cause, such as an Xid; then reset the card, or reboot"
_REMEDY_FOR = {
    "mismatch": "the driver was upgraded under the running kernel; reboot",
    "Permissions": "let this account use /dev/nvidia*, which often takes the group video",
    "Library Not Found": "install NVIDIA's driver; in a container, pass it in with --gpus all",
    "Driver Not Loaded": "run `sudo modprobe nvidia`; after a kernel upgrade, reinstall the driver",
    "amd-smi": "run `amd-smi list` to see more; this account needs the groups render and video",
    "MIG": "make slices with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off",
    "VISIBLE_DEVICES": "if it should have them all: `dibs server stop`, unset that, and start it",
}


def check_driver(setup: Setup) -> Iterator[Finding]:
    survey = Survey(setup.gpu_sources or sources_for(None), dict(setup.visibility))
    if (devices := _read_devices(survey)) is None:
        yield fail(f"the GPU driver did not answer in {PATIENCE_SECONDS:g}s", _RESET)
        return
    for device in devices:
        if device.fault:
            yield fail(f"GPU {device.index} ({device.name}): {device.fault}", _RESET)
    if models := Counter(device.name for device in devices if not device.fault):
        yield ok(", ".join(f"{count} x {name}" for name, count in models.items()))
    note = survey.note or ""
    remedy = next((r for sign, r in _REMEDY_FOR.items() if sign in note), _RESET)
    if not devices:
        yield _without_gpus(note, remedy)
    elif note:
        yield warn(note, remedy)


def _without_gpus(note: str, remedy: str) -> Finding:
    on_bus = _cards_on_the_bus()
    if on_bus[NVIDIA]:
        return fail(f"this machine has {plural(on_bus[NVIDIA], 'NVIDIA card')}, but {note}", remedy)
    if "amd-smi" in note or not note.endswith(_NO_DRIVER):
        return fail(note, remedy)
    if on_bus[AMD]:  # which may be no more than a desktop's display
        found = f"this machine has {plural(on_bus[AMD], 'AMD card')}, and amd-smi shows none"
        return warn(found, "to run jobs on it, install ROCm with amd-smi")
    return ok("this machine has no GPUs; jobs that need none can run")


def _read_devices(survey: Survey) -> list[Device] | None:
    """Returns the GPUs, or None on a time-out. A call into a broken driver may never return."""
    answers: queue.SimpleQueue[list[Device]] = queue.SimpleQueue()

    def ask() -> None:
        answers.put([reading.device for reading in survey.take()])

    threading.Thread(target=ask, daemon=True).start()
    with suppress(queue.Empty):
        return answers.get(timeout=PATIENCE_SECONDS)
    return None


def _cards_on_the_bus() -> Counter[str | None]:
    found: Counter[str | None] = Counter()
    for device in map(Path, glob.glob(f"{PCI_DEVICES}/*")):
        with suppress(OSError):
            if (device / "class").read_text().startswith(_GPU_CLASSES):
                found[_VENDORS.get((device / "vendor").read_text().strip())] += 1
    return found
