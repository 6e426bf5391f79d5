"""Runs one attempt: starts its command, watches it, and sees all of its processes out."""

import errno
import math
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing, nullcontext, suppress

from dibs.node.keeper import gpu_locks, launchers, process_setup, processes
from dibs.node.keeper.command import CannotStart, JobAccount, spawn
from dibs.node.keeper.dead_man_switch import Lifeline
from dibs.node.keeper.lease import Lease
from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.logs.output_pipe import OutputPipe
from dibs.node.keeper.record import Order, Record, RunStatus
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.stopping.sequence import StopSequence

# At shutdown a job and its keeper get SIGTERM at nearly the same moment, in either order.
_SHUTDOWN_SKEW_SECONDS = 0.1
# A job that fails sooner than this is taken at its word, so that short ones follow at once.
_BRIEF_SECONDS = 1.0
# A job that has ended by then is spared the cost of the precautions that a long one needs.
_PRECAUTIONS_AFTER_SECONDS = 0.01
_RETRY_SECONDS = 1.0
_PASSING_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.ENFILE, errno.ENOMEM)
_MOST_NAMED = 5


class Supervisor:
    def __init__(
        self,
        record: Record,
        order: Order,
        signals: Signals,
        cgroup: str | None,
        spawner: socket.socket,
    ) -> None:
        self._record, self._signals, self._spawner = record, signals, spawner
        self._order = order
        self._state: RunStatus = {"cgroup": cgroup}
        self._lease = Lease(self._order.get("lease"), self._order["options"]["grace"])
        self._account: JobAccount | None = None
        self._env: dict[str, str] = {}
        self._main: subprocess.Popen[bytes] | None = None
        self._lifeline: Lifeline | None = None
        self._began = math.inf

    def run(self) -> RunStatus:
        self._note()
        if self._record.stop_requested:
            return self._state
        with gpu_locks.holding(self._order["gpu_locks"]) as got_them:
            if not got_them:
                return self._state | {"gpu_taken": True}
            try:
                if log := self._prepare():
                    with closing(log):
                        self._run_command(log)
                    if log.lost_bytes:
                        self._state["lost_output"] = log.lost_bytes
            except CannotStart as error:
                return self._state | {"error": str(error), "exit_code": error.exit_code}
        return self._state

    def _prepare(self) -> Log | None:
        """Returns its log, or None if it was stopped first."""
        if (name := self._order.get("account")) is not None:
            self._account = JobAccount(name)
        while (log := self._prepare_files()) is None:
            if not self._wait_to_try_again():
                return None
        return log

    def _await_room(self, log: Log) -> bool:
        """Waits while the job's output would be lost. False if it was stopped first."""
        if log.has_room:
            return True
        log.say("the disk that holds the logs is full; the job will start when it has room")
        while self._wait_to_try_again():
            if log.has_room:
                return True
        return False

    def _wait_to_try_again(self) -> bool:
        self._signals.sleep(_RETRY_SECONDS)
        return not (self._record.stop_requested or self._signals.terminating)

    def _run_command(self, log: Log) -> None:
        if not self._await_room(log) or self._lease.must_stop():
            return
        with ExitStack() as stack:
            output = stack.enter_context(closing(OutputPipe(*os.pipe(), log)))
            if self._order.get("lease"):
                self._lifeline = stack.enter_context(closing(Lifeline()))
                self._tell_spawner(output)
            try:
                self._start(output)
            except CannotStart as error:
                log.say(str(error))
                raise
            self._watch(output, log)
            leftovers = self._see_out(output)
        if leftovers:
            self._tell_of_leftovers(leftovers, log)

    def _start(self, output: OutputPipe) -> None:
        if account := self._account:  # or it could not open /dev/stdout
            os.fchown(output.write_end, account.uid, account.gid)
        self._main = spawn(self._order, self._env, account, output.write_end)
        if self._lifeline:
            self._lifeline.tie(self._main.pid)
        self._began = time.monotonic()
        self._state |= {"started_at": time.time(), "output": output.name}
        if main := processes.read_process(self._main.pid):
            self._state |= {"pid": main.pid, "pid_started": main.started}
        self._note()

    def _tell_spawner(self, output: OutputPipe) -> None:
        """The spawner then holds the pipe, and sees the job out if this keeper dies."""
        with suppress(OSError):
            socket.send_fds(self._spawner, [os.fsencode(self._record.path)], [output.read_end])

    def _prepare_files(self) -> Log | None:
        """Returns its log, or None while the disk is full, which is no fault of the job."""
        try:
            files, account = self._order["files"], self._account
            if account and files:
                account.hand_over(files)
            else:
                _write(files)
            self._env = self._prepare_environment()
            return Log(self._order["log"])
        except OSError as error:
            if error.errno in _PASSING_TROUBLE:
                return None
            raise CannotStart(f"dibs cannot write its files: {error}") from None

    def _prepare_environment(self) -> dict[str, str]:
        """The job's variables, with the temporary folders that they name."""
        order, account = self._order, self._account
        env = (account.plain_env if account else {}) | order["env"]
        process_setup.remove_private_folders(
            self._state.pop("private_folders", [])
        )  # of a last try
        with account.assumed() if account else nullcontext():
            process_setup.mend_temporary_folders(env, order["cwd"], self._private_folder)
            if "hook" in order and launchers.needs_hook(order["command"], order["hook"], env):
                launchers.install_hook(self._private_folder(), order["hook"], env)
        return env

    def _private_folder(self) -> str:
        folder = process_setup.make_private_folder()
        self._state.setdefault("private_folders", []).append(folder)
        return folder

    def _watch(self, output: OutputPipe, log: Log) -> None:
        """Waits until the command ends or must be stopped."""
        output.copy_for(min(_PRECAUTIONS_AFTER_SECONDS, self._seconds_left()), self._signals)
        if self._reap():
            self._tell_spawner(output)
            log.set_room_aside()
        while self._reap() and self._main_runs:
            self._check_time_limit()
            if self._signals.terminating:
                self._state["lost"] = "its keeper was told to terminate, as at a shutdown"
            elif self._lease.must_stop():
                self._state["lost"] = "it is fenced, and its worker had no word from the server"
            if self._record.stop_requested or "lost" in self._state or "timed_out" in self._state:
                return
            self._sleep(self._seconds_left(), output)
        self._state["ended_by_itself"] = True
        self._allow_for_shutdown(time.monotonic() - self._began)

    def _allow_for_shutdown(self, ran: float) -> None:
        """A job that saves its work and exits 0 at a shutdown has not completed."""
        failed = self._state.get("exit_code") != 0
        terminated = self._state.get("signal") == signal.SIGTERM
        if terminated or (failed and ran > _BRIEF_SECONDS):
            until = time.monotonic() + _SHUTDOWN_SKEW_SECONDS
            while not self._signals.terminating and time.monotonic() < until:
                self._signals.sleep(until - time.monotonic())
        if self._signals.terminating:
            self._state["lost"] = "it was terminated together with its keeper, as at a shutdown"

    def _see_out(self, output: OutputPipe) -> list[str]:
        """Stops every process. Returns the titles of those that outlived the command's own end.

        Orphans come to the keeper, so having no children means that nothing is left.
        """
        if not self._reap():
            return []
        self._note()
        options, ended = self._order["options"], not self._main_runs
        with closing(StopSequence(options["stop_signal"], options["grace"], ended)) as stop:
            while self._reap():
                self._check_time_limit()
                tree = processes.descendants([os.getpid()], processes.all_processes())
                pause = stop.advance(tree, self._lease.seconds_to_kill())
                if stop.is_killing:
                    # The command leads a session of its own, so its groups hold only its processes.
                    processes.kill_groups(tree)
                self._sleep(pause, output)
        return stop.stopped if ended else []

    def _tell_of_leftovers(self, titles: list[str], log: Log) -> None:
        counted = [t if n == 1 else f"{t} ({n} processes)" for t, n in Counter(titles).items()]
        named = ", ".join(counted[:_MOST_NAMED])
        if len(counted) > _MOST_NAMED:
            named += f" and {len(counted) - _MOST_NAMED} more"
        self._state["left_running"] = named
        log.say(f"the command has ended, so what it left running was stopped: {named}")

    def _sleep(self, seconds: float, output: OutputPipe) -> None:
        if self._lifeline:
            self._lifeline.renew(self._lease.keepers_deadline())
        output.copy_for(min(seconds, self._lease.seconds_to_next_look()), self._signals)

    def _seconds_left(self) -> float:
        limit = self._record.new_time_limit or self._order["options"]["time_limit"] or math.inf
        return self._began + limit - time.monotonic()

    def _check_time_limit(self) -> None:
        if self._main_runs and self._seconds_left() <= 0:
            self._state["timed_out"] = True

    @property
    def _main_runs(self) -> bool:
        return self._main is not None and self._main.returncode is None

    def _reap(self) -> bool:
        """Collects the children that have ended. True while others live."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if os.WIFSTOPPED(status):  # a process that a stop is tracing
                continue
            if self._main and self._main_runs and pid == self._main.pid:
                self._main.returncode = code = os.waitstatus_to_exitcode(status)
                self._state |= {"exit_code": code} if code >= 0 else {"signal": -code}

    def _note(self) -> None:
        """Progress helps whoever cleans up if this keeper dies, but the job does not need it."""
        with suppress(OSError):
            self._record.write_state(self._state)


def _write(files: dict[str, str]) -> None:
    for path, text in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(text.encode())
