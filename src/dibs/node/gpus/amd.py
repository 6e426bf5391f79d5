"""AMD cards, through `amd-smi`, whose JSON differs a little from one release to the next."""

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil
from msgspec.structs import replace

from dibs.model.node import Device
from dibs.model.resources import AMD
from dibs.node.gpus.source import Discovery, GpuProcess, GpuSource, Sample
from dibs.node.keeper.record import HANDLE_VARIABLE

# The kernel keeps a folder here for each process that has opened ROCm's device.
KFD_PROCESSES = "/sys/class/kfd/kfd/proc"
PCI_DEVICES = "/sys/bus/pci/devices"

_TIMEOUT_SECONDS = 30
_REDISCOVER_SECONDS = 720
# A process has some kilobytes on each card that it merely sees.
_LEAST_PROCESS_BYTES = 2**19
# amd-smi writes MB and means MiB.
_BYTES_IN = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}


class _SmiError(Exception):
    pass


class AmdGpus(GpuSource):
    # Samples are rare because each call of amd-smi starts a Python program.
    sample_every_seconds = 60.0

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # UUID -> amd-smi's number for it
        self._linked: dict[str, tuple[str, ...]] = {}  # by UUID
        self._discovery, self._good_until = Discovery(), float("-inf")

    def discover(self) -> Discovery:
        if time.monotonic() >= self._good_until:
            self._discovery = found = self._list_cards()
            healthy = found.devices and not any(device.fault for device in found.devices)
            seconds = _REDISCOVER_SECONDS if healthy else self.sample_every_seconds
            self._good_until = time.monotonic() + seconds
        return self._discovery

    def _list_cards(self) -> Discovery:
        if (program := _find_amd_smi()) is None:
            return Discovery()
        try:
            listed = _run_amd_smi(program, "list")
            static = _run_amd_smi(program, "static", "--asic", "--vram")
        except _SmiError as error:
            return Discovery(note=f"amd-smi failed: {error}")
        by_bus = sorted(listed, key=lambda number: str(listed[number].get("bdf")))
        # ROCr counts cards in the order of the kernel's topology nodes, not of the bus.
        nodes = {number: listed[number].get("node_id") for number in by_bus}
        known = all(isinstance(node, int) for node in nodes.values())
        by_node = sorted(by_bus, key=lambda number: nodes[number] or 0) if known else by_bus
        devices: list[Device] = []
        for index, number in enumerate(by_bus):
            uuid = str(listed[number].get("uuid", "N/A"))
            if uuid == "N/A" or any(device.uuid == uuid for device in devices):
                uuid = f"AMD-{listed[number].get('bdf')}-{index}"
            self._numbers[uuid] = number
            facts = static.get(number)
            vram = _dig(facts, "vram")
            devices.append(
                Device(
                    uuid=uuid,
                    index=index,
                    name=str(_dig(facts, "asic", "market_name") or "unknown AMD GPU"),
                    memory=_size(_dig(vram, "size") or _dig(vram, "vram_size_mb")),
                    vendor=AMD,
                    alias=str(by_node.index(number)),
                    fault=None if facts else "amd-smi cannot read it",
                    numa_node=_numa_node(listed[number].get("bdf")),
                )
            )
        if self._linked.keys() != {device.uuid for device in devices}:
            self._linked = _read_links(program, {self._numbers[d.uuid]: d.uuid for d in devices})
        return Discovery(tuple(replace(d, linked=self._linked[d.uuid]) for d in devices))

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]:
        if (program := _find_amd_smi()) is None:
            return {}
        try:
            running = _run_amd_smi(program, "process")
        except _SmiError as error:  # a card whose users are unknown must not be given out
            return dict.fromkeys(uuids, Sample(fault=f"amd-smi failed: {error}"))
        try:
            metrics = _run_amd_smi(program, "metric", "--usage", "--mem-usage")
        except _SmiError:
            metrics = {}
        samples = {}
        for uuid in uuids:
            number = self._numbers[uuid]
            usage = _dig(metrics.get(number), "usage")
            busy = _amount(_dig(usage, "gfx_activity")) or _amount(_dig(usage, "gfx_usage"))
            used = _size(_dig(metrics.get(number), "mem_usage", "used_vram"))
            processes = tuple(_processes(running.get(number), used))
            samples[uuid] = Sample(processes, round(busy[0]) if busy else None, used)
        return samples


def _read_links(program: str, uuids: dict[int, str]) -> dict[str, tuple[str, ...]]:
    """Returns the cards that each reaches by XGMI, given their UUIDs by amd-smi's numbers."""
    rows = {}
    if len(uuids) > 1:
        with suppress(_SmiError):
            rows = _run_amd_smi(program, "topology", "--link-type")
    found = {}
    for number, uuid in uuids.items():
        # Early releases give a table by `gpu_N`, and later ones a list of links.
        kinds = _dig(rows.get(number), "link_type")
        if isinstance(links := _dig(rows.get(number), "links"), list):
            kinds = {f"gpu_{_dig(link, 'gpu')}": _dig(link, "link_type") for link in links}
        found[uuid] = tuple(peer for n, peer in uuids.items() if _dig(kinds, f"gpu_{n}") == "XGMI")
    return found


def _numa_node(bdf: object) -> int | None:
    with suppress(OSError, ValueError), open(f"{PCI_DEVICES}/{bdf}/numa_node") as file:
        return node if (node := int(file.read())) >= 0 else None
    return None


def _processes(row: Any, used: int | None) -> Iterator[GpuProcess]:
    """Yields the processes really on a card. Many releases list each under every card."""
    # ROCm 6.0 and 6.1 call the list `values`, and put a lone process in the row itself.
    entries = _dig(row, "process_list") or _dig(row, "values") or row
    if not isinstance(entries, list):
        entries = [entries]
    for entry in entries:
        info = _dig(entry, "process_info") or entry
        pid, vram = _dig(info, "pid"), _size(_dig(info, "memory_usage", "vram_mem"), bare="B")
        if not isinstance(pid, int) or _belongs_to_a_job(pid):
            continue
        if vram is not None and vram < _LEAST_PROCESS_BYTES:
            continue
        # A figure that is far more than the whole card has in use is the figure of another card.
        if vram is None or used is None or vram < 2 * used:
            yield GpuProcess(pid, vram, _computes(pid))


def _belongs_to_a_job(pid: int) -> bool:
    """Whether dibs started the process. Its job's cards are known to be taken anyway."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return any(HANDLE_VARIABLE in each.environ() for each in (process, *process.parents()))
    return False


def _computes(pid: int) -> bool:
    """Whether the process uses ROCm. amd-smi also lists programs that only draw."""
    return not os.path.isdir(KFD_PROCESSES) or os.path.exists(f"{KFD_PROCESSES}/{pid}")


def _find_amd_smi() -> str | None:
    return shutil.which("amd-smi") or shutil.which("amd-smi", path="/opt/rocm/bin")


def _run_amd_smi(program: str, *arguments: str) -> dict[int, dict[str, Any]]:
    try:
        done = subprocess.run(
            [program, *arguments, "--json"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _SmiError(error) from None
    try:
        document = json.loads(done.stdout)
        # ROCm 6.0 and 6.1 print the row of a machine's only card without a list around it.
        rows = document.get("gpu_data", [document]) if isinstance(document, dict) else document
        return {row["gpu"]: row for row in rows}
    except (ValueError, KeyError, TypeError):
        last_line = (done.stderr.strip() or done.stdout.strip() or "no output").splitlines()[-1]
        raise _SmiError(last_line[:200]) from None


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _amount(value: Any) -> tuple[float, str] | None:
    """Parses `{"value": 16, "unit": "MB"}`, `"16 MB"` or `16`. Returns None for `"N/A"`."""
    text = f"{value.get('value')} {value.get('unit')}" if isinstance(value, dict) else str(value)
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?) *(\S*)", text)
    return (float(match[1]), match[2]) if match else None


def _size(value: Any, bare: str = "MB") -> int | None:
    """Parses a size into bytes. `bare` is the unit of a number that comes without one."""
    if not (amount := _amount(value)):
        return None
    return round(amount[0] * _BYTES_IN.get(amount[1].upper(), _BYTES_IN[bare]))
