"""Stops a job whose main process is a runner, which starts tasks for its script and relays them.

The tasks are the runner's children and not the script's, so each of the two has a stop of its own.
The client that awaits them in the script catches the signal, so it is a saver: the script is held
back until the tasks on all nodes have ended. The runner is only told, and ends by itself.
"""

import math
import signal

from dibs.node.keeper import processes
from dibs.node.keeper.processes import Process
from dibs.node.keeper.record import Order, RunStatus
from dibs.node.keeper.stopping.sequence import Key, StopSequence


class RunnerStop:
    """Stands in for a `StopSequence`."""

    def __init__(self, runner: Key, notice: int, number: int, grace: float) -> None:
        self._runner, self._notice, self._is_told = runner, notice, False
        self._of_script, self._of_tasks = StopSequence(number, grace), StopSequence(number, grace)
        self._tasks: set[Key] = set()  # remembered, since one may lose its parent

    @property
    def is_killing(self) -> bool:
        return self._of_script.is_killing

    @property
    def stopped(self) -> list[str]:
        return [*self._of_script.stopped, *self._of_tasks.stopped]

    def advance(self, found: list[Process], most_seconds: float = math.inf) -> float:
        runners = [process for process in found if _key(process) == self._runner]
        others = [process for process in found if _key(process) != self._runner]
        if not self._is_told:
            self._is_told = True
            processes.signal_each(runners, self._notice)
        pid = self._runner[0]
        roots = [
            process
            for process in others
            if _key(process) in self._tasks or (process.parent == pid != process.session)
        ]
        self._tasks |= set(map(_key, roots + processes.descendants([p.pid for p in roots], others)))
        pause = min(
            self._of_tasks.advance([p for p in others if _key(p) in self._tasks], most_seconds),
            self._of_script.advance(
                [p for p in others if _key(p) not in self._tasks], most_seconds
            ),
        )
        if self.is_killing:
            processes.signal_each(runners, signal.SIGKILL)
        return pause

    def close(self) -> None:
        self._of_script.close()
        self._of_tasks.close()


def stop_for(
    order: Order, status: RunStatus, grace: float, command_has_ended: bool = False
) -> RunnerStop | StopSequence:
    """Returns the kind of stop that suits the job."""
    number, runner = order["options"]["stop_signal"], order.get("runner")
    if runner and not command_has_ended and "pid" in status:
        main = status["pid"], status["pid_started"]
        return RunnerStop(main, runner["stop_notice"], number, grace)
    return StopSequence(number, grace, command_has_ended)


def _key(process: Process) -> Key:
    return process.pid, process.started
