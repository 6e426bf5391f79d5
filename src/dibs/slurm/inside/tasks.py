"""Runs the tasks that a step has on this node, and passes their output and their ends to `srun`."""

import fcntl
import os
import queue
import select
import signal
import struct
import termios
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypedDict

from dibs.slurm.inside.link import Message, StepLink, in_background, write_fully
from dibs.slurm.inside.output import Lines, open_output
from dibs.slurm.inside.processes import TaskSetting, kill_marked, signal_group, spawn

# All processes of a step on one node have this variable, with a value that no others have.
STEP_MARK = "DIBS_SLURM_STEP"

_CHUNK = 64 * 1024
# How long a filter such as `tee`, which a task has left behind, may take over its last lines.
_DRAIN_SECONDS = 1.0
# A connection that ends because the job does must not kill tasks that the keeper would let save.
_ABANDONED_SECONDS = 5.0


class TaskOrder(TypedDict):
    rank: int
    env: dict[str, str]  # on top of the step's
    label: str
    input: str | bool  # a file; or whether it gets `srun`'s
    files: list[str | None]  # for its output and its errors, unless those go to `srun`
    is_logged: list[bool]  # whether each goes to a file, and so needs a copy in the log
    size: list[int] | None  # the rows and columns of its terminal, if it has one


class StepOrder(TypedDict):
    node: str
    command: list[str]
    cwd: str
    env: dict[str, str]
    umask: int
    rlimits: dict[str, int]
    unbuffered: bool
    appends: bool
    tasks: list[TaskOrder]


class NodeTasks:
    """The tasks of all steps on this node."""

    def __init__(self, log: int | None, on_change: Callable[[], None]) -> None:
        """`log` leads to the job's log alone, and takes a copy of what goes to a step's files."""
        self.log, self._on_change = log, on_change
        self.stopping = threading.Event()  # set once the keeper has begun to stop the job
        self._steps: set[_Step] = set()

    @property
    def is_idle(self) -> bool:
        return not self._steps

    def serve(self, link: StepLink) -> None:
        """Runs the step that arrives on a link, to its end."""
        if first := link.receive():
            self._steps.add(step := _Step(link, first[0]["order"], self))
            try:
                step.run()
            finally:
                link.close()
                self._steps.remove(step)
                self._on_change()

    def hand_over(self) -> None:
        """Leaves a reader on each task's output, so that it can still save when this has exited."""
        with open(os.devnull, "wb") as nowhere:
            for step in list(self._steps):
                for source, target in list(step.outputs.items()):
                    setting = TaskSetting((source, target, nowhere.fileno()), "/", 0o077, {}, "")
                    spawn(["cat"], {"PATH": os.defpath}, setting)


class _Step:
    def __init__(self, link: StepLink, order: StepOrder, node: NodeTasks) -> None:
        self._link, self._order, self._node = link, order, node
        # A task is reaped only at the end, so that no other process can have taken its id.
        self._pids: list[int] = []
        self._reaping = threading.Lock()
        self._files: dict[str, int] = {}
        self._inputs: list[int] = []
        self._terminal: int | None = None
        self._typed: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._copiers: list[threading.Thread] = []
        self.outputs: dict[int, int] = {}  # each open pipe, with where it goes without `srun`

    def run(self) -> None:
        waiters = [self._start(task) for task in self._order["tasks"]]
        in_background(self._feed)
        in_background(self._obey)
        for waiter in filter(None, waiters):
            waiter.join()
        self._await_output(_DRAIN_SECONDS)
        if self._node.stopping.is_set():  # what the tasks started may still be saving
            self._await_output(None)
        else:
            self._kill()
            self._await_output(_DRAIN_SECONDS)
        self._typed.put(b"")
        with self._reaping:
            while self._pids:
                os.waitpid(self._pids.pop(), 0)
            if self._terminal is not None:
                os.close(self._terminal)
                self._terminal = None
        self._link.send({"kind": "done"})
        in_background(self._close_files)

    def _close_files(self) -> None:
        self._await_output(None)  # a process that could not be killed may still be writing
        for descriptor in self._files.values():
            os.close(descriptor)

    def signal(self, number: int) -> None:
        with self._reaping:
            for pid in self._pids:
                signal_group(pid, number)

    def _kill(self) -> None:
        self.signal(signal.SIGKILL)
        kill_marked(STEP_MARK, self._order["env"][STEP_MARK])

    def _start(self, task: TaskOrder) -> threading.Thread | None:
        """Starts a task, and returns the thread that waits for it."""
        order = self._order
        try:
            with ExitStack() as theirs:
                files = [path and self._file(path) for path in task["files"]]
                streams, sources = self._open_streams(task, theirs)
                setting = TaskSetting(
                    streams, order["cwd"], order["umask"], order["rlimits"], order["node"]
                )
                for number, source in enumerate(sources):
                    self.outputs[source] = files[number] or number + 1
                self._pids.append(
                    pid := spawn(order["command"], order["env"] | task["env"], setting)
                )
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            self._link.send({"kind": "exit", "task": task["rank"], "code": 1, "error": cause})
            return None
        copiers = [
            in_background(self._copy, task, source, number + 1, files[number] or None)
            for number, source in enumerate(sources)
        ]
        self._copiers += copiers
        return in_background(self._await_exit, task, pid, copiers)

    def _file(self, path: str) -> int:
        if path not in self._files:
            self._files[path] = open_output(path, self._order["appends"], self._order["umask"])
        return self._files[path]

    def _open_streams(self, task: TaskOrder, theirs: ExitStack) -> tuple[list[int], list[int]]:
        """Returns a task's standard streams, and the ends from which to read its output."""
        if task["size"]:
            self._terminal, far = os.openpty()
            theirs.callback(os.close, far)
            self._resize(task["size"])
            self._inputs.append(os.dup(self._terminal))
            return [far] * 3, [os.dup(self._terminal)]
        if task["input"] is True:
            stdin, near = os.pipe()
            self._inputs.append(near)
        else:
            stdin = os.open(task["input"] or os.devnull, os.O_RDONLY)
        theirs.callback(os.close, stdin)
        sources, ends = zip(os.pipe(), os.pipe(), strict=True)
        for end in ends:
            theirs.callback(os.close, end)
        return [stdin, *ends], list(sources)

    def _copy(self, task: TaskOrder, source: int, stream: int, file: int | None) -> None:
        lines = Lines(task["label"], self._order["unbuffered"])
        news = {"kind": "output", "task": task["rank"], "stream": stream}
        is_open, has_failed = True, False
        while is_open:
            try:
                data = os.read(source, _CHUNK)
            except OSError:  # a terminal's end
                data = b""
            is_open = bool(data)
            if not (due := lines.take(data)):
                continue
            if task["is_logged"][stream - 1] and self._node.log is not None:
                with suppress(OSError):
                    write_fully(self._node.log, due)
            if file is None and self._link.send(news, due):
                continue
            try:
                write_fully(file or stream, due)
            except OSError as error:
                if not has_failed:
                    remark = f"task {task['rank']}: cannot write its output: {error.strerror}"
                    self._link.send({"kind": "error", "text": remark})
                has_failed = True
        del self.outputs[source]
        os.close(source)

    def _await_exit(self, task: TaskOrder, pid: int, copiers: list[threading.Thread]) -> None:
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert end is not None
        code = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        for copier in copiers:  # so that its last words come before the news of its end
            copier.join(_DRAIN_SECONDS / 10)
        self._link.send({"kind": "exit", "task": task["rank"], "code": code})

    def _await_output(self, seconds: float | None) -> None:
        """Waits until the output is passed on. `seconds` bounds the wait for pipes still in use."""
        deadline = time.monotonic() + (seconds or 0)
        for copier in self._copiers:
            copier.join(None if seconds is None else max(0.0, deadline - time.monotonic()))
        while any(copier.is_alive() for copier in self._copiers) and self._all_writers_left():
            time.sleep(_DRAIN_SECONDS / 100)

    def _all_writers_left(self) -> bool:
        poller = select.poll()
        for source in (sources := list(self.outputs)):
            poller.register(source, select.POLLHUP)
        return len(poller.poll(0)) == len(sources)

    def _obey(self) -> None:
        while received := self._link.receive():
            self._carry_out(*received)
        if self._pids and not self._node.stopping.wait(_ABANDONED_SECONDS):
            self._kill()

    def _carry_out(self, message: Message, data: bytes) -> None:
        match message["kind"]:
            case "input":
                self._typed.put(data)
            case "size":
                with self._reaping:
                    self._resize(message["size"])
            # During a stop the keeper alone signals, so that no task gets a second signal.
            case "signal" if not self._node.stopping.is_set():
                if message["number"] == signal.SIGKILL:
                    self._kill()
                else:
                    self.signal(message["number"])

    def _resize(self, size: list[int]) -> None:
        if self._terminal is not None:
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def _feed(self) -> None:
        """Gives each piece of input to the tasks, and then asks for the next."""
        while data := self._typed.get():
            for descriptor in self._inputs:
                with suppress(OSError):  # a task need not read all of it
                    write_fully(descriptor, data)
            self._link.send({"kind": "fed"})
        for descriptor in self._inputs:
            os.close(descriptor)
