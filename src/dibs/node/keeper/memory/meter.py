"""Adds up the memory and the CPU time of an attempt's processes.

Memory is what the kernel cannot take back: anonymous and shared memory, resident or swapped. The
kernel's counters of that are cheap, but count a shared page once for each process. Dividing such
pages takes time in proportion to the memory, so it is done seldom, and in a thread. In between,
each process's share moves with its counter, which errs on the low side.
"""

import resource
import threading
import time
from typing import NamedTuple

from dibs.node.keeper.memory.kernel_files import figure, read
from dibs.node.keeper.memory.tree import ProcessUse, read_use

_PAGE, _HUGE_PAGE = resource.getpagesize(), 2 * 2**20
# The shares of a core that dividing pages may take: as a rule, and when much depends on it.
_USUAL_SHARE, _URGENT_SHARE = 0.002, 0.05
_YOUNG_SECONDS = 10.0  # a job this young gets the urgent share, since it may soon be over
# Pages are divided only if the counters leave this much in doubt.
_DOUBTFUL_SHARE, _DOUBTFUL_BYTES = 0.02, 4 * 2**20
_LEAST_UNSEEN_SECONDS = 0.2  # a smaller gap between two counts of CPU time is only their rounding

_Key = tuple[int, int, bool]


class _Division(NamedTuple):
    """How pages were shared at one moment."""

    # By process: how much of its private memory counts for other processes.
    discounts: dict[_Key, int]
    shared: int


class Meter:
    """Make it before the command starts, since a keeper's counters run on from job to job."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), _of_reaped_children()
        self.held = 0
        self.upper_bound = 0  # of `held`
        self._most_held = 0
        self.cpu_seconds = 0.0
        self._division = _Division({}, 0)
        self._new_division: _Division | None = None
        self._dividing: threading.Thread | None = None
        self._divided_at = self._division_seconds = 0.0
        self._high_water = self._most_files = self._most_possible = self._faults = 0
        self._huge_pages: int | None = None
        self._cgroup_offset: float | None = None

    @property
    def peak(self) -> int:
        """The most that was held at once.

        A process's high-water mark shows a spike between two samples, but includes mapped files
        and the keeper's own size before the exec. So it counts only as far as page faults bear
        it out.
        """
        return max(self._most_held, min(self._high_water - self._most_files, self._most_possible))

    def at_least(self, held: int) -> int:
        """Takes note that this much was held, as a cgroup has found. Returns the peak."""
        self._most_held = max(self._most_held, held)
        return self.peak

    def note_reaped(self, usage: resource.struct_rusage) -> None:
        self._high_water = max(self._high_water, usage.ru_maxrss * 1024)

    def update(self, uses: list[ProcessUse], huge_pages: int | None, is_urgent: bool) -> None:
        """Takes a sample. `huge_pages` counts those that the machine has ever handed out."""
        seconds, faults = _of_reaped_children()
        seconds += sum(use.cpu_seconds for use in uses) - self._before[0]
        faults += sum(use.faults for use in uses) - self._before[1]
        gained = max(0, faults - self._faults) * _PAGE
        if huge_pages is not None and self._huge_pages is not None:
            gained += (huge_pages - self._huge_pages) * _HUGE_PAGE
        self._most_possible = max(self._most_possible, self.held + gained)
        self._faults, self._huge_pages = faults, huge_pages
        self.cpu_seconds = max(self.cpu_seconds, seconds)
        self._high_water = max([self._high_water, *(use.high_water for use in uses)])
        self._most_files = max([self._most_files, *(use.files for use in uses)])

        uses = _with_memory_of_their_own(uses)
        self.held, self.upper_bound = self._estimate(uses), sum(use.held for use in uses)
        self._most_held = max(self._most_held, self.held)
        self._divide_if_due(uses, is_urgent)

    def compare_with_cgroup(self, seconds: float) -> None:
        """Takes a cgroup's count of CPU time, which also has children that nobody waited for."""
        if self._cgroup_offset is None:
            self._cgroup_offset = seconds - self.cpu_seconds
        elif seconds - self._cgroup_offset > self.cpu_seconds + _LEAST_UNSEEN_SECONDS:
            self.cpu_seconds = seconds - self._cgroup_offset

    def _estimate(self, uses: list[ProcessUse]) -> int:
        if division := self._new_division:
            self._division, self._new_division = division, None
        by_pid, known, discounts = {use.pid: use for use in uses}, self._division.discounts, {}
        for use in uses:
            # A new fork is taken to share all that its parent has.
            inherited = min(use.private, by_pid.get(use.parent, use).private) if use.is_fork else 0
            discounts[_key(use)] = known.get(_key(use), inherited)
        self._division = _Division(discounts, self._division.shared)
        private = sum(max(0, use.private - discounts[_key(use)]) for use in uses)
        shared = min(self._division.shared, sum(use.shared for use in uses))
        private = max([private, *(use.private for use in uses)])
        return private + max([shared, *(use.shared for use in uses)])

    def _divide_if_due(self, uses: list[ProcessUse], is_urgent: bool) -> None:
        now = time.monotonic()
        share = _URGENT_SHARE if is_urgent or now - self._began < _YOUNG_SECONDS else _USUAL_SHARE
        if (
            self.upper_bound - self.held > max(_DOUBTFUL_BYTES, self.held * _DOUBTFUL_SHARE)
            and not (self._dividing and self._dividing.is_alive())
            and (now - self._divided_at) * share >= self._division_seconds
        ):
            self._divided_at = now
            self._dividing = threading.Thread(target=self._divide, args=(uses,), daemon=True)
            try:
                self._dividing.start()
            except RuntimeError:  # no thread is to be had just now
                self._dividing = None

    def _divide(self, uses: list[ProcessUse]) -> None:
        began = time.thread_time()
        rollups = [read(f"/proc/{use.pid}/smaps_rollup") for use in uses]
        discounts, shared = {}, 0
        for before, rollup in zip(uses, rollups, strict=True):
            # What a process gave up meanwhile may have been counted again for another.
            after = read_use(before.pid)
            if after and _key(after) == _key(before) and b"Pss_Anon" in rollup:
                whole = figure(rollup, "Anonymous", "Swap")
                discounts[_key(before)] = whole - figure(rollup, "Pss_Anon", "SwapPss")
                shared += min(figure(rollup, "Pss_Shmem"), after.shared)
        self._division_seconds = time.thread_time() - began
        # A process that was forked meanwhile has no part in this division, and counts as new.
        self._new_division = _Division(self._division.discounts | discounts, shared)


def _key(use: ProcessUse) -> _Key:
    return use.pid, use.started, use.is_fork


def _with_memory_of_their_own(uses: list[ProcessUse]) -> list[ProcessUse]:
    """Leaves out each child of a vfork, whose figures are its parent's until it runs a program."""
    sizes = {use.pid: (use.private, use.files) for use in uses}
    return [use for use in uses if not (use.is_fork and sizes.get(use.parent) == sizes[use.pid])]


def _of_reaped_children() -> tuple[float, int]:
    """Returns the CPU seconds and the page faults of all that this keeper has waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, usage.ru_minflt + usage.ru_majflt
