"""`srun` inside a job: it asks its node's runner for a step, and attends that to its end."""

import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from typing import NamedTuple

from dibs.client.streams.standard_streams import STDIN, terminal_size
from dibs.model.errors import Invalid, Unavailable
from dibs.model.text import printable
from dibs.slurm.file_symbols import fill_letters, is_opened_on_nodes
from dibs.slurm.inside import step_options, terminal
from dibs.slurm.inside.link import (
    VERSION,
    Message,
    StepLink,
    in_background,
    socket_path,
    write_fully,
)
from dibs.slurm.inside.output import open_output
from dibs.slurm.inside.steps import StepCall
from dibs.slurm.inside.tasks import STEP_MARK
from dibs.slurm.request import JobRequest

# The first argument of an `srun` that only passes on a signal, for `scancel`.
SIGNAL_WORD = "--dibs-signal"

_CHUNK = 64 * 1024
_KILL_WAIT_SECONDS = 30.0  # from SIGTERM to SIGKILL, as in Slurm
_SECOND_INTERRUPT_SECONDS = 1.0
# Tasks that end within this time of each other are named in one line.
_GATHER_SECONDS = 0.1
_KEEPER_NAME = b"dibs-keeper\n"
_PASSED_ON = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
_ENDING = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_CAUGHT = _PASSED_ON | _ENDING | {signal.SIGINT, signal.SIGWINCH}


class OwnJob(NamedTuple):
    """The job that this process is in, as its runner describes it."""

    link: StepLink
    variables: Mapping[str, str]  # Slurm's, of the job
    env: Mapping[str, str]  # all others that it has on this node
    keeper: int  # the process that stops it


def reach_runner() -> OwnJob:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(socket_path())
    except OSError as error:
        raise Unavailable(f"cannot reach this job's runner: {error.strerror}") from None
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if not (received := (link := StepLink(connection)).receive()):
        raise Unavailable("this job's first node cannot be reached")
    if received[0]["version"] != VERSION:
        raise Invalid("dibs has been upgraded since this job began; requeue the job")
    runner = memoryview(credentials).cast("i")[0]
    keeper = _of_process(runner, "stat").rpartition(b")")[2].split()[1:2]
    return OwnJob(link, received[0]["job"], received[0]["env"], int(keeper[0]) if keeper else 0)


def signal_own_job(name: str, to_script: bool, to_steps: bool, step: str) -> None:
    """Sends a signal to this job's script, and to the tasks of one step or, given "", of all."""
    link, number = reach_runner().link, signal.Signals[name]
    targets = {"to_script": to_script, "to_steps": to_steps, "step": int(step) if step else None}
    link.send({"kind": "signal", "number": number, **targets})
    # There may be no answer, since the signal may end the job.
    if (answer := link.receive()) and step and not answer[0]["found"]:
        raise Invalid("Invalid job id specified")


class AttendedStep:
    """One step, whose input, output and signals this process passes on."""

    def __init__(
        self, job: OwnJob, request: JobRequest, command: Sequence[str], env: dict[str, str]
    ) -> None:
        self._job, self._link, self._request = job, job.link, request
        self._marks_errors = bool(env.pop(terminal.MARKS_ERRORS, None))
        self._limits = step_options.limits_of(request)
        self._shape = step_options.shape_of(request, env, is_nested=STEP_MARK in env)
        self._has_terminal = request.has("pty") and os.isatty(STDIN)
        self._call = self._call_for(command, env)
        self._writing = threading.Lock()
        self._targets = {1: 1, 2: 2}  # where each stream goes
        self._hosts: dict[int, str] = {}  # by task; empty until the step has started
        self._name = ""
        self._codes: dict[int, int] = {}  # by task; negative for a signal
        self._untold: list[int] = []
        self._feeding, self._fed = set[int](), threading.Condition()  # nodes that owe an answer
        self._live: set[int] = set()  # the step's nodes, by their places in it
        self._ranks: list[list[int]] = []  # the tasks of each
        self._until_end = ExitStack()
        self._has_waited = self._has_lost_node = self._is_stopped = False
        self._terminate_at = self._kill_at = self._give_up_at = math.inf
        self._interrupted_at = -math.inf

    def run(self) -> int:
        """Runs the step, and returns the exit code of `srun`."""
        self._catch_signals()
        if self._request.has("pty") and not self._has_terminal:
            self._say("--pty has no effect: standard input is not a terminal")
        shape, call = self._shape._asdict(), self._call._asdict()
        self._link.send({"kind": "step", "shape": shape, "call": call})
        with self._until_end:
            while self._take_next():
                pass
        self._tell_ends()
        if killed := [-code for code in self._codes.values() if code < 0]:
            return 128 + max(killed)
        return max([int(self._has_lost_node), *self._codes.values()])

    def _call_for(self, command: Sequence[str], env: Mapping[str, str]) -> StepCall:
        request = self._request
        umask, rlimits = step_options.process_setting(request)
        output = request.stated.get("output")
        files = [_file_in(output), _file_in(request.stated.get("error", output))]
        chosen = request.stated.get("input", "all")
        given: str | int | bool = chosen
        if self._has_terminal or chosen.isdecimal():
            given = 0 if self._has_terminal else int(chosen)
        elif chosen.lower() in ("all", "none"):
            given = chosen.lower() == "all" and terminal.has_input()
        return StepCall(
            command=command,
            env=step_options.exported_to_tasks(request, env),
            cwd=step_options.directory_of(request),
            umask=umask,
            rlimits=rlimits,
            preserves_env=request.has("preserve-env"),
            is_labelled=request.has("label") and not self._has_terminal,
            unbuffered=request.has("unbuffered"),
            # A job that runs again must not empty what its earlier attempts wrote.
            appends=bool(request.append) or "SLURM_RESTART_COUNT" in self._job.variables,
            input=given,
            files=[None, None] if self._has_terminal else files,
            size=list(terminal_size()) if self._has_terminal else None,
        )

    def _take_next(self) -> bool:
        """Acts on the next message or deadline. Returns False once the step has ended."""
        due = min(self._terminate_at, self._kill_at, self._give_up_at) - time.monotonic()
        seconds = min(due, _GATHER_SECONDS if self._untold else 3600.0)
        if due <= 0 or not select.select([self._link.socket], [], [], seconds)[0]:
            self._tell_ends()
            self._meet_deadlines()
            return True
        if not (received := self._link.receive()):
            raise Unavailable("the job has ended, and its step with it")
        message, data = received
        match message["kind"]:
            case "output":
                self._show(message["task"], message["stream"], data)
            case "exit":
                self._note_exit(message)
            case "fed" | "left":
                self._note_node(message)
            case "started":
                self._begin(message)
            case "waiting":
                self._note_waiting()
            case "warning":
                self._remark(message["text"])
            case "error":
                self._say(f"error: {message['text']}")
            case "refused":
                raise Invalid(message["text"])
        return bool(message["kind"] != "ended")

    def _note_waiting(self) -> None:
        self._has_waited, number = True, self._job.variables["SLURM_JOB_ID"]
        if self._limits.most_wait is not None:
            self._give_up_at = time.monotonic() + self._limits.most_wait
        self._remark(
            f"Job {number} step creation temporarily disabled, retrying (Requested nodes are busy)"
        )

    def _begin(self, message: Message) -> None:
        letters, call = message["letters"], self._call
        self._give_up_at, self._name = math.inf, f"StepId={letters['J']}"
        self._live = set(range(len(message["hosts"])))
        self._ranks = [tasks for _, tasks in message["hosts"]]
        if self._has_waited:
            self._remark(f"Step created for job {letters['j']}")
        if self._limits.time_limit:
            self._terminate_at = time.monotonic() + self._limits.time_limit
        source = None if call.input is False else STDIN
        try:
            opened: dict[str, int] = {}
            for stream, pattern in enumerate(call.files, 1):
                if pattern and not is_opened_on_nodes(pattern):
                    path = os.path.join(call.cwd, fill_letters(pattern, letters))
                    opened[path] = opened.get(path) or open_output(path, call.appends, call.umask)
                    self._targets[stream] = opened[path]
            if isinstance(call.input, str):
                source = None
                if not is_opened_on_nodes(call.input):
                    path = os.path.join(call.cwd, fill_letters(call.input, letters))
                    source = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise Invalid(f"Could not open {error.filename}: {error.strerror}") from None
        self._link.send({"kind": "ready"})
        self._hosts = {task: host for host, tasks in message["hosts"] for task in tasks}
        if self._has_terminal:
            self._until_end.enter_context(terminal.raw_terminal())
        if source is not None:
            in_background(self._feed, source)

    def _show(self, task: int, stream: int, data: bytes) -> None:
        only = self._request.stated.get("error" if stream == 2 else "output", "")
        if only.isdecimal() and int(only) != task:
            return
        try:
            self._write(self._targets[stream], data)
        except BrokenPipeError:
            if not self._is_stopped:  # nobody wants the rest, as after `srun ... | head`
                self._signal(signal.SIGKILL)
        except OSError as error:
            self._targets[stream] = os.open(os.devnull, os.O_WRONLY)
            self._say(f"error: cannot write the tasks' output: {error.strerror}")

    def _note_exit(self, message: Message) -> None:
        task, code, limits = message["task"], message["code"], self._limits
        if cause := message.get("error"):
            self._say(f"error: {self._hosts[task]}: task {task} cannot start: {cause}")
        if not self._codes and limits.after_first_exit:
            self._terminate_at = min(self._terminate_at, time.monotonic() + limits.after_first_exit)
        self._codes[task] = code
        if code:
            self._untold.append(task)
        # The other tasks would wait for ever for one that never started.
        if cause or (code and limits.kills_on_failure):
            self._terminate_at = time.monotonic()

    def _note_node(self, message: Message) -> None:
        with self._fed:
            self._feeding.discard(nth := message["node"])
            if message["kind"] == "left":
                self._live.discard(nth)
            self._fed.notify()
        if message.get("is_lost") and not set(self._ranks[nth]) <= self._codes.keys():
            self._has_lost_node = True
            if not self._is_stopped:  # in a stop, a node leaves when its grace is over
                self._say(f"error: Node failure on {self._hosts[self._ranks[nth][0]]}")
                self._terminate_at = time.monotonic()

    def _meet_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self._give_up_at:
            number = self._job.variables["SLURM_JOB_ID"]
            raise Invalid(f"Unable to create step for job {number}: Requested nodes are busy")
        if now >= self._kill_at:
            self._kill_at = math.inf
            self._signal(signal.SIGKILL)
        if now >= self._terminate_at:
            self._terminate_at = math.inf
            if self._kill_at == math.inf and len(self._codes) < len(self._hosts):
                self._kill_at = now + _KILL_WAIT_SECONDS
                self._remark(f"Terminating {self._name}")
                self._signal(signal.SIGTERM)

    def _tell_ends(self) -> None:
        """Names the tasks that have failed since the last call, by node and by cause."""

        def end_of(task: int) -> tuple[str, int]:
            return self._hosts[task], self._codes[task]

        untold, self._untold = sorted(self._untold, key=lambda t: (end_of(t), t)), []
        for (host, code), group in groupby(untold, end_of):
            tasks = list(group)
            how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
            self._say(f"error: {host}: task{'s' if tasks[1:] else ''} {_ranges(tasks)}: {how}")

    def _feed(self, source: int) -> None:
        """Sends the input a piece at a time, so that no signal has to wait behind it."""
        while data := terminal.read_typed(source, _CHUNK):
            with self._fed:
                self._feeding = set(self._live)
            self._link.send({"kind": "input"}, data)
            with self._fed:
                self._fed.wait_for(lambda: not self._feeding)
        self._link.send({"kind": "input"})

    def _catch_signals(self) -> None:
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        # nohup's SIGHUP stays ignored. Having a handler tells a keeper that this can be waited for.
        is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        caught = _CAUGHT - {signal.SIGHUP} if is_nohup else _CAUGHT
        signal.pthread_sigmask(signal.SIG_BLOCK, caught)
        for number in caught:
            signal.signal(number, lambda *_: None)

        def wait() -> None:
            while True:
                sent = signal.sigwaitinfo(caught)
                self._on_signal(sent.si_signo, sent.si_pid)

        in_background(wait)

    def _on_signal(self, number: int, sender: int) -> None:
        if number == signal.SIGWINCH:
            if self._has_terminal and self._hosts:
                self._link.send({"kind": "size", "size": terminal_size()})
        elif not self._hosts:
            if number not in _PASSED_ON or self._is_keeper(sender):
                os._exit(128 + number)
        elif self._is_keeper(sender):  # each node's keeper signals the tasks there
            self._is_stopped = True
            self._link.send({"kind": "stopped"})
        elif number in _PASSED_ON:
            self._signal(number)
        elif number in _ENDING:
            self._remark(f"killing the tasks of {self._name}")
            self._signal(signal.SIGKILL)
        else:
            self._on_interrupt()

    def _on_interrupt(self) -> None:
        before, self._interrupted_at = self._interrupted_at, time.monotonic()
        is_second = self._interrupted_at - before < _SECOND_INTERRUPT_SECONDS
        if self._request.has("disable-status"):
            self._signal(signal.SIGINT)
        elif is_second or self._request.has("quit-on-interrupt"):
            self._remark(f"sending Ctrl-C to {self._name}")
            self._signal(signal.SIGINT)
            killer = threading.Timer(_KILL_WAIT_SECONDS, self._signal, [signal.SIGKILL])
            killer.daemon = True
            killer.start()
        else:
            running = sorted(self._hosts.keys() - self._codes.keys())
            self._remark("press Ctrl-C again within a second to interrupt the tasks")
            self._remark(
                f"{self._name} task{'s' if running[1:] else ''} {_ranges(running)}: running"
            )

    def _is_keeper(self, pid: int) -> bool:
        return pid > 1 and (pid == self._job.keeper or _of_process(pid, "comm") == _KEEPER_NAME)

    def _signal(self, number: int) -> None:
        self._link.send({"kind": "signal", "number": number})

    def _remark(self, text: str) -> None:
        if not self._request.has("quiet"):
            self._say(text)

    def _say(self, text: str) -> None:
        end = "\r\n" if self._has_terminal else "\n"
        with suppress(OSError):
            self._write(2, os.fsencode(f"srun: {printable(text)}{end}"))

    def _write(self, descriptor: int, data: bytes) -> None:
        if descriptor == 2 and self._marks_errors:
            data = terminal.ERRORS_BEGIN + data + terminal.ERRORS_END
        with self._writing:
            write_fully(descriptor, data)


def _file_in(written: str | None) -> str | None:
    """Returns the pattern in `--output` or `--error`, unless that chooses among the tasks."""
    if not written or written.lower() == "all" or written.isdecimal():
        return None
    return os.devnull if written.lower() == "none" else written


def _of_process(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda e: e[1] - e[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
