"""A keeper's life.

Down its socket the server sends the path of a record, and it answers when it has let the record go.
"""

import math
import os
import socket
import time
from contextlib import suppress

from dibs.node.keeper import cgroup, processes
from dibs.node.keeper.orphan_cleanup import clean_up_orphans
from dibs.node.keeper.process_setup import remove_private_folders
from dibs.node.keeper.record import Order, Record, RunStatus
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.supervisor import Supervisor

LONGEST_PATH = 4096

_NAME = "dibs-keeper"


def keep(channel: socket.socket, spawner: socket.socket, parent_cgroup: str | None) -> None:
    """Runs the attempts that the server sends, one after another."""
    processes.take_name(_NAME)
    processes.adopt_orphans()
    spawner.setblocking(False)
    signals = Signals()
    own_cgroup = parent_cgroup and cgroup.join_new(parent_cgroup)

    def take_over(path: str) -> None:
        try:
            record = Record(path)
        except FileNotFoundError:
            return
        with record:
            record.lock(wait=True)
            if record.withdrawn or "ended_at" in record.state():
                return
            abandoned = record.claimed
            record.claim()
            order = record.order()
            if abandoned:
                state = clean_up_orphans(order, record.state(), signals)
            else:
                state = Supervisor(record, order, signals, own_cgroup, spawner).run()
            _finish(record, order, state)

    path = None
    try:
        while not signals.terminating:
            if signals.sleep(math.inf, channel.fileno()).readable:
                if not (message := channel.recv(LONGEST_PATH)):
                    break
                take_over(path := os.fsdecode(message))
                if not signals.terminating:
                    channel.send(b"!")
    finally:
        if path:
            _sync(path)
        if own_cgroup:
            cgroup.leave(own_cgroup)


def stand_in(path: str) -> None:
    """Sees out the last attempt of a keeper that has gone, if that had not ended."""
    processes.take_name(_NAME)
    with Record(path) as record:
        record.lock(wait=True)
        # A server of the first release blanks a finished record, which then has no state.
        if (state := record.state()) and "ended_at" not in state:
            record.claim()
            order = record.order()
            _finish(record, order, clean_up_orphans(order, state, Signals()))
            _sync(path)


def _finish(record: Record, order: Order, state: RunStatus) -> None:
    remove_private_folders(state.get("private_folders", []))
    state.setdefault("ended_at", time.time())
    while True:
        try:
            record.write_state(state)
            break
        except OSError:  # a full copy-on-write disk refuses even an overwrite
            time.sleep(1)
    if path := order.get("result_copy"):
        record.copy_result(path)


def _sync(path: str) -> None:
    """No server may be there to commit the last result, so it must survive a power cut itself."""
    with suppress(OSError):
        for name in (path, os.path.dirname(path)):
            os.fsync(os.open(name, os.O_RDONLY))
