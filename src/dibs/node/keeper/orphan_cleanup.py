"""Finishes an attempt whose keeper died: finds what is left of it, and stops that."""

import os
from contextlib import ExitStack, closing, suppress

from dibs.node.keeper import cgroup, gpu_locks, processes
from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.logs.output_pipe import OutputPipe
from dibs.node.keeper.processes import Process
from dibs.node.keeper.record import MARKER, Order, RunStatus
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.stopping.sequence import StopSequence

_LOOK_EVERY_SECONDS = 0.05


def clean_up_orphans(order: Order, state: RunStatus, signals: Signals) -> RunStatus:
    # A fenced job dies with its keeper, since this one may be the last that could stop it.
    grace = 0 if order.get("lease") else order["options"]["grace"]
    log = output = None
    with ExitStack() as stack:
        stack.enter_context(gpu_locks.holding(order["gpu_locks"]))
        left = _survivors(order, state, [])
        if not (left or order["command"]):
            return _long_gone(order)
        with suppress(OSError):
            if path := _find_pipe(state, left):
                log = stack.enter_context(closing(Log(order["log"])))
                output = stack.enter_context(closing(OutputPipe.reopened(path, log)))
        stop = stack.enter_context(closing(StopSequence(order["options"]["stop_signal"], grace)))
        while left:
            pause = min(stop.advance(left), _LOOK_EVERY_SECONDS)
            if output:
                output.copy_for(pause, signals)
            else:
                signals.sleep(pause)
            left = _survivors(order, state, left)
    if log and log.lost_bytes:
        state["lost_output"] = log.lost_bytes
    if path := state.get("cgroup"):
        cgroup.remove(path)
    if "exit_code" not in state and "signal" not in state:
        state.setdefault("lost", "its keeper was killed")
    return state


def _long_gone(order: Order) -> RunStatus:
    """The end of an attempt with no record and no process, which may have ended weeks ago."""
    state: RunStatus = {"lost": "nothing is left of it, and the record of its end has gone"}
    with suppress(OSError):
        state["ended_at"] = os.path.getmtime(order["log"])
    return state


def _find_pipe(state: RunStatus, survivors: list[Process]) -> str | None:
    """A path to the job's pipe, which this keeper may have inherited from the spawner."""
    if "output" not in state:
        return None
    holders = [os.getpid(), *(process.pid for process in survivors)]
    links = (link for pid in holders for link in processes.descriptors(pid).items())
    return next((path for path, target in links if target == state["output"]), None)


def _survivors(order: Order, state: RunStatus, seen: list[Process]) -> list[Process]:
    living = [p for p in processes.all_processes() if not p.dead and p.pid != os.getpid()]
    if path := state.get("cgroup"):
        inside = cgroup.members(path)
        return [process for process in living if process.pid in inside]

    known = {(p.pid, p.started) for p in seen} | {(state.get("pid"), state.get("pid_started"))}
    ours = {
        process
        for process in living
        if (process.pid, process.started) in known
        or processes.has_variable(process, MARKER, order["handle"])
        or ("output" in state and processes.writes_to(process, state["output"]))
    }
    # A session that holds one process of the job holds nobody else's.
    sessions = {process.session for process in ours} & ({p.pid for p in ours} | {state.get("pid")})
    ours |= {process for process in living if process.session in sessions}
    return [*ours.union(processes.descendants([p.pid for p in ours], living))]
