"""Runs a command beside a job, as `dibs exec` asks, in a fork of the job's keeper.

The fork is a subreaper, so all that the command starts stays below it. That tells those processes
from the job's own, and lets the fork end them.
"""

import json
import math
import os
import resource
import select
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any, NamedTuple

from dibs.node.keeper import cgroup, processes
from dibs.node.keeper.access import wire
from dibs.node.keeper.access.job_input import JobInput
from dibs.node.keeper.access.wire import Caller
from dibs.node.keeper.command import CannotStart, JobAccount, spawn
from dibs.node.keeper.record import Order
from dibs.node.keeper.signals import Signals

# From the hang-up of the command's processes to their SIGKILL.
GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.02
_MOST_LEFT_IN_PIPE = 2**20
_JOB_ENDED = "the job has ended, or is being stopped"


class JobSetting(NamedTuple):
    """All that a command takes over from the job that it runs beside."""

    order: Order
    env: dict[str, str]
    account: JobAccount | None
    memory_cgroup: str | None  # if the job has a hard limit


def fork_for(caller: Caller, request: dict[str, Any], job: JobSetting) -> int:
    """Forks a process that takes over the connection and runs the command. Returns its id."""
    # Until the fork has handlers of its own, a signal meant for it would wake the keeper.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        if pid := os.fork():
            with suppress(OSError):  # the fork does so too, and either may come first
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            # The keeper's descriptors hold locks, which must go when the keeper does.
            os.closerange(3, caller.fd)
            os.closerange(caller.fd + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
            signals = Signals()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            processes.set_name("dibs-exec")
            processes.become_subreaper()
            _SideCommand(caller, signals).run(request, job)
        finally:
            os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _SideCommand:
    def __init__(self, caller: Caller, signals: Signals) -> None:
        self._caller, self._signals = caller, signals
        self._input: JobInput | None = None
        self._unwritten = b""
        self._outputs: dict[int, int] = {}  # the kind of frame, by descriptor
        self._main: subprocess.Popen[bytes] | None = None

    def run(self, request: dict[str, Any], job: JobSetting) -> None:
        try:
            self._main = main = self._start(request, job)
        except CannotStart as error:
            self._caller.tell(exit_code=error.exit_code, error=str(error))
            return self._caller.finish_sending()
        self._signals.sources.append(self)
        self.serve({})
        while self._reap() and main.returncode is None:
            if self._caller.is_gone or self._signals.terminating:
                break
            self._signals.sleep(math.inf)
        code = main.returncode
        self._signals.sources.clear()
        self._stop_processes()
        for descriptor in list(self._outputs):
            for _ in range(_MOST_LEFT_IN_PIPE // 4096):  # an outsider may write on
                if not self._copy(descriptor):
                    break
        if code is None:
            self._caller.tell(signal=signal.SIGHUP, error=_JOB_ENDED)
        elif code < 0:
            self._caller.tell(signal=-code)
        else:
            self._caller.tell(exit_code=code)
        return self._caller.finish_sending()

    def events(self) -> dict[int, int]:
        wanted = {self._caller.fd: self._caller.events(not self._unwritten)}
        if not self._caller.is_backed_up:
            wanted |= dict.fromkeys(self._outputs, select.POLLIN)
        if self._input and self._unwritten:
            wanted[self._input.ours] = wanted.get(self._input.ours, 0) | select.POLLOUT
        return wanted

    def seconds_to_next_step(self) -> float:
        return math.inf

    def serve(self, ready: dict[int, int]) -> None:
        self._caller.serve(ready.get(self._caller.fd, 0))
        self._take_input()
        for descriptor in self._outputs.keys() & ready.keys():
            if ready[descriptor] & ~select.POLLOUT:
                self._copy(descriptor)

    def _start(self, request: dict[str, Any], job: JobSetting) -> subprocess.Popen[bytes]:
        if job.memory_cgroup:
            with suppress(OSError):
                cgroup.join(job.memory_cgroup)
        # If memory runs out, the kernel is to kill the command and not the job.
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
        size = request.get("size")
        if size or request.get("input"):
            self._input = JobInput(size, job.account)
        if self._input and size:
            self._outputs[self._input.ours] = wire.OUTPUT
            output = errors = self._input.theirs
        else:
            output, errors = (self._pipe(kind, job) for kind in (wire.OUTPUT, wire.ERROR_OUTPUT))
        order = job.order.copy()
        order["command"], order["shell"] = request["command"], request.get("shell", False)
        stdin = self._input.theirs if self._input else None
        return spawn(order, job.env | request.get("env", {}), job.account, output, errors, stdin)

    def _pipe(self, kind: int, job: JobSetting) -> int:
        """Opens a pipe for one kind of output, and returns its write end."""
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        if job.account:
            os.fchown(write_end, job.account.uid, job.account.gid)
        self._outputs[read_end] = kind
        return write_end

    def _take_input(self) -> None:
        frames = self._caller.frames()
        while True:
            if self._input and self._unwritten:
                self._unwritten = self._unwritten[self._input.write(self._unwritten) :]
            if self._unwritten or not (frame := next(frames, None)):
                return
            if self._input is None:
                continue
            if frame[0] == wire.INPUT:
                self._unwritten = frame[1]
            elif frame[0] == wire.RESIZE:
                self._input.resize(*json.loads(frame[1]))
            elif frame[0] == wire.END_OF_INPUT:
                self._input.end()

    def _copy(self, descriptor: int) -> bool:
        """Passes on a piece of output. Returns whether there was one."""
        try:
            piece = os.read(descriptor, wire.PIECE_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # the terminal has been hung up
            piece = b""
        if piece:
            self._caller.send(self._outputs[descriptor], piece)
        else:
            del self._outputs[descriptor]
        return bool(piece)

    def _stop_processes(self) -> None:
        """Ends all that is left. Its input stays open, so none of it sees a false end of file."""
        due, numbers = time.monotonic() + GRACE_SECONDS, [signal.SIGHUP, signal.SIGTERM]
        while self._reap():
            left = processes.descendants([os.getpid()], processes.all_processes())
            for number in [signal.SIGKILL] if time.monotonic() >= due else numbers:
                processes.signal_each(left, number)
            numbers = []
            self._signals.sleep(_POLL_SECONDS)

    def _reap(self) -> bool:
        """Reaps the children that have ended. Returns whether any are still alive."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._main and ended[0] == self._main.pid:
                    self._main.returncode = os.waitstatus_to_exitcode(ended[1])
            return True
        return False
