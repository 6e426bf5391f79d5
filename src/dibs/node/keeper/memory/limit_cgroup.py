"""A cgroup in which the kernel holds one job to its memory, below the cgroup that dibs was given.

In v2, a cgroup can pass the memory controller to its children only while it holds no process. So
dibs first moves its own into a child. systemd cannot start a service in such a cgroup, which the
unit that dibs writes therefore undoes at each stop, by running this module.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dibs.node.keeper import cgroup, processes
from dibs.node.keeper.memory.kernel_files import (
    MemoryCgroup,
    figure,
    memory_cgroup,
    number_in,
    read,
)
from dibs.node.keeper.memory.oom_killer import count_kills

_NEAR_LIMIT = 0.95


class LimitCgroup:
    def __init__(self, own: MemoryCgroup, folder: str, limit: int) -> None:
        self._own, self._limit = own, limit
        self.cgroup = own._replace(folder=folder)

    @classmethod
    def make(cls, limit: int, keepers: str | None, unit_resets: bool) -> "LimitCgroup | None":
        """Returns a new cgroup, or None where dibs may make none. `keepers` is this keeper's."""
        if (own := memory_cgroup()) is None or not (own.is_v1 or own.folder == keepers):
            return None
        given = own.folder if own.is_v1 else os.path.dirname(own.folder)
        try:
            if not own.is_v1:
                _pass_controller_on(given, unit_resets)
            cgroup.remove_abandoned(given)
            os.mkdir(folder := cgroup.new_path(given))
        except OSError:
            return None
        return cls(own, folder, limit)

    @contextmanager
    def entered(self) -> Iterator[bool]:
        """Puts the keeper inside while it starts the command, and yields whether it could.

        The limit is set once the keeper is out again, or the kernel might kill the keeper.
        """
        try:
            cgroup.join(self.cgroup.folder)
        except OSError:
            yield False
            return
        try:
            yield True
        finally:
            with suppress(OSError):
                cgroup.join(self._own.folder)
                self._set_limit()

    @property
    def has_kills(self) -> bool:
        return bool(count_kills(self.cgroup))

    @property
    def was_exceeded(self) -> bool:
        """Whether the kernel has killed a process for this limit, and not for another's."""
        folder = self.cgroup.folder
        if not self.has_kills:
            return False
        if self.cgroup.is_v1:
            most = number_in(f"{folder}/memory.max_usage_in_bytes") or 0
            return most >= self._limit * _NEAR_LIMIT
        return figure(read(f"{folder}/memory.events"), "oom") > 0

    def remove(self) -> None:
        cgroup.remove(self.cgroup.folder)

    def _set_limit(self) -> None:
        values = {"max": self._limit, "swap.max": 0}
        if self.cgroup.is_v1:
            values = dict.fromkeys(("limit_in_bytes", "memsw.limit_in_bytes"), self._limit)
        for name, value in values.items():
            with suppress(OSError):  # a kernel that does not count swap lacks the second
                _write(f"{self.cgroup.folder}/memory.{name}", str(value))


def remove_abandoned() -> None:
    """Removes the v1 cgroups of keepers that were killed. Those of v2 lie beside keepers' own."""
    if (own := memory_cgroup()) and own.is_v1:
        cgroup.remove_abandoned(own.folder)


def _pass_controller_on(given: str, unit_resets: bool) -> None:
    """Gives the cgroup's children the memory controller. Raises OSError if it may not."""
    if b"memory" in read(f"{given}/cgroup.subtree_control").split():
        return
    if b"memory" not in read(f"{given}/cgroup.controllers").split():
        raise PermissionError("it has no memory controller")
    if given.endswith(".service") and not unit_resets:
        raise PermissionError("systemd could not restart the service")
    inside = set(map(int, read(f"{given}/cgroup.procs").split()))
    if not (unit_resets or inside <= _processes_of_dibs()):
        raise PermissionError("it holds other programs")
    os.makedirs(leaf := f"{given}/{cgroup.SERVER_LEAF}", exist_ok=True)
    for pid in inside:
        with suppress(ProcessLookupError):
            cgroup.join(leaf, pid)
    _write(f"{given}/cgroup.subtree_control", "+memory")


def _processes_of_dibs() -> set[int]:
    """Returns every spawner, the server or agent of this keeper, and what that has started."""
    everyone = processes.all_processes()
    found = {p.pid for p in everyone if read(f"/proc/{p.pid}/comm").startswith(b"dibs-")}
    if (spawner := processes.read_process(os.getppid())) and spawner.pid in found:
        server = spawner.parent
        if b"dibs" in read(f"/proc/{server}/cmdline"):
            found |= {server, *(each.pid for each in processes.descendants([server], everyone))}
    return found


def reset_unit() -> None:
    """Takes the memory controller back from the children of the unit that this process is in."""
    own = memory_cgroup()
    if own and not own.is_v1 and own.folder.endswith(".service/.control"):
        with suppress(OSError):
            _write(f"{os.path.dirname(own.folder)}/cgroup.subtree_control", "-memory")


def _write(path: str, text: str) -> None:
    with open(path, "wb", 0) as file:
        file.write(text.encode())


if __name__ == "__main__":
    reset_unit()
