"""AMD cards, through `amd-smi`, whose JSON differs a little from one release to the next."""

import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from dibs.model.node import Device
from dibs.model.resources import AMD
from dibs.node.gpus.source import Discovery, Sample

_TIMEOUT_SECONDS = 30
# It writes MB and means MiB.
_BYTES_IN = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}


class _NoAnswer(Exception):
    pass


class AmdGpus:
    # Each call starts a Python program of its own.
    sample_every_seconds = 60.0

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # UUID -> amd-smi's number for it

    def discover(self) -> Discovery:
        program = _program()
        if program is None:
            return Discovery()
        try:
            listed, static = _ask(program, "list"), _ask(program, "static", "--asic", "--vram")
        except _NoAnswer as error:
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
            devices.append(
                Device(
                    uuid=uuid,
                    index=index,
                    name=str(_dig(facts, "asic", "market_name") or "unknown AMD GPU"),
                    memory=_size(_dig(facts, "vram", "size")),
                    vendor=AMD,
                    alias=str(by_node.index(number)),
                    fault=None if facts else "amd-smi cannot read it",
                )
            )
        return Discovery(tuple(devices))

    def sample(self, uuids: Sequence[str]) -> dict[str, Sample]:
        program = _program()
        if program is None:
            return {}
        try:
            running = _ask(program, "process")
        except _NoAnswer as error:  # so nobody knows who is on them
            return dict.fromkeys(uuids, Sample(fault=f"amd-smi failed: {error}"))
        try:
            metrics = _ask(program, "metric", "--usage", "--mem-usage")
        except _NoAnswer:
            metrics = {}
        samples = {}
        for uuid in uuids:
            number = self._numbers[uuid]
            entries = _dig(running.get(number), "process_list")
            entries = entries if isinstance(entries, list) else []
            pids = (_dig(entry, "process_info", "pid") or _dig(entry, "pid") for entry in entries)
            busy = _amount(_dig(metrics.get(number), "usage", "gfx_activity"))
            samples[uuid] = Sample(
                tuple(pid for pid in pids if isinstance(pid, int)),
                busy[0] if busy else None,
                _size(_dig(metrics.get(number), "mem_usage", "used_vram")),
            )
        return samples


def _program() -> str | None:
    return shutil.which("amd-smi") or shutil.which("amd-smi", path="/opt/rocm/bin")


def _ask(program: str, *arguments: str) -> dict[int, dict[str, Any]]:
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
        raise _NoAnswer(error) from None
    try:
        document = json.loads(done.stdout)
        rows = document["gpu_data"] if isinstance(document, dict) else document
        return {row["gpu"]: row for row in rows}
    except (ValueError, KeyError, TypeError):
        said = (done.stderr.strip() or done.stdout.strip() or "no output").splitlines()[-1]
        raise _NoAnswer(said[:200]) from None


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _amount(value: Any) -> tuple[int, str] | None:
    """From `{"value": 16, "unit": "MB"}`, `"16 MB"` or `16`; None for `"N/A"`."""
    text = f"{value.get('value')} {value.get('unit')}" if isinstance(value, dict) else str(value)
    match = re.fullmatch(r"([0-9]+)(?:\.[0-9]*)? *(\S*)", text)
    return (int(match[1]), match[2]) if match else None


def _size(value: Any) -> int | None:
    amount = _amount(value)
    return amount[0] * _BYTES_IN.get(amount[1].upper(), 2**20) if amount else None
