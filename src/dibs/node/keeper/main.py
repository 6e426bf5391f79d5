"""A keeper's main loop.

The server sends the path of a record down the keeper's socket. The keeper answers with one byte
when it has unlocked that record, and those of any successors that it has gone on to.
"""

import math
import os
import select
import socket
import time
from contextlib import closing, suppress

from dibs.node.keeper import cgroup, launcher_hook, processes
from dibs.node.keeper.hand_over import (
    DONE,
    NO_PERMIT,
    PERMIT_PATIENCE_SECONDS,
    HandOver,
    NoPermitYet,
)
from dibs.node.keeper.logs.log import SpareLog
from dibs.node.keeper.memory.tree import ProcessTree
from dibs.node.keeper.orphan_cleanup import clean_up_orphans
from dibs.node.keeper.process_setup import remove_private_folders
from dibs.node.keeper.record import Order, Record, RunStatus
from dibs.node.keeper.result_file import collect_result
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.supervisor import Supervisor

LONGEST_PATH = 4096

_NAME = "dibs-keeper"
_REPLACEMENT_SECONDS = 5.0  # none comes if the spawner has died too


def run_keeper(
    channel: socket.socket, spawner: socket.socket, parent_cgroup: str | None, tree: ProcessTree
) -> None:
    """Runs the attempts that the server sends, one after another."""
    processes.set_name(_NAME)
    processes.become_subreaper()
    spawner.setblocking(False)
    signals, hook, spare_log = Signals(), launcher_hook.HookFolder(), SpareLog()
    own_cgroup = parent_cgroup and cgroup.join_new(parent_cgroup)
    path: str | None = None  # of the latest record

    def keep(record: Record) -> HandOver | None:
        """Sees a locked record's attempt to its end, and returns the hand-over that may follow."""
        nonlocal path
        path, abandoned = record.path, record.claimed
        record.claim()
        order = record.order()
        if abandoned:
            status = clean_up_orphans(order, record.status(), signals)
        else:
            shared = signals, own_cgroup, spawner, tree, hook, spare_log
            status = Supervisor(record, order, *shared).run()
        _finish(record, order, status, hook.path)
        return None if abandoned else HandOver.after(record, status, lambda: _is_open(channel))

    def take_over(first: str) -> None:
        try:
            record = Record(first)
        except FileNotFoundError:
            return
        with record:
            record.lock(wait=True)
            if record.claimed:
                _defer_to_replacement(record, signals)
            if record.withdrawn or "ended_at" in record.status():
                return
            hand_over = keep(record)
        while hand_over and (successor := _await_successor(hand_over, channel, signals)):
            with successor:
                hand_over = keep(successor)

    try:
        while not signals.terminating:
            woken = signals.sleep(
                launcher_hook.KEPT_SECONDS if hook.path else math.inf, channel.fileno()
            )
            if not (woken.readable or woken.signalled):
                hook.remove()
            if woken.readable:
                if not (message := channel.recv(LONGEST_PATH)):
                    break
                with closing(spare_log):
                    take_over(path := os.fsdecode(message))
                if not signals.terminating:
                    channel.send(DONE)
    finally:
        hook.remove()
        if path:
            _sync(path)
        if own_cgroup:
            cgroup.leave(own_cgroup)


def _await_successor(
    hand_over: HandOver, channel: socket.socket, signals: Signals
) -> Record | None:
    """Returns a successor's claimed record, or None unless the server has one very soon."""
    give_up_at = None
    with closing(hand_over):
        while not signals.terminating:
            with suppress(NoPermitYet):
                return hand_over.take()
            if give_up_at is None:
                give_up_at = time.monotonic() + PERMIT_PATIENCE_SECONDS
                with suppress(OSError):
                    channel.send(NO_PERMIT)
            if (left := give_up_at - time.monotonic()) <= 0:
                break
            signals.sleep(left, hand_over.fifo)
    return None


def _is_open(channel: socket.socket) -> bool:
    """Whether the server still has its end. It sends nothing to a keeper that is at work."""
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    return not poll.poll(0)


def _defer_to_replacement(record: Record, signals: Signals) -> None:
    """Lets the keeper that the spawner forks go first, since only that one has a job's terminal."""
    if "ended_at" in record.status() or not record.order()["options"].get("terminal"):
        return
    dead, give_up_at = record.keeper_pid, time.monotonic() + _REPLACEMENT_SECONDS
    while record.keeper_pid == dead and time.monotonic() < give_up_at and not signals.terminating:
        record.unlock()
        signals.sleep(0.05)
        record.lock(wait=True)


def replace_keeper(path: str) -> None:
    """Cleans up the last attempt of a keeper that has exited, unless that attempt has ended."""
    processes.set_name(_NAME)
    with Record(path) as record:
        record.lock(wait=True)
        # The server blanks a finished record, which then has no state.
        if (status := record.status()) and "ended_at" not in status:
            record.claim()
            order = record.order()
            _finish(record, order, clean_up_orphans(order, status, Signals()))
            _sync(path)


def _finish(record: Record, order: Order, status: RunStatus, kept: str | None = None) -> None:
    """Removes the attempt's temporary folders but `kept`, and writes its result, however slowly."""
    collect_result(record, order, status)
    remove_private_folders([each for each in status.get("private_folders", []) if each != kept])
    status.setdefault("ended_at", time.time())
    while True:
        try:
            record.write_status(status)
            break
        except OSError:  # a full copy-on-write disk refuses even an overwrite
            time.sleep(1)
    if path := order.get("result_copy"):
        record.copy_result(path, "has_result" in status)


def _sync(path: str) -> None:
    """Syncs a record to disk, since no server may be there to commit it before a power cut."""
    with suppress(OSError), Record(path) as record:
        record.sync()
