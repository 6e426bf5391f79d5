"""The warm parent that forks keepers, and a keeper's life.

The server sends the parent one end of a new socket for each keeper that it wants. Down that
socket it sends the path of a record, and the keeper answers when it has let the record go.
"""

import ctypes
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from dibs.node.keeper import cgroup
from dibs.node.keeper.attempt import Attempt
from dibs.node.keeper.blank_log import BlankLog
from dibs.node.keeper.record import Record
from dibs.node.keeper.signals import Signals
from dibs.node.keeper.surroundings import remove_private_folders
from dibs.node.keeper.sweep import sweep

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_LONGEST_PATH = 4096

_prctl = ctypes.CDLL(None, use_errno=True).prctl


def serve() -> None:
    """The parent. Its standard input is its socket to the server, and it ends when that closes."""
    server = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    _forget_inherited_signal_settings()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps keepers
    _prctl(_PR_SET_NAME, b"dibs-spawner", 0, 0, 0)
    if parent_cgroup := cgroup.find_own():
        cgroup.remove_abandoned(parent_cgroup)
    while fds := socket.recv_fds(server, 1, 1)[1]:
        with suppress(OSError), socket.socket(fileno=fds[0]) as channel:
            if os.fork() == 0:
                try:
                    server.close()
                    _keep(channel, parent_cgroup)
                finally:
                    os._exit(0)


def _forget_inherited_signal_settings() -> None:
    """What `nohup` or a shell's `&` made the server ignore, a job must not."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _keep(channel: socket.socket, parent_cgroup: str | None) -> None:
    os.setsid()
    # Whoever reads the server's output must see it end when the server does.
    os.dup2(0, sys.stderr.fileno())
    _prctl(_PR_SET_NAME, b"dibs-keeper", 0, 0, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, blank_log = Signals(), BlankLog()
    own_cgroup = parent_cgroup and cgroup.join_new(parent_cgroup)
    path = None
    try:
        while not signals.terminating:
            if signals.sleep(blank_log.drop_if_stale(), readable=channel.fileno()):
                if not (message := channel.recv(_LONGEST_PATH)):
                    break
                path = os.fsdecode(message)
                _take_over(path, signals, own_cgroup, blank_log)
                if not signals.terminating:
                    channel.send(b"!")
                    blank_log.make()
    finally:
        # No server may be there to commit the last result, so it must survive a power cut itself.
        if path:
            with suppress(OSError):
                for name in (path, os.path.dirname(path)):
                    os.fsync(os.open(name, os.O_RDONLY))
        if own_cgroup:
            cgroup.leave(own_cgroup)


def _take_over(path: str, signals: Signals, own_cgroup: str | None, blank_log: BlankLog) -> None:
    try:
        record = Record(path)
    except FileNotFoundError:
        return None
    with record:
        record.lock(wait=True)
        if record.withdrawn or "ended_at" in record.state():
            return None
        abandoned = record.claimed
        record.claim()
        state = (
            sweep(record, signals)
            if abandoned
            else Attempt(record, signals, own_cgroup, blank_log).run()
        )
        remove_private_folders(state.get("private_folders", []))
        state["ended_at"] = time.time()
        while True:
            try:
                record.write_state(state)
                return record.copy_result()
            except OSError:  # a full copy-on-write disk refuses even an overwrite
                time.sleep(1)
