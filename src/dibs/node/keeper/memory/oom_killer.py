"""The kernel's out-of-memory killer: telling whether it struck a job, and steering it to one."""

import os
import re
import time
from contextlib import suppress

from dibs.node.keeper.memory.kernel_files import MemoryCgroup, figure, memory_cgroup_name, read
from dibs.node.keeper.memory.tree import ProcessUse
from dibs.node.keeper.processes import read_link

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's log names processes by their ids there
_VICTIM = re.compile(rb"^(\d+),.*Killed process (\d+) ")
_FIRST_USER_PRIORITY = 8  # the kernel's own records have lower ones
# The kernel picks the largest process, and one that is smaller than this is not it.
_LEAST_VICTIM_BYTES = 16 * 2**20
DYING_SECONDS = 0.2  # a kill is counted a moment before its victim lets go of its memory
_FIRST_CHOICE = b"1000"


def count_kills(cgroup: MemoryCgroup | None) -> int | None:
    """Returns how many of a cgroup's processes the kernel has killed, if it counts them."""
    if cgroup is None:
        return None
    text = read(f"{cgroup.folder}/{'memory.oom_control' if cgroup.is_v1 else 'memory.events'}")
    return figure(text, "oom_kill") if b"oom_kill " in text else None


class KillDetector:
    """Tells whether the kernel killed a process of a job that has no memory cgroup of its own.

    It did if its count of kills rose just as the job lost a process, and its log names that
    process. Where the log cannot be read, the process must have been large.
    """

    def __init__(self, cgroup: MemoryCgroup | None) -> None:
        self._cgroup, self._cgroup_name = cgroup, memory_cgroup_name("self")
        self._counts: tuple[int, int | None] | None = None  # the machine's, and the cgroup's
        self._has_left_cgroup = False
        self._sizes: dict[int, int] = {}
        self.awaits_victim = False  # a kill was counted, and its victim may yet turn out to be ours
        self.counted_at = float("-inf")  # when a kill was last seen, whomever it struck
        self.has_struck = False

    def note_other_end(self, pid: int) -> None:
        """Takes note of a process that ended by anything but SIGKILL."""
        self._sizes.pop(pid, None)

    def update(self, uses: list[ProcessUse], vmstat: bytes, peak: int) -> None:
        now, before = time.monotonic(), self._counts
        self._counts = figure(vmstat, "oom_kill"), count_kills(self._cgroup)
        which = 0 if self._has_left_cgroup or self._counts[1] is None else 1
        if before and (self._counts[which] or 0) > (before[which] or 0):
            self.counted_at, self.awaits_victim = now, True
        sizes = {use.pid: use.held for use in uses if use.held}
        if self.awaits_victim and (lost := self._sizes.keys() - sizes.keys()):
            if (victims := _logged_victims()) is not None:
                self.has_struck |= not lost.isdisjoint(victims)
            else:
                # The last process may have grown since its last sample, which the peak then shows.
                size = max(self._sizes[pid] for pid in lost) if sizes else peak
                self.has_struck |= size >= _LEAST_VICTIM_BYTES
        self._sizes = sizes
        self.awaits_victim &= now - self.counted_at < DYING_SECONDS
        if sizes and not self._has_left_cgroup:
            name = memory_cgroup_name(max(sizes, key=sizes.__getitem__))
            # A process that is exiting shows no cgroup, or the root.
            self._has_left_cgroup = name != self._cgroup_name and len(name[1]) > 1


def _logged_victims() -> list[int] | None:
    """Returns the processes that the kernel's log says it killed, or None if that cannot tell."""
    if read_link("/proc/self/ns/pid") != _FIRST_PID_NAMESPACE:
        return None
    found = []
    with suppress(OSError), open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as log:
        while record := log.read(8192):
            if (match := _VICTIM.match(record)) and int(match[1]) < _FIRST_USER_PRIORITY:
                found.append(int(match[2]))
    return found or None


class KillPreference:
    """Makes a job the kernel's first choice for a time, in case memory runs out before it stops."""

    def __init__(self) -> None:
        self._former: dict[int, bytes] = {}

    def set(self, uses: list[ProcessUse], is_first_choice: bool) -> None:
        if is_first_choice:
            for use in uses:
                if use.pid not in self._former:
                    self._former[use.pid] = read(_score_path(use.pid)).strip()
                    _write_score(use.pid, _FIRST_CHOICE)
        elif self._former:
            own = read(_score_path("self"))
            for use in uses:
                # A process that was started meanwhile has inherited the raised score.
                former = self._former.get(use.pid, _FIRST_CHOICE)
                if read(_score_path(use.pid)).strip() == _FIRST_CHOICE:
                    _write_score(use.pid, own if former == _FIRST_CHOICE else former)
            self._former = {}


def _score_path(pid: int | str) -> str:
    return f"/proc/{pid}/oom_score_adj"


def _write_score(pid: int, score: bytes) -> None:
    with suppress(OSError), open(_score_path(pid), "wb", 0) as file:
        file.write(score)
