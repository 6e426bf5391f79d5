"""All that a keeper holds for those who enter its job, as its supervisor needs it."""

import math
from collections.abc import Callable

from dibs.node.keeper.access.console import Console
from dibs.node.keeper.access.idleness import IdleClock
from dibs.node.keeper.access.job_input import JobInput
from dibs.node.keeper.access.listener import Listener
from dibs.node.keeper.access.side_command import JobSetting
from dibs.node.keeper.command import JobAccount
from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.logs.terminal_output import TerminalOutput
from dibs.node.keeper.processes import Process
from dibs.node.keeper.record import Order
from dibs.node.keeper.signals import Signals


class WaysIn:
    def __init__(self, record_path: str, signals: Signals) -> None:
        self._record_path, self._signals = record_path, signals
        self._console: Console | None = None
        self._listener: Listener | None = None
        self._idle: tuple[IdleClock, Log] | None = None
        self._is_stopping = False
        self.terminal: TerminalOutput | None = None

    def open_console(
        self, order: Order, account: JobAccount | None, log: Log, on_end: Callable[[], None]
    ) -> None:
        """Opens an interactive job's terminal or input pipe. `on_end` hears of its end of file."""
        job_input = JobInput(order["options"].get("terminal"), account)
        timeout = order.get("idle_timeout")
        self._console = console = Console(job_input, log.size, timeout, on_end)
        self._signals.sources.append(console)
        self._idle = IdleClock(timeout), log
        if job_input.is_terminal:
            self.terminal = TerminalOutput(job_input.ours, job_input.theirs, log, console.show)

    @property
    def stdin(self) -> int | None:
        return self._console.input.theirs if self._console else None

    @property
    def input_pipes(self) -> list[int]:
        """The write end of the job's input, for as long as that is an open pipe."""
        if self._console and not (self.terminal or self._console.input.has_ended):
            return [self._console.input.ours]
        return []

    def listen(self, job: JobSetting) -> None:
        if self._listener is None:
            self._listener = Listener(self._record_path, job, self._console)
            self._signals.sources.append(self._listener)
            if self._is_stopping:
                self._listener.end_commands()
        self._listener.listen()

    def seconds_to_next_look(self) -> float:
        return self._idle[0].seconds_to_next_look() if self._idle else math.inf

    def is_abandoned(self, cpu_seconds: float) -> bool:
        """Whether the job has been detached and idle for its timeout."""
        if not (self._idle and self._console):
            return False
        clock, log = self._idle
        clock.note_use(self._console.attached_at)
        # A job that has had all of its input needs nobody.
        if self._console.input.has_ended or (self._listener and self._listener.has_commands):
            clock.note_use(math.inf)
        return clock.has_run_out(log.size, cpu_seconds)

    def note_reaped(self, pid: int) -> None:
        if self._listener:
            self._listener.note_reaped(pid)

    def end_commands(self) -> None:
        """Ends the commands that run beside the job, which has ended or is to be stopped."""
        self._is_stopping, self._idle = True, None
        if self._listener:
            self._listener.end_commands()

    def without_commands(self, tree: list[Process], must_kill: bool) -> list[Process]:
        return self._listener.without_commands(tree, must_kill) if self._listener else tree

    def close(self) -> None:
        if self._listener:
            self._signals.sources.remove(self._listener)
            self._listener.close()
        if self._console:
            self._signals.sources.remove(self._console)
            self._console.close()
