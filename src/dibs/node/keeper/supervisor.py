"""Runs one attempt: starts its command, watches it, and stops all of its processes."""

import errno
import math
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing, nullcontext, suppress

from dibs.node.keeper import gpu_locks, launcher_hook, process_setup, processes
from dibs.node.keeper.access.side_command import JobSetting
from dibs.node.keeper.access.ways_in import WaysIn
from dibs.node.keeper.command import CannotStart, JobAccount, spawn
from dibs.node.keeper.dead_man_switch import DeadManSwitch
from dibs.node.keeper.lease import Lease
from dibs.node.keeper.logs.log import Log, SpareLog
from dibs.node.keeper.logs.output_files import OutputFiles
from dibs.node.keeper.logs.output_pipe import OutputPipe
from dibs.node.keeper.memory.guard import MemoryGuard
from dibs.node.keeper.memory.tree import ProcessTree
from dibs.node.keeper.record import Order, Record, RunStatus
from dibs.node.keeper.result_file import RESULT_VARIABLE, ResultFolder
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.stopping.runner_stop import stop_for
from dibs.node.keeper.stopping.warning import LimitWarning

# At shutdown a job and its keeper get SIGTERM at nearly the same moment, in either order.
_SHUTDOWN_SKEW_SECONDS = 0.1
# After a quicker failure than this, no shutdown is waited for, so the next job starts at once.
_BRIEF_SECONDS = 1.0
# Only a job that runs this long pays for registering with the spawner and reserving log room.
_PRECAUTIONS_AFTER_SECONDS = 0.01
_RETRY_SECONDS = 1.0
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.ENFILE, errno.ENOMEM)
_MOST_NAMED = 5


class Supervisor:
    def __init__(
        self,
        record: Record,
        order: Order,
        signals: Signals,
        cgroup: str | None,
        spawner: socket.socket,
        tree: ProcessTree,
        hook: launcher_hook.HookFolder,
        spare_log: SpareLog,
    ) -> None:
        self._record, self._signals, self._spawner = record, signals, spawner
        self._order, self._tree, self._hook = order, tree, hook
        self._spare_log = spare_log
        self._status: RunStatus = {"cgroup": cgroup}
        self._lease = Lease(self._order.get("lease"), self._order["options"]["grace"])
        self._memory = MemoryGuard(record, self._status, order.get("memory"), tree)
        self._account: JobAccount | None = None
        self._env: dict[str, str] = {}
        self._results = ResultFolder()
        self._folder_locks = ExitStack()
        self._main: subprocess.Popen[bytes] | None = None
        self._switch: DeadManSwitch | None = None
        self._began = math.inf
        self._held: list[int] = []  # the descriptors that the spawner has copies of
        self._access: WaysIn | None = None  # a job that nobody enters has none
        self._files: OutputFiles | None = None
        self._errors: OutputPipe | None = None  # if standard error goes to a file of its own
        self._log_only: OutputPipe | None = None  # for what a runner keeps out of those files
        self._warning = LimitWarning(order["options"])
        self._stop_note: str | None = None  # the last line of its files

    def run(self) -> RunStatus:
        """Runs the attempt until none of its processes is left, and returns its result."""
        self._save_progress()
        if self._record.stop_requested:
            return self._status
        with gpu_locks.holding(self._order["gpu_locks"], self._order.get("gpu_mark")) as locked:
            if not locked:
                return self._status | {"gpu_taken": True}
            try:
                if log := self._prepare():
                    with closing(log):
                        self._run_command(log)
                    if self._files and self._main and self._files.failure:
                        self._status["file_failure"] = self._files.failure
                    if log.lost_bytes:
                        self._status["lost_output"] = log.lost_bytes
            except CannotStart as error:
                return self._status | {"error": str(error), "exit_code": error.exit_code}
            finally:
                self._results.close()
                self._folder_locks.close()
        return self._status

    def _prepare(self) -> Log | None:
        """Looks up the account and writes the files. Returns the log, or None if stopped first."""
        if (name := self._order.get("account")) is not None:
            self._account = JobAccount(name)
        while (log := self._prepare_files()) is None:
            if not self._wait_to_try_again():
                return None
        return log

    def _await_room(self, log: Log) -> bool:
        """Waits until the log's disk has room. Returns False if the job is stopped first."""
        if log.has_room:
            return True
        log.say("the disk that holds the logs is full; the job will start when it has room")
        while self._wait_to_try_again():
            if log.has_room:
                return True
        return False

    def _wait_to_try_again(self) -> bool:
        self._signals.sleep(_RETRY_SECONDS)
        return not self._is_called_off()

    def _is_called_off(self) -> bool:
        return self._record.stop_requested or self._signals.terminating

    def _run_command(self, log: Log) -> None:
        if not self._await_room(log) or self._lease.must_stop():
            return
        with ExitStack() as stack:
            try:
                if OutputFiles.are_wanted(self._order) and not self._open_files(log, stack):
                    return
                stack.callback(self._close_access)
                output = stack.enter_context(closing(self._open_output(log)))
                if self._files:
                    self._connect_files(self._files, output, log, stack)
                stack.callback(self._memory.close)
                if self._order.get("lease"):
                    self._switch = stack.enter_context(closing(DeadManSwitch()))
                if self._switch or self._access:
                    self._register_with_spawner(output)
                self._start(output)
            except CannotStart as error:
                log.say(str(error))
                if self._files:
                    self._files.say(str(error))
                raise
            if self._record.may_pass_on:
                self._spare_log.make(os.path.dirname(self._order["log"]))
            self._watch(output, log)
            self._stop_note = self._describe_stop()
            leftovers = self._stop_processes(output)
        if "memory_stop" in self._status:
            log.say("the job was stopped for its memory; `dibs show` has the figures")
        if "idle_for" in self._status:
            log.say("the job was stopped, since it was left detached and idle")
        if leftovers:
            self._report_leftovers(leftovers, log)

    def _describe_stop(self) -> str | None:
        """Returns what a batch script's output should end with, if the script is being stopped.

        Its file is all that its owner reads. Any other job's file may be data, and gets no line.
        """
        if "ended_by_itself" in self._status or not self._order.get("runner"):
            return None
        stopped = f"the job was stopped at {time.strftime('%Y-%m-%dT%H:%M:%S')}"
        if "timed_out" in self._status:
            return f"{stopped} due to time limit"
        cause = " for its memory" if self._memory.stop else ""
        return f"{stopped}{cause}; `dibs show` says more"

    def _note_stop_in(self, files: OutputFiles) -> None:
        if self._stop_note:
            files.say(self._stop_note)

    def _open_files(self, log: Log, stack: ExitStack) -> bool:
        """Opens the job's `output` and `error` files. Returns False if it is stopped first."""
        append = self._order["options"]["append_output"]
        self._files = files = OutputFiles(self._order, append, self._account, log, self._signals)
        stack.callback(files.close)
        stack.callback(self._note_stop_in, files)  # which comes after the pipes have been emptied
        self._tree.leave_out(files.pids)
        return files.await_opening(self._is_called_off) and not self._lease.must_stop()

    def _connect_files(
        self, files: OutputFiles, output: OutputPipe, log: Log, stack: ExitStack
    ) -> None:
        output.file = files.output
        if files.error:
            self._errors = errors = stack.enter_context(closing(self._new_pipe(log)))
            errors.file, self._status["errors"] = files.error, errors.name
            stack.enter_context(self._signals.serving(errors))
        if self._order.get("runner"):
            self._log_only = stack.enter_context(closing(self._new_pipe(log)))
            stack.enter_context(self._signals.serving(self._log_only))

    def _open_output(self, log: Log) -> OutputPipe:
        """Opens what the job writes to and, if it is interactive, what it reads from."""
        if self._order["options"].get("interactive"):
            self._access = access = WaysIn(self._record.path, self._signals)
            access.open_console(self._order, self._account, log, self._register_input_end)
            if access.terminal:
                return access.terminal
        output = self._new_pipe(log)
        self._status["output"] = output.name
        return output

    def _new_pipe(self, log: Log) -> OutputPipe:
        pipe = OutputPipe(*os.pipe(), log)
        if account := self._account:  # the job must own the pipe to open /dev/stdout
            os.fchown(pipe.write_end, account.uid, account.gid)
        return pipe

    def _start(self, output: OutputPipe) -> None:
        stdin = self._access.stdin if self._access else None
        out, errors = output.write_end, (self._errors or output).write_end
        order, log = self._order, self._log_only.write_end if self._log_only else None
        with self._memory.starting():
            self._main = spawn(
                order, self._env, self._account, out, errors, stdin, order.get("runner"), log
            )
        if self._switch:
            self._switch.arm(self._main.pid)
        self._began = time.monotonic()
        self._status |= {"started_at": time.time()}
        if main := processes.read_process(self._main.pid):
            self._status |= {"pid": main.pid, "pid_started": main.started}
        self._save_progress()

    def _register_with_spawner(self, output: OutputPipe) -> None:
        """Gives the spawner the job's pipes and record, for use if this keeper dies."""
        outputs = [pipe.read_end for pipe in (output, self._errors) if pipe]
        self._have_held([*outputs, *(self._access.input_pipes if self._access else ())])

    def _have_held(self, descriptors: list[int]) -> None:
        """Has the spawner hold these descriptors, in place of those that it held."""
        self._held = descriptors
        with suppress(OSError):
            socket.send_fds(self._spawner, [os.fsencode(self._record.path)], descriptors)

    def _register_input_end(self) -> None:
        """Has the spawner drop the job's input pipe, so that the job reads its end of file."""
        self._have_held(self._held[: 2 if self._errors else 1])

    def _listen_if_wanted(self) -> None:
        if self._signals.socket_wanted:
            self._signals.socket_wanted = False
            self._access = self._access or WaysIn(self._record.path, self._signals)
            limit, runner = self._memory.cgroup_of_limit, self._order.get("runner")
            secret = runner["secret_variables"] if runner else ()
            env = {name: value for name, value in self._env.items() if name not in secret}
            self._access.listen(JobSetting(self._order, env, self._account, limit))

    def _close_access(self) -> None:
        if self._access:
            self._access.close()
            self._have_held([])  # or a terminal, and what was typed into it, would outlast its job

    def _prepare_files(self) -> Log | None:
        """Writes the job's files and opens its log. Returns None if it must be tried again."""
        try:
            files, account = self._order["files"], self._account
            if account and files:
                account.write_files(files)
            else:
                _write_files(files)
            self._env = self._prepare_environment()
            return Log(self._order["log"], self._spare_log)
        except OSError as error:
            if error.errno in _TRANSIENT_ERRORS:  # a full disk is not the job's fault
                return None
            raise CannotStart(f"dibs cannot write its files: {error}") from None

    def _prepare_environment(self) -> dict[str, str]:
        """Returns the job's variables, after making the temporary folders that they name."""
        order, account = self._order, self._account
        env = (account.plain_env if account else {}) | order["env"]
        # An earlier try may have made some folders.
        process_setup.remove_private_folders(self._status.pop("private_folders", []))
        if self._hook.path:  # it goes with this attempt, unless the keeper keeps it again
            self._status["private_folders"] = [self._hook.path]
        with account.assumed() if account else nullcontext():
            process_setup.ensure_temporary_folders(env, order["cwd"], self._private_folder)
            path = self._results.path_for(order["handle"], self._private_folder)
            env[RESULT_VARIABLE] = self._status["result_path"] = path
            if "hook" in order and launcher_hook.needs_hook(order["command"], order["hook"], env):
                folder = self._hook.provide(order["hook"], self._private_folder)
                process_setup.keep_from_cleaners(folder, self._folder_locks)  # it may be reused
                env["PYTHONPATH"] = ":".join(filter(None, [folder, env.get("PYTHONPATH")]))
            else:
                self._hook.path = None
            if runner := order.get("runner"):
                env[runner["folder_variable"]] = folder = self._private_folder()
                if script := order.get("script"):
                    os.symlink(script[0], os.path.join(folder, runner["script_link"]))
        if script := order.get("script"):
            self._write_script(*script)
        return env

    def _write_script(self, path: str, text: str) -> None:
        # Noted first, so that the script is removed even if this keeper dies now.
        self._status.setdefault("private_folders", []).append(os.path.dirname(path))
        self._save_progress()
        with self._account.assumed() if self._account else nullcontext():
            process_setup.write_script(path, text)
            process_setup.keep_from_cleaners(os.path.dirname(path), self._folder_locks)

    def _private_folder(self) -> str:
        folder = process_setup.make_private_folder()
        self._status.setdefault("private_folders", []).append(folder)
        process_setup.keep_from_cleaners(folder, self._folder_locks)
        return folder

    def _watch(self, output: OutputPipe, log: Log) -> None:
        """Waits until the command ends or must be stopped."""
        output.copy_for(min(_PRECAUTIONS_AFTER_SECONDS, self._seconds_left()), self._signals)
        if self._reap():
            self._register_with_spawner(output)
            log.reserve_room()
        while self._reap() and self._main_runs:
            self._check_time_limit()
            self._memory.sample_if_due()
            if self._signals.terminating:
                self._status["lost"] = "its keeper was told to terminate, as at a shutdown"
            elif self._lease.must_stop():
                self._status["lost"] = "it is fenced, and its worker had no word from the server"
            elif self._access and self._access.is_abandoned(self._status.get("cpu_seconds", 0)):
                self._status["idle_for"] = self._order.get("idle_timeout") or 0
                return
            must_stop = self._memory.stop or "lost" in self._status or "timed_out" in self._status
            if must_stop or self._record.stop_requested:
                return
            self._sleep(min(self._seconds_left(), self._warn_if_due()), output)
        self._status["ended_by_itself"] = True
        self._memory.note_end_of_command()
        self._allow_for_shutdown(time.monotonic() - self._began)

    def _allow_for_shutdown(self, ran: float) -> None:
        """Marks the attempt as lost if a shutdown ended it, even if it saved and exited 0."""
        failed = self._status.get("exit_code") != 0
        terminated = self._status.get("signal") == signal.SIGTERM
        if terminated or (failed and ran > _BRIEF_SECONDS):
            until = time.monotonic() + _SHUTDOWN_SKEW_SECONDS
            while not self._signals.terminating and time.monotonic() < until:
                self._signals.sleep(until - time.monotonic())
        if self._signals.terminating:
            self._status["lost"] = "it was terminated together with its keeper, as at a shutdown"

    def _stop_processes(self, output: OutputPipe) -> list[str]:
        """Stops every process. Returns the titles of those that outlived the command's own end.

        Orphans come to the keeper, so having no children means that nothing is left.
        """
        if not self._reap():
            return []
        self._save_progress()
        options, ended = self._order["options"], not self._main_runs
        if self._access:
            self._access.end_commands()
        with closing(stop_for(self._order, self._status, options["grace"], ended)) as stop:
            while self._reap():
                self._check_time_limit()
                self._memory.sample_if_due()
                tree = self._processes()
                most_seconds = 0 if self._memory.must_kill else self._lease.seconds_to_kill()
                if self._access:
                    tree = self._access.without_commands(tree, stop.is_killing or most_seconds <= 0)
                pause = stop.advance(tree, most_seconds)
                if stop.is_killing:
                    # The command leads a session of its own, so its groups hold only its processes.
                    processes.kill_groups(tree)
                self._sleep(pause, output)
        return stop.stopped if ended else []

    def _report_leftovers(self, titles: list[str], log: Log) -> None:
        counted = [t if n == 1 else f"{t} ({n} processes)" for t, n in Counter(titles).items()]
        named = ", ".join(counted[:_MOST_NAMED])
        if len(counted) > _MOST_NAMED:
            named += f" and {len(counted) - _MOST_NAMED} more"
        self._status["left_running"] = named
        log.say(f"the command has ended, so what it left running was stopped: {named}")

    def _sleep(self, seconds: float, output: OutputPipe) -> None:
        if self._switch:
            self._switch.renew(self._lease.keepers_deadline())
        due = min(self._lease.seconds_to_next_look(), self._memory.seconds_to_next_sample())
        self._listen_if_wanted()
        if self._access:
            due = min(due, self._access.seconds_to_next_look())
        output.copy_for(min(seconds, due), self._signals)

    def _time_limit(self) -> float:
        return self._record.new_time_limit or self._order["options"]["time_limit"] or math.inf

    def _seconds_left(self) -> float:
        return self._began + self._time_limit() - time.monotonic()

    def _warn_if_due(self) -> float:
        """Sends the job's warning signal if it is due. Returns the seconds until it will be."""
        if self._warning.signal is None:
            return math.inf
        ran, limit = time.monotonic() - self._began, self._time_limit()
        if self._main and self._warning.take_if_due(ran, limit):
            with suppress(PermissionError):  # it has run a setuid program
                os.kill(self._main.pid, self._warning.signal)
            self._status["warned"] = True
        return self._warning.seconds_to_go(ran, limit)

    def _check_time_limit(self) -> None:
        if self._main_runs and self._seconds_left() <= 0:
            self._status["timed_out"] = True

    @property
    def _main_runs(self) -> bool:
        return self._main is not None and self._main.returncode is None

    def _processes(self) -> list[processes.Process]:
        """Returns the job's processes, with each child of the keeper until it is reaped."""
        found = processes.descendants([os.getpid()], processes.all_processes())
        writers = self._files.pids if self._files else ()
        return [process for process in found if process.pid not in writers]

    def _reap(self) -> bool:
        """Reaps the children that have ended. Returns whether any of the job's are still alive."""
        while True:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return self._main_runs or not self._files or bool(self._processes())
            if os.WIFSTOPPED(wait_status):  # a process that a stop is tracing
                continue
            if self._files and self._files.note_reaped(pid):
                continue
            self._memory.note_reaped(pid, wait_status, usage)
            if self._access:
                self._access.note_reaped(pid)
            if self._main and self._main_runs and pid == self._main.pid:
                self._main.returncode = code = os.waitstatus_to_exitcode(wait_status)
                self._status |= {"exit_code": code} if code >= 0 else {"signal": -code}

    def _save_progress(self) -> None:
        """Writes the status for whoever cleans up if this keeper dies. The job can do without."""
        with suppress(OSError):
            self._record.write_status(self._status)


def _write_files(files: dict[str, str]) -> None:
    for path, text in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(text.encode())
