"""Finds a keeper's descendants, and reads what each of them uses, at little cost."""

import os
import time
from typing import NamedTuple

from dibs.node.keeper import processes
from dibs.node.keeper.memory.kernel_files import figure, read

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x40
_LONGEST_WITHOUT_SEARCH_SECONDS = 30.0


class ProcessUse(NamedTuple):
    """What one process uses. Its sizes are in bytes, and count a page that it shares in full."""

    pid: int
    started: int
    parent: int
    is_fork: bool  # it has run no program of its own, so it shares pages with its parent
    cpu_seconds: float  # with that of the children that it has waited for
    faults: int  # page faults, likewise
    switches: int
    private: int  # anonymous memory, resident or swapped
    shared: int  # tmpfs and shared anonymous memory
    files: int
    high_water: int  # of all that is resident

    @property
    def held(self) -> int:
        return self.private + self.shared


def read_use(pid: int) -> ProcessUse | None:
    stat = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not (stat and (status := read(f"/proc/{pid}/status"))):
        return None
    return ProcessUse(
        pid=pid,
        started=int(stat[19]),
        parent=int(stat[1]),
        is_fork=bool(int(stat[6]) & _PF_FORKNOEXEC),
        cpu_seconds=sum(map(int, stat[11:15])) / _TICKS_PER_SECOND,
        faults=sum(map(int, stat[7:11])),
        switches=figure(status, "voluntary_ctxt_switches"),
        private=figure(status, "RssAnon" if b"\nRssAnon" in status else "VmRSS", "VmSwap"),
        shared=figure(status, "RssShmem"),
        files=figure(status, "RssFile"),
        high_water=figure(status, "VmHWM"),
    )


class ProcessTree:
    """A keeper's descendants. Make it before any job runs: it takes all that exists as foreign."""

    def __init__(self) -> None:
        # A foreign process never becomes a descendant, so it is read only once. The inode of its
        # folder tells it from a later process with the same id.
        self._foreign = _listing()
        self._last: list[ProcessUse] = []
        self._searched_at = 0.0
        self.is_idle = False  # no process had run since the reading before

    def read(self) -> list[ProcessUse]:
        """Returns what each descendant uses, parents first."""
        found = [use for each in self._last if (use := read_use(each.pid))]
        self.is_idle = bool(found) and found == self._last
        since_search = time.monotonic() - self._searched_at
        if not self.is_idle or since_search > _LONGEST_WITHOUT_SEARCH_SECONDS:
            known = {(use.pid, use.started): use for use in found}
            uses = (known.get((p.pid, p.started)) or read_use(p.pid) for p in self._search())
            found = [use for use in uses if use]
        self._last = found
        return found

    def leave_out(self, pids: list[int]) -> None:
        """Takes these children of the keeper as foreign, since they are not the job's."""
        self._foreign |= {(pid, inode) for pid, inode in _listing() if pid in pids}

    def _search(self) -> list[processes.Process]:
        self._searched_at, listing = time.monotonic(), _listing()
        self._foreign &= listing
        unknown = dict(listing - self._foreign)
        found = [process for pid in unknown if (process := processes.read_process(pid))]
        ours = processes.descendants([os.getpid()], found)
        if others := set(found).difference(ours):
            # Only a chain of parents that ends at a foreign process proves one foreign.
            roots = {0, *(pid for pid, _ in self._foreign)} - {os.getpid()}
            self._foreign |= {(p.pid, unknown[p.pid]) for p in processes.descendants(roots, others)}
        return ours


def _listing() -> set[tuple[int, int]]:
    with os.scandir("/proc") as entries:
        return {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}
