"""Finishes an attempt whose keeper died: finds what is left of it, and stops that."""

import os
from contextlib import ExitStack, closing, suppress

from dibs.node.keeper import cgroup, gpu_locks, processes
from dibs.node.keeper.command import CannotStart, JobAccount
from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.logs.output_files import OutputFiles
from dibs.node.keeper.logs.output_pipe import OutputPipe
from dibs.node.keeper.logs.terminal_output import TerminalOutput
from dibs.node.keeper.memory import limit_cgroup
from dibs.node.keeper.processes import Process
from dibs.node.keeper.record import HANDLE_VARIABLE, Order, RunStatus
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.stopping.runner_stop import stop_for

_POLL_SECONDS = 0.05


def clean_up_orphans(order: Order, status: RunStatus, signals: Signals) -> RunStatus:
    # A fenced job gets no grace, since nothing would stop it if this keeper died too.
    grace = 0 if order.get("lease") else order["options"]["grace"]
    log = files = None
    output: OutputPipe | None = None
    with ExitStack() as stack:
        stack.enter_context(gpu_locks.holding(order["gpu_locks"], order.get("gpu_mark")))
        left = _survivors(order, status, [])
        if not (left or order["command"]):
            return _status_without_record(order)
        with suppress(OSError):
            path = _find_pipe(status.get("output"), left)
            of_errors = _find_pipe(status.get("errors"), left)
            if path or of_errors or (left and order["options"].get("terminal")):
                log = stack.enter_context(closing(Log(order["log"])))
                files = _reopen_files(order, log, signals, stack)
                if output := OutputPipe.reopened(path, log) if path else _terminal(order, log):
                    stack.callback(output.close)
                    output.file = files.output if files else None
                if of_errors:
                    errors = stack.enter_context(closing(OutputPipe.reopened(of_errors, log)))
                    errors.file = files.error if files else None
                    stack.enter_context(signals.serving(errors))
        stop = stack.enter_context(closing(stop_for(order, status, grace)))
        while left:
            pause = min(stop.advance(left), _POLL_SECONDS)
            if output:
                output.copy_for(pause, signals)
            else:
                signals.sleep(pause)
            left = _survivors(order, status, left)
    if log and log.lost_bytes:
        status["lost_output"] = log.lost_bytes
    if files and files.failure:
        status["file_failure"] = files.failure
    if path := status.get("cgroup"):
        cgroup.remove(path)
    limit_cgroup.remove_abandoned()
    if "exit_code" not in status and "signal" not in status:
        status.setdefault("lost", "its keeper was killed")
    return status


def _status_without_record(order: Order) -> RunStatus:
    """Returns the result of an attempt with no record and no process, which may be weeks old."""
    status: RunStatus = {"lost": "nothing is left of it, and the record of its end has gone"}
    with suppress(OSError):
        status["ended_at"] = os.path.getmtime(order["log"])
    return status


def _reopen_files(order: Order, log: Log, signals: Signals, stack: ExitStack) -> OutputFiles | None:
    """Returns the job's files, to which the rest of its output is added, if it has any."""
    if OutputFiles.are_wanted(order):
        with suppress(CannotStart):
            account = None if (name := order.get("account")) is None else JobAccount(name)
            return stack.enter_context(closing(OutputFiles(order, True, account, log, signals)))
    return None


def _terminal(order: Order, log: Log) -> OutputPipe | None:
    return TerminalOutput.inherited(log) if order["options"].get("terminal") else None


def _find_pipe(name: str | None, survivors: list[Process]) -> str | None:
    """Returns a path to a pipe of the job, held by a survivor or inherited from the spawner."""
    if name is None:
        return None
    holders = [os.getpid(), *(process.pid for process in survivors)]
    links = (link for pid in holders for link in processes.descriptors(pid).items())
    return next((path for path, target in links if target == name), None)


def _survivors(order: Order, status: RunStatus, seen: list[Process]) -> list[Process]:
    """Returns the attempt's living processes. `seen` has those of the previous call."""
    living = [p for p in processes.all_processes() if not p.dead and p.pid != os.getpid()]
    if path := status.get("cgroup"):
        inside = cgroup.members(path)
        return [process for process in living if process.pid in inside]

    known = {(p.pid, p.started) for p in seen} | {(status.get("pid"), status.get("pid_started"))}
    ours = {
        process
        for process in living
        if (process.pid, process.started) in known
        or processes.has_variable(process, HANDLE_VARIABLE, order["handle"])
        or ("output" in status and processes.writes_to(process, status["output"]))
    }
    # A session that holds one process of the job holds nobody else's.
    sessions = {process.session for process in ours} & ({p.pid for p in ours} | {status.get("pid")})
    ours |= {process for process in living if process.session in sessions}
    return [*ours.union(processes.descendants([p.pid for p in ours], living))]
