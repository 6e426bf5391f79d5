"""A cgroup for each keeper, where the machine allows it, which no process of a job can leave.

A keeper joins once and its jobs inherit it, since moving between cgroups takes milliseconds.
"""

import os
from contextlib import suppress

_ROOTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
_PREFIX = "dibs-keeper-"
# Where a server or an agent is, once its cgroup has passed the memory controller on.
SERVER_LEAF = "dibs-server"
_LONGEST_PATH = 512  # a cgroup's path must fit in a record


def find_own() -> str | None:
    """Returns this process's cgroup (v2), if it may make others under it."""
    with suppress(OSError, StopIteration), open("/proc/self/cgroup") as file:
        own = next(line[3:].strip() for line in file if line.startswith("0::"))
        root = next(root for root in _ROOTS if os.path.exists(f"{root}/cgroup.controllers"))
        own = own.removesuffix(f"/{SERVER_LEAF}")
        if os.access(root + own, os.W_OK) and len(own) < _LONGEST_PATH:
            return os.path.normpath(root + own)
    return None


def new_path(parent: str) -> str:
    """Returns the path for a cgroup that counts as abandoned once this process has gone."""
    return os.path.join(parent, f"{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}")


def join_new(parent: str) -> str | None:
    path = new_path(parent)
    try:
        os.mkdir(path)
        join(path)
    except OSError:
        remove(path)
        return None
    return path


def leave(path: str) -> None:
    parent = os.path.dirname(path)
    for refuge in (parent, os.path.join(parent, SERVER_LEAF)):
        with suppress(OSError):
            join(refuge)
            break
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


def join(path: str, pid: int = 0) -> None:
    """Moves a process, by default this one, into the cgroup."""
    with open(os.path.join(path, "cgroup.procs"), "w") as file:
        file.write(str(pid))
