"""Decides from a GPU's sample whether someone is using it, and who."""

from collections.abc import Collection
from typing import NamedTuple

import psutil

from dibs.model.text import printable
from dibs.model.units import format_size
from dibs.node.gpus.source import GpuProcess, Sample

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


def find_occupant(sample: Sample, memory: int | None, ignored: Collection[str]) -> Occupant | None:
    """Returns whoever computes on the GPU, or else holds much of its `memory`."""
    counted: list[tuple[GpuProcess, str]] = []
    excused: list[int | None] = []
    for process in sample.processes:
        name = _name_of(process.pid)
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


def _name_of(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return _UNKNOWN
