"""A cgroup for each keeper, where the machine allows it, which no process of a job can leave.

A keeper joins once and its jobs inherit it, since moving between cgroups takes milliseconds.
"""

import os
from contextlib import suppress

_ROOTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
_PREFIX = "dibs-keeper-"
_LONGEST_PATH = 512  # a cgroup's path must fit in a record


def find_own() -> str | None:
    """Returns this process's cgroup (v2), if it may make others under it."""
    with suppress(OSError, StopIteration), open("/proc/self/cgroup") as file:
        own = next(line[3:].strip() for line in file if line.startswith("0::"))
        root = next(root for root in _ROOTS if os.path.exists(f"{root}/cgroup.controllers"))
        if os.access(root + own, os.W_OK) and len(own) < _LONGEST_PATH:
            return os.path.normpath(root + own)
    return None


def join_new(parent: str) -> str | None:
    path = os.path.join(parent, f"{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}")
    try:
        os.mkdir(path)
        _join(path)
    except OSError:
        remove(path)
        return None
    return path


def leave(path: str) -> None:
    with suppress(OSError):
        _join(os.path.dirname(path))
    remove(path)


def remove(path: str) -> None:
    """Removes a cgroup and those under it, except any that still hold a process."""
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def remove_abandoned(parent: str) -> None:
    """Removes the cgroups of keepers that no longer run."""
    with suppress(OSError):
        for name in os.listdir(parent):
            keeper = name.removeprefix(_PREFIX).partition("-")[0]
            if name.startswith(_PREFIX) and not os.path.exists(f"/proc/{keeper}"):
                remove(os.path.join(parent, name))


def members(path: str) -> set[int]:
    found: set[int] = set()
    for folder, _, _ in os.walk(path):
        with suppress(OSError), open(os.path.join(folder, "cgroup.procs")) as file:
            found.update(map(int, file))
    return found


def _join(path: str) -> None:
    with open(os.path.join(path, "cgroup.procs"), "w") as file:
        file.write("0")
