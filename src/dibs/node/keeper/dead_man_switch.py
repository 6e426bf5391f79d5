"""Has the kernel kill a fenced job when its keeper dies or stalls, with no process's help.

For each process group of the job, the keeper holds both ends of a pipe. Each end is set to send
that group SIGKILL when the other closes. When the keeper dies, one end closes before the other.
"""

import ctypes
import fcntl
import os
import signal
import struct
import time

from dibs.node.keeper import processes

# Looking for new process groups reads all of /proc, so it gets only this share of a core.
_MOST_CPU_SHARE = 0.02
_TIMER_ABSTIME, _SIGEV_SIGNAL = 1, 0

_librt = ctypes.CDLL("librt.so.1")


class DeadManSwitch:
    def __init__(self) -> None:
        self._pipes: dict[int, tuple[int, int]] = {}  # by process group
        self._next_scan = 0.0
        self._timer = ctypes.c_void_p()
        # A struct sigevent. Only SIGKILL ends a keeper that is suspended, or stuck on a disk.
        event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(64, b"\0")
        self._has_timer = not _librt.timer_create(
            time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)
        )

    def arm(self, group: int) -> None:
        self._pipes[group] = os.pipe()
        for end in self._pipes[group]:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def renew(self, deadline: float) -> None:
        """Arms the job's new groups, and has the keeper killed unless it renews by `deadline`."""
        if self._has_timer:
            when = struct.pack("llll", 0, 0, int(deadline), int(deadline % 1 * 1e9))
            _librt.timer_settime(self._timer, _TIMER_ABSTIME, when, None)
        if time.monotonic() < self._next_scan:
            return
        began = time.process_time()
        tree = processes.descendants([os.getpid()], processes.all_processes())
        groups = {process.group for process in tree}
        for group in self._pipes.keys() - groups:
            self._disarm(group)
        for group in groups - self._pipes.keys():
            try:
                self.arm(group)
            except OSError:  # the group has just ended, or no descriptor is left
                self._disarm(group)
        self._next_scan = time.monotonic() + (time.process_time() - began) / _MOST_CPU_SHARE

    def close(self) -> None:
        for group in list(self._pipes):
            self._disarm(group)
        if self._has_timer:
            _librt.timer_delete(self._timer)

    def _disarm(self, group: int) -> None:
        """Closes a group's pipe harmlessly: a scan can miss a group whose parent is ending."""
        ends = self._pipes.pop(group, ())
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in ends:
            os.close(end)
