"""The runner: what each node of a job of Slurm's kind runs, in its command's place.

On the first node it runs the command, and ends as that does. On every node it starts the tasks of
`srun`. It needs no server, so neither does a running step.
"""

import json
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from dibs.model.errors import DibsError
from dibs.model.runners import (
    ACCESS_FILE,
    FACTS_VARIABLE,
    FOLDER_VARIABLE,
    LOG_VARIABLE,
    SERVER_VARIABLE,
    STOP_NOTICE,
    TOKEN_VARIABLE,
    RunnerFacts,
)
from dibs.slurm.inside import commands_folder, host_names, variables
from dibs.slurm.inside.link import StepLink, in_background, socket_path
from dibs.slurm.inside.processes import original_environment, spawn, started_by
from dibs.slurm.inside.steps import Steps
from dibs.slurm.inside.tasks import NodeTasks
from dibs.slurm.inside.variables import NodeFacts

if TYPE_CHECKING:
    from dibs.slurm.inside.gang import FirstNode
    from dibs.slurm.runner_plan import RunnerPlan

_PAUSE_SECONDS = 0.1
# A terminal, a shutdown or a script's `kill 0` sends these to the runner as well as to the script.
_SHARED_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGTSTP),
)


def main(arguments: Sequence[str], command: Sequence[str]) -> NoReturn:
    """Runs a job's command. `arguments` are those of its submission's `runner`."""
    env = original_environment()
    facts: RunnerFacts = json.loads(env.pop(FACTS_VARIABLE))
    try:
        plan: RunnerPlan = json.loads(arguments[0])
        if plan["runs_once"] and env["DIBS_ATTEMPT"] != "1":
            raise DibsError("it was submitted with --no-requeue, so it does not start again")
        runner = _Runner(plan, facts, env)
        code = runner.follow() if facts["rank"] else runner.lead(command)
    except (DibsError, OSError) as error:
        _say(str(error))
        code = 1
    if code < 0:  # the job's end is its script's, and so is the signal
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)


class _Runner:
    def __init__(self, plan: "RunnerPlan", facts: RunnerFacts, env: dict[str, str]) -> None:
        self._plan, self._facts, self._folder = plan, facts, env[FOLDER_VARIABLE]
        self._warning = facts["warn_signal"] and signal.Signals[facts["warn_signal"]]
        self._wakes, self._waker = os.pipe()
        self._catch_signals()
        if (log := int(env.pop(LOG_VARIABLE, 1))) != 1:
            os.set_inheritable(log, False)
        # The log of any other job is what its `srun` or `salloc` shows.
        self._tasks = NodeTasks(log if plan["submitted_by"] == "sbatch" else None, self._wake)
        self._steps: Steps | None = None
        self._has_steps = threading.Event()
        self._script: int | None = None
        self._on_stop: Callable[[], None] = self._note_stop
        self._own = self._set_up_node(env)

    def lead(self, command: Sequence[str]) -> int:
        """Does the first node's work, and returns the command's exit code, or minus its signal."""
        self._listen(lambda link: self._serve_srun(link, 0))
        first: FirstNode | None = None
        if len(self._facts["nodes"]) == 1:
            nodes = [self._own._replace(host=host_names.name_of_only_node(self._own.name))]
        else:
            from dibs.slurm.inside import gang  # its encryption is slow to load

            first, nodes = gang.FirstNode(self._facts, self._serve_srun, self._note_stop), []
            self._on_stop = partial(self._stop_gang, first)
            self._await(lambda: nodes.extend(first.gather(self._own, _say)))
        if self._tasks.stopping.is_set():
            return -signal.SIGTERM
        job = variables.job_variables(self._plan, self._facts, nodes)
        self._steps = steps = Steps(
            nodes,
            job,
            partial(self._connect, first),
            self._signal_script,
            self._plan["is_short_of_cpus"],
        )
        self._has_steps.set()
        env = {**self._own.env, **job}
        env |= commands_folder.for_login_shell(command, self._folder, self._own.commands, env)
        self._script = script = spawn(command, env)
        _raise_file_limit()
        while not (ended := os.waitid(os.P_PID, script, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            self._sleep()
        while self._tasks.stopping.is_set() and not steps.is_idle:  # tasks may still be saving
            self._sleep()
        self._tasks.hand_over()
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def follow(self) -> int:
        """Does another node's work. The job's exit code is the first node's, so this returns 0."""
        from dibs.slurm.inside import gang

        node = gang.OtherNode(self._facts, self._tasks)
        self._on_stop = node.announce_stop
        self._listen(node.serve_srun)
        _raise_file_limit()
        self._await(lambda: node.take_part(self._own))
        while self._tasks.stopping.is_set() and not self._tasks.is_idle:
            self._sleep()
        self._tasks.hand_over()
        return 0

    def _set_up_node(self, env: dict[str, str]) -> NodeFacts:
        # In a file, since scripts print their variables, and others may read a job's output.
        with open(os.path.join(self._folder, ACCESS_FILE), "w") as file:
            json.dump([env.pop(TOKEN_VARIABLE), json.loads(env.pop(SERVER_VARIABLE))], file)
        commands = commands_folder.make_commands(self._folder, env)
        env |= variables.own_variables(env, commands)
        os.mkdir(env["SLURM_TMPDIR"], 0o700)
        facts, name = self._facts, self._facts["nodes"][self._facts["rank"]]
        return NodeFacts(name, name, facts["cpus"], facts["gpus"], os.getcwd(), commands, env)

    def _catch_signals(self) -> None:
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (*_SHARED_SIGNALS, signal.SIGCHLD, STOP_NOTICE, self._warning):
            if number and number not in (signal.SIGKILL, signal.SIGSTOP):
                signal.signal(number, lambda *_: None)

    def _sleep(self) -> None:
        """Waits until a signal comes or a thread has news, and acts on the signals."""
        for number in os.read(self._wakes, 256):
            if number == STOP_NOTICE:
                self._tasks.stopping.set()
                self._on_stop()
            elif number == self._warning and not self._tasks.stopping.is_set():
                self._warn(number)

    def _warn(self, number: int) -> None:
        """Passes the warning on, if this is the first node.

        Each keeper gives it by its own clock, and ranks that save together must have it together.
        """
        if self._plan["warns_batch"]:
            self._signal_script(number)
        elif self._steps:
            in_background(self._steps.signal_tasks, number)

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _await(self, work: Callable[[], None]) -> None:
        """Does the work in a thread, and returns when that is done or the job is being stopped."""
        ends: list[BaseException | None] = []

        def run() -> None:
            try:
                work()
                ends.append(None)
            except BaseException as error:
                ends.append(error)
            self._wake()

        in_background(run)
        while not (ends or self._tasks.stopping.is_set()):
            self._sleep()
        if ends and ends[0]:
            raise ends[0]

    def _listen(self, serve: Callable[[StepLink], None]) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(socket_path())
        listener.listen(socket.SOMAXCONN)

        def accept() -> None:
            while True:
                try:
                    in_background(serve, StepLink(listener.accept()[0]))
                except (OSError, RuntimeError):  # too few descriptors or threads, until steps end
                    time.sleep(_PAUSE_SECONDS)

        in_background(accept)

    def _serve_srun(self, link: StepLink, origin: int) -> None:
        self._has_steps.wait()
        assert self._steps is not None
        self._steps.serve(link, origin)
        self._wake()

    def _connect(self, first: "FirstNode | None", rank: int) -> StepLink | None:
        if first and rank:
            return first.connect(rank)
        near, far = socket.socketpair()
        in_background(self._tasks.serve, StepLink(far))
        return StepLink(near)

    def _stop_gang(self, first: "FirstNode") -> None:
        self._note_stop()
        in_background(first.spread_stop)

    def _note_stop(self) -> None:
        if self._steps:
            self._steps.note_stop()

    def _signal_script(self, number: int, with_children: bool = False) -> None:
        if self._script:  # it is never reaped here, so the id stays its own
            for pid in [self._script, *(started_by(self._script) if with_children else ())]:
                with suppress(OSError):
                    os.kill(pid, number)


def _raise_file_limit() -> None:
    """Makes room for the pipes of many tasks, which take their own limit from `srun`."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"dibs: {text}", file=sys.stderr, flush=True)
