"""Tells which job each of the driver's processes belongs to, or that this cannot be known."""

import os
from collections.abc import Collection, Mapping

from dibs.node.keeper.processes import read_link, read_process

# Each process that uses an NVIDIA card has this file open.
CONTROL_DEVICE = "/dev/nvidiactl"
# The kernel gives its first PID namespace this fixed number.
HOST_NAMESPACE = "pid:[4026531836]"
_DEEPEST_TREE = 1000


def owner_of(pid: int, keepers: Mapping[int, str]) -> str | None:
    """Returns the handle of the replica whose keeper is above the process.

    A keeper adopts its job's orphans, so this holds for a daemon too.
    """
    for _ in range(_DEEPEST_TREE):
        if pid <= 1 or (process := read_process(pid)) is None:
            break
        if (pid := process.parent) in keepers:
            return keepers[pid]
    return None


def are_foreign(pids: Collection[int]) -> bool:
    """Whether NVML's process ids are those of another namespace, as in many containers.

    One of them may then be the id of an unrelated process here, so none may be trusted.
    """
    if not (pids and os.path.exists(CONTROL_DEVICE)):
        return False
    return read_link("/proc/self/ns/pid") != HOST_NAMESPACE and not all(map(_may_use_a_gpu, pids))


def _may_use_a_gpu(pid: int) -> bool:
    try:
        folder = f"/proc/{pid}/fd"
        return any(read_link(f"{folder}/{name}") == CONTROL_DEVICE for name in os.listdir(folder))
    except OSError as error:
        return isinstance(error, PermissionError)
