"""Samples one attempt from time to time, and says when its memory calls for a stop."""

import math
import os
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dibs.node.keeper.memory import shortage
from dibs.node.keeper.memory.headroom import Headroom, measure_headroom
from dibs.node.keeper.memory.kernel_files import MemoryCgroup, figure, memory_cgroup, read
from dibs.node.keeper.memory.limit_cgroup import LimitCgroup
from dibs.node.keeper.memory.meter import Meter
from dibs.node.keeper.memory.oom_killer import DYING_SECONDS, KillDetector, KillPreference
from dibs.node.keeper.memory.shortage import Growth, Standing, StopLock
from dibs.node.keeper.memory.tree import ProcessTree, ProcessUse
from dibs.node.keeper.record import MemoryOrders, MemoryStop, Record, RunStatus

# A job is sampled at this share of its age, within these bounds.
_AGE_SHARE, _QUICKEST_SECONDS, _SLOWEST_SECONDS, _SLOWEST_IF_IDLE_SECONDS = 0.2, 0.01, 1.0, 5.0
# It is sampled sooner if a leak of this many bytes a second would use up the headroom by then.
_FASTEST_LEAK = 4 * 2**30
_QUICKEST_FOR_LIMIT_SECONDS = 0.1
# The shares of a core that sampling may take: as a rule, with little headroom, and as that shrinks.
_USUAL_SHARE, _URGENT_SHARE, _SHRINKING_SHARE = 0.005, 0.02, 0.25
_SHRUNK = 0.99
# A job over its hard limit is killed if it grows by this factor during its grace.
_GROWTH_IN_GRACE = 1.1
# How long a killed process may take to give its memory back.
_FREEING_SECONDS, _LONGEST_FREEING_SECONDS = 2.0, 30.0


class MemoryGuard:
    """Keeps the figures in an attempt's status up to date. Make it before the command starts."""

    def __init__(
        self, record: Record, status: RunStatus, orders: MemoryOrders | None, tree: ProcessTree
    ) -> None:
        self._record, self._status, self._orders, self._tree = record, status, orders, tree
        self._records, self._handle = os.path.split(record.path)
        self._limit = orders["asked"] if orders and orders["enforced"] else None
        self._meter, self._growth = Meter(), Growth(orders["asked"] if orders else None)
        self._preference, self._lock = KillPreference(), StopLock(self._records)
        self._limit_cgroup: LimitCgroup | None = None
        self._detector: KillDetector | None = None  # a job that ends at once needs none
        self._cgroup: MemoryCgroup | None = None
        self._keepers_cgroup = status["cgroup"]
        self._began = self._due = math.inf
        self._is_urgent = False
        self._spare = math.inf  # at the last sample
        self._saved: RunStatus = {}
        self.stop: MemoryStop | None = None
        self.must_kill = False  # the stop cannot wait for the end of the grace

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps the start of the command, which may get a cgroup for its limit."""
        made = None
        if self._orders and self._limit:
            made = LimitCgroup.make(self._limit, self._keepers_cgroup, self._orders["unit_resets"])
        if made is None:
            yield
        else:
            self._limit_cgroup = made
            with made.entered() as is_inside:
                if not is_inside:
                    made.remove()
                    self._limit_cgroup = None
                elif not made.cgroup.is_v1:
                    self._status["cgroup"] = made.cgroup.folder
                yield
        self._began = time.monotonic()
        self._due = self._began + _QUICKEST_SECONDS

    @property
    def cgroup_of_limit(self) -> str | None:
        return self._limit_cgroup.cgroup.folder if self._limit_cgroup else None

    def seconds_to_next_sample(self) -> float:
        return self._due - time.monotonic()

    def note_reaped(self, pid: int, wait_status: int, usage: resource.struct_rusage) -> None:
        self._meter.note_reaped(usage)
        if self._detector and os.waitstatus_to_exitcode(wait_status) != -signal.SIGKILL:
            self._detector.note_other_end(pid)

    def note_end_of_command(self) -> None:
        """Looks for a kill by the kernel at once, since a later one would be someone else's."""
        if self._detector and self._status.get("exit_code") != 0:
            self._measure(self._tree.read())

    def sample_if_due(self) -> None:
        if time.monotonic() < self._due:
            return
        began = time.thread_time()
        if self._detector is None:
            self._cgroup = memory_cgroup()
            self._detector = KillDetector(self._cgroup)
        # Read before the job, or memory that the job took in between would seem someone else's.
        room = measure_headroom(self._cgroup)
        uses = self._tree.read()
        self._measure(uses)
        self._is_urgent = bool(self._limit and self._meter.upper_bound > self._limit)
        self._check_limit()
        if room:
            self._check_shortage(room, uses, self._detector.counted_at)
        if self._status != self._saved:
            with suppress(OSError):
                self._record.write_status(self._status)
                self._saved = self._status.copy()
        self._due = time.monotonic() + self._pause(room, time.thread_time() - began)

    def close(self) -> None:
        """Takes the last figures, once no process is left."""
        if self._began < math.inf:
            self._measure([])
            self._check_limit()
        self._status.pop("standing", None)
        self._lock.release()
        if self._limit_cgroup:
            self._limit_cgroup.remove()

    def _measure(self, uses: list[ProcessUse]) -> None:
        meter, own = self._meter, self._limit_cgroup
        if self._detector is None:
            meter.update(uses, None, False)
        else:
            vmstat = read("/proc/vmstat")
            meter.update(uses, figure(vmstat, "thp_fault_alloc"), self._is_urgent)
            self._detector.update(uses, vmstat, meter.peak)
            if (folder := self._status["cgroup"]) and (stat := read(f"{folder}/cpu.stat")):
                keepers = time.process_time() if folder == self._keepers_cgroup else 0.0
                meter.compare_with_cgroup(figure(stat, "usage_usec") / 1e6 - keepers)
        self._status["peak_memory"] = meter.peak
        self._status["cpu_seconds"] = round(meter.cpu_seconds, 3)
        if (own and own.has_kills) or (self._detector and self._detector.has_struck):
            self._status["oom_killed"] = True

    def _check_limit(self) -> None:
        if not self._limit:
            return
        held = self._meter.held
        if self.stop:
            self.must_kill |= held > max(self._limit, self.stop["held"]) * _GROWTH_IN_GRACE
        elif held > self._limit:
            self._order_stop({"held": held, "asked": self._limit})
        elif self._limit_cgroup and self._limit_cgroup.was_exceeded:
            self._order_stop({"held": self._limit, "asked": self._limit})

    def _check_shortage(self, room: Headroom, uses: list[ProcessUse], last_kill: float) -> None:
        now = time.monotonic()
        own = self._growth.standing(self._meter.held, room, now)
        self._status["standing"] = own
        is_tight = room.spare < shortage.TIGHT * room.reserve
        self._is_urgent |= is_tight
        jobs = self._standings(own) if is_tight and own.excess > 0 and not self.stop else {}
        at_the_end = room._replace(spare=0)
        is_next = shortage.furthest_over(jobs, at_the_end, now) == self._handle
        self._preference.set(uses, is_next or bool(self.stop))
        if self.stop:
            self.must_kill |= room.spare <= self.stop.get("spare", room.reserve) / 2
            if self.must_kill:  # a process that cannot die must not hold up the next stop for good
                self._lock.release_after(_LONGEST_FREEING_SECONDS)
        elif now - last_kill > _FREEING_SECONDS and self._is_victim(jobs, room):
            self._stop_unless_relieved(own)

    def _stop_unless_relieved(self, own: Standing) -> None:
        """Orders the stop, unless another job is being stopped, or has just given memory back."""
        if not self._lock.acquire():
            return
        room = measure_headroom(self._cgroup)
        if not (room and self._is_victim(self._standings(own), room)):
            self._lock.release()
            return
        self._order_stop(
            {
                "held": own.held,
                "asked": own.asked,
                "spare": room.spare,
                "capacity": room.capacity,
                "of_cgroup": room.of_cgroup,
            }
        )
        self.must_kill = room.spare < room.reserve / 4

    def _standings(self, own: Standing) -> dict[str, Standing]:
        return shortage.read_standings(self._records) | {self._handle: own}

    def _is_victim(self, jobs: dict[str, Standing], room: Headroom) -> bool:
        return shortage.choose_victim(jobs, room, time.monotonic()) == self._handle

    def _order_stop(self, stop: MemoryStop) -> None:
        self.stop = stop
        # What a command left running is being stopped anyway, and does not change its outcome.
        if "ended_by_itself" not in self._status or "oom_killed" in self._status:
            self._status["memory_stop"] = stop
        self._status["peak_memory"] = self._meter.at_least(stop["held"])

    def _pause(self, room: Headroom | None, cost: float) -> float:
        """Returns the seconds until the next sample, given the CPU time that this one took."""
        slowest = _SLOWEST_IF_IDLE_SECONDS if self._tree.is_idle else _SLOWEST_SECONDS
        by_age = (time.monotonic() - self._began) * _AGE_SHARE
        pause = min(by_age, max(slowest, cost / _USUAL_SHARE))
        share = _URGENT_SHARE
        if room:
            pause = min(pause, max(room.spare - room.reserve, room.spare / 4) / _FASTEST_LEAK)
            if room.spare < self._spare * _SHRUNK:
                share = _SHRINKING_SHARE
            self._spare = room.spare
        if self._detector and self._detector.awaits_victim:
            pause = min(pause, DYING_SECONDS)
        if self._limit:
            to_limit = (self._limit - self._meter.held) / _FASTEST_LEAK
            pause = min(pause, max(to_limit, _QUICKEST_FOR_LIMIT_SECONDS))
        return max(pause, _QUICKEST_SECONDS, min(cost / share, by_age))
