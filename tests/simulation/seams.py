"""Where dibs meets the clock, chance, keepers and the network, it is given the simulated ones."""

import errno
import logging
import os
from asyncio import get_running_loop
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.simulation import errors, machines, network, snapshots


def _here():
    return get_running_loop().machine


def _wake_keeper(record):
    if keeper := _here().keepers.get(os.path.basename(record.path)):
        _here().kernel.call_later(0, keeper.look)


def _require_room(where, size, more):
    if _here().world.disk_is_full:
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def _waiting_thread(target, args, daemon):
    """The runner's, which waits for a record's lock."""
    process = get_running_loop()
    watchers = _here().keepers[args[0].handle].watchers
    return SimpleNamespace(start=lambda: watchers.append(lambda: process.alive and target(*args)))


class _Tracebacks(logging.Handler):
    """The controller outlives an exception that it did not expect, but logs it."""

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if error and "trying again" in record.msg:
            _here().world.timeline.fail(f"the whole queue is held up: {self.format(record)}")
        elif error and not isinstance(error.__cause__ or error, errors.Injected):
            _here().world.timeline.fail(self.format(record))


@contextmanager
def simulated_seams():
    clocks = SimpleNamespace(time=lambda: _here().wall(), monotonic=lambda: _here().monotonic())
    stand_ins = {
        "secrets.token_hex": lambda size: _here().world.token_hex(size),
        "dibs.backends.local.Monitor": machines.Monitor,
        "dibs.backends.local.busy_ports": frozenset,
        "dibs.backends.workers.time": clocks,
        "dibs.control.execution.gpu_failures._FIRST_REST_SECONDS": 3,
        "dibs.control.execution.gpu_failures._LONGEST_REST_SECONDS": 6,
        "dibs.node.keeper.hand_over.time": clocks,
        "dibs.node.lineup.time": clocks,
        "dibs.node.keeper.lease.now": clocks.monotonic,
        "dibs.node.keeper.record.Record._wake_keeper": _wake_keeper,
        "dibs.node.job_files.require_room": _require_room,
        "dibs.node.runner.KeeperPool": lambda wake: machines.Pool(get_running_loop(), wake),
        "dibs.node.runner.read_boot_id": lambda: _here().boot,
        "dibs.node.runner.threading": SimpleNamespace(Thread=_waiting_thread),
        "dibs.node.snapshots.tasks.SnapshotTasks._helper": snapshots.helper,
        "dibs.snapshots.content.ContentStore.renew": lambda *_: True,
        "dibs.worker.agent.dial": network.dial,
        "dibs.worker.agent.random": SimpleNamespace(
            uniform=lambda *bounds: _here().world.chance.uniform(*bounds)
        ),
        "dibs.worker.agent.time": clocks,
        "dibs.worker.log_sender.time": clocks,
    }
    log = logging.getLogger("dibs")
    level = log.level
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(name, stand_in)
        errors.install(patch)
        patch.setattr(log, "handlers", [_Tracebacks()])
        patch.setattr(log, "propagate", False)
        log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            log.setLevel(level)
