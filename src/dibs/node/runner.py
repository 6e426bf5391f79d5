"""Starts, stops and adopts attempts on this machine, through their records.

A normal exit, a dead keeper and a restart all lead to `_examine`, which reads the record.
"""

import asyncio
import hashlib
import json
import logging
import os
import secrets
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import asdict

from dibs.home import UNIT_VARIABLE, VISIBILITY_VARIABLES
from dibs.model.backend_messages import (
    AttemptEnded,
    AttemptRef,
    Ending,
    Launch,
    RunOptions,
    describe_idle_stop,
)
from dibs.model.machines import read_boot_id
from dibs.model.resources import ResourceUse
from dibs.model.text import bytes_to_wire, wire_to_bytes
from dibs.model.units import format_size
from dibs.node.job_files import JobFiles
from dibs.node.job_runner import runner_orders
from dibs.node.keeper.gpu_locks import lock_path
from dibs.node.keeper.record import (
    HANDLE_VARIABLE,
    MemoryOrders,
    Order,
    Record,
    RunStatus,
)
from dibs.node.pool import KeeperPool
from dibs.node.record_pool import RecordPool

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


def lease_path(records: str) -> str:
    return f"{records}.lease"


def new_handle(boot: str) -> str:
    """Returns a new attempt's handle. It names the boot, in case the record is lost in a reboot."""
    return f"{boot}-{secrets.token_hex(8)}"


class _Keeper(msgspec.Struct):
    """A keeper at work, with its attempt: the one that it was given, or the latest successor."""

    ref: AttemptRef


class Runner:
    def __init__(
        self, records: str, files: JobFiles, report: Callable[[AttemptEnded], None]
    ) -> None:
        self._records, self._files, self._report = records, files, report
        self._loop = asyncio.get_running_loop()
        self.catch_up: Callable[[], None] = lambda: None  # has `pass_on` called for each hand-over
        self.when_out_of_permits: Callable[[], None] = lambda: None
        self._pool = KeeperPool(lambda: self.when_out_of_permits())
        self._keepers: dict[str, _Keeper] = {}  # by the handle of each one's attempt
        self.known_ends: dict[str, RunStatus] = {}  # by handle, for records that a reboot has lost
        self._boot = read_boot_id()
        # The same after a restart, and unlike that of any other queue on the machine.
        digest = hashlib.sha256(os.fsencode(os.path.basename(records))).digest()
        self._gpu_mark = int.from_bytes(digest[:6]) + 1
        self._stopped: set[str] = set()
        self.results: str | None = None  # where results are copied, if records may be cleared away
        self._record_pool = RecordPool(f"{records}.spare")
        self._reusable: set[str] = set()  # ended under one keeper, so no other has it open

    def new_handle(self) -> str:
        return new_handle(self._boot)

    def start(self, launch: Launch) -> None:
        """Hands a launch to a keeper. If it raises OSError, nothing has started."""
        keeper = _Keeper(ref := launch.ref)
        self._create_record(launch)
        self._pool.hand_over(self._path(ref), lambda: self._examine_last(keeper))
        self._keepers[ref.handle] = keeper

    def prepare_successor(self, launch: Launch) -> None:
        """Makes a record, and hands it to no keeper."""
        self._files.set_aside_log(launch.ref)
        self._create_record(launch, may_pass_on=True)

    def is_kept(self, handle: str) -> bool:
        """Whether one of this server's own keepers has the attempt, as far as is known."""
        return handle in self._keepers

    def pass_on(
        self, predecessor: str, successor: AttemptRef, report: Callable[[AttemptEnded], None]
    ) -> None:
        """Notes that a keeper has gone on to a successor, and reports its predecessor's end."""
        keeper = self._keepers[successor.handle] = self._keepers.pop(predecessor)
        ended, keeper.ref = keeper.ref, successor
        self._examine(ended, first_keeper=True, report=report)

    def stop(self, ref: AttemptRef) -> None:
        self._stopped.add(ref.handle)
        try:
            with Record(self._path(ref)) as record:
                record.request_stop()
        except FileNotFoundError:
            self._examine(ref)  # this stops any processes that have lost their record
        except OSError as error:
            log.error("job %s: cannot ask it to stop, and will try again: %s", ref.job_id, error)
            self._loop.call_later(_RETRY_SECONDS, self.stop, ref)

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        try:
            with suppress(FileNotFoundError), Record(self._path(ref)) as record:
                record.set_time_limit(seconds)
        except OSError as error:
            log.error("job %s: cannot change its time limit: %s", ref.job_id, error)

    def resource_use(self, ref: AttemptRef) -> ResourceUse | None:
        with suppress(OSError), Record(self._path(ref)) as record:
            return _use_in(record.status())
        return None

    def adopt(self, ref: AttemptRef) -> None:
        self._examine(ref, recovering=True)

    def release(self, ref: AttemptRef) -> None:
        """Removes the record of an attempt whose end is committed."""
        path = self._path(ref)
        if not (ref.handle in self._reusable and self._record_pool.keep(path)):
            with suppress(OSError):
                os.unlink(path)
        self._reusable.discard(ref.handle)
        self._stopped.discard(ref.handle)

    def release_all_but(self, refs: list[AttemptRef]) -> None:
        """Removes the records that a crash left between a commit and its `release`."""
        os.makedirs(self._records, exist_ok=True)
        for name in set(os.listdir(self._records)) - {ref.handle for ref in refs}:
            with suppress(OSError), Record(os.path.join(self._records, name)) as record:
                if record.lock(wait=False):
                    os.unlink(record.path)

    def keeper_of(self, handle: str) -> int:
        """Returns the process id of a replica's keeper, or 0 as yet. Any thread may call it."""
        with suppress(OSError), Record(f"{self._records}/{handle}") as record:
            return max(0, record.keeper_pid)
        return 0

    def live_keeper_of(self, handle: str) -> int:
        """Returns the process id of a replica's keeper, or 0 before it starts and once it ends."""
        with suppress(OSError), Record(f"{self._records}/{handle}") as record:
            return 0 if "ended_at" in record.status() else max(0, record.keeper_pid)
        return 0

    def _path(self, ref: AttemptRef) -> str:
        return f"{self._records}/{ref.handle}"

    def _examine_last(self, keeper: _Keeper) -> None:
        with suppress(OSError):  # a successor that is missed here is adopted when it is recalled
            self.catch_up()
        del self._keepers[keeper.ref.handle]
        self._examine(keeper.ref, first_keeper=True)

    def _examine(
        self,
        ref: AttemptRef,
        recovering: bool = False,
        first_keeper: bool = False,
        report: Callable[[AttemptEnded], None] | None = None,
    ) -> None:
        """Reports the attempt's end if it has ended, and otherwise arranges to look again."""
        try:
            ended = self._read_end(ref)
        except OSError as error:
            log.error("job %s: cannot read its record, and will try again: %s", ref.job_id, error)
            self._loop.call_later(_RETRY_SECONDS, self._examine, ref)
            return
        stopped = ref.handle in self._stopped
        if ended and first_keeper and ended.ending is Ending.EXITED:
            self._reusable.add(ref.handle)
        if ended and ended.ending is Ending.UNSTARTED and not (recovering or stopped):
            # Whatever kept it from starting may do so again at once.
            self._loop.call_later(_RETRY_SECONDS, self._report, ended)
        elif ended:
            (report or self._report)(ended)

    def _read_end(self, ref: AttemptRef) -> AttemptEnded | None:
        """Returns how the attempt ended, or None after arranging to look again."""
        path = self._path(ref)
        rebooted = not ref.handle.startswith(self._boot)
        unstarted = AttemptEnded(
            ref=ref, ending=Ending.UNSTARTED, detail="its launch was interrupted"
        )
        if not os.path.exists(path):
            if rebooted:
                return self._end_before_reboot(ref)
            if not os.path.exists(self._files.log_path(ref.job_id, ref.number, ref.rank)):
                return unstarted
            # The log shows that it started, so someone removed its record. Given an order with no
            # command, a keeper only stops leftover processes.
            cleanup = Launch(ref=ref, command=(), cwd="/", env={}, devices=(), files={})
            self._create_record(cleanup, claimed=True)
        with Record(path) as record:
            if not record.lock(wait=False):
                threading.Thread(target=self._await_release, args=(ref,), daemon=True).start()
                return None
            if "ended_at" in (status := record.status()):
                return _ended(ref, status, record.result() if "has_result" in status else None)
            if rebooted:
                return self._end_before_reboot(ref)
            if not record.claimed:
                # Removed under the lock, so that a keeper that comes late starts nothing.
                os.unlink(path)
                return unstarted
        log.warning("job %s: its keeper is gone; stopping what is left of it", ref.job_id)
        self._pool.hand_over(path, lambda: self._examine(ref))
        return None

    def _end_before_reboot(self, ref: AttemptRef) -> AttemptEnded:
        if status := self.known_ends.get(ref.handle):
            return _ended(ref, status, None)
        return AttemptEnded(ref=ref, ending=Ending.LOST, detail="the machine rebooted")

    def _await_release(self, ref: AttemptRef) -> None:
        with suppress(OSError), Record(self._path(ref)) as record:
            record.lock(wait=True)
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._examine, ref)

    def _create_record(
        self, launch: Launch, claimed: bool = False, may_pass_on: bool = False
    ) -> None:
        path = self._path(launch.ref)
        content = Record.content(_encoded(self._order(launch)), claimed, may_pass_on)
        if not self._record_pool.become(path, content):
            Record.create(path, content)

    def _order(self, launch: Launch) -> Order:
        ref, script = launch.ref, launch.script
        if not "".join([*(env := launch.env), *env.values()]).isascii():
            env = {for_keeper(name): for_keeper(value) for name, value in env.items()}
        return {
            "handle": ref.handle,
            "command": [for_keeper(word) for word in launch.command],
            "cwd": for_keeper(launch.cwd),
            "env": env | {HANDLE_VARIABLE: ref.handle},
            "log": self._files.log_path(ref.job_id, ref.number, ref.rank),
            "files": launch.files,
            "gpu_locks": [lock_path(d.uuid) for d in launch.devices if not d.simulated],
            "gpu_mark": self._gpu_mark if launch.gpu_part else None,
            "options": _options_for_keeper(launch.options),
            "script": (script.path, for_keeper(script.text)) if script else None,
            "runner": runner_orders(launch.options.runner) if launch.options.runner else None,
            "account": launch.account,
            "lease": lease_path(self._records) if launch.fenced else None,
            "result_copy": self.results and f"{self.results}/{ref.handle}",
            "shell": launch.shell,
            "path_stayed": launch.path_stayed,
            "rlimits": launch.rlimits,
            "nice": launch.nice,
            "memory": _memory_orders(launch),
            "idle_timeout": launch.idle_timeout,
            "hook": {
                "pinned": [*VISIBILITY_VARIABLES, "CUDA_DEVICE_ORDER", *launch.pinned],
                "gang": launch.in_gang,
                "on_cpu": all(device.simulated for device in launch.devices),
                "adds_multi_gpu": bool(launch.files),
            },
        }


def _options_for_keeper(options: RunOptions) -> dict[str, Any]:
    return asdict(options) | {
        "stop_signal": signal.Signals[options.stop_signal].value,
        "warn_signal": options.warn_signal and signal.Signals[options.warn_signal].value,
        "output": options.output and for_keeper(options.output),
        "error": options.error and for_keeper(options.error),
    }


def _memory_orders(launch: Launch) -> MemoryOrders | None:
    if not launch.memory:
        return None
    unit_resets = UNIT_VARIABLE in os.environ
    return {"asked": launch.memory, "enforced": launch.enforce_memory, "unit_resets": unit_resets}


def _encoded(order: Order) -> bytes:
    """Encodes an order with msgspec, which is much quicker than `json` with a long environment."""
    try:
        return msgspec.json.encode(order)
    except UnicodeError:  # only `json` can encode the bytes that are not UTF-8
        return json.dumps(order).encode()


def for_keeper(text: str) -> str:
    """Decodes wire text as the keeper's Python would, which runs in UTF-8 mode."""
    return text if text.isascii() else wire_to_bytes(text).decode("utf-8", "surrogateescape")


def _from_keeper(text: str) -> str:
    return bytes_to_wire(text.encode("utf-8", "surrogateescape"))


def _ended(ref: AttemptRef, status: RunStatus, result: bytes | None) -> AttemptEnded:
    if "error" in status:
        ending, detail = Ending.LAUNCH_FAILED, _from_keeper(status["error"])
    elif "lost" in status:
        ending, detail = Ending.LOST, status["lost"]
    elif "idle_for" in status:
        ending, detail = Ending.CANCELLED, describe_idle_stop(status["idle_for"])
    elif "started_at" in status:
        ending, detail = Ending.EXITED, ""
    elif "gpu_taken" in status:
        ending, detail = Ending.UNSTARTED, "another dibs queue took one of its GPUs"
    else:
        ending, detail = Ending.UNSTARTED, "it was stopped before it started"
    return AttemptEnded(
        ref=ref,
        ending=ending,
        exit_code=status.get("exit_code"),
        signal=status.get("signal"),
        timed_out=status.get("timed_out", False),
        ended_by_itself=status.get("ended_by_itself", False),
        detail=detail or None,
        left_running=status.get("left_running"),
        has_log="started_at" in status,
        lost_output=status.get("lost_output", 0),
        file_failure=_from_keeper(status.get("file_failure", "")) or None,
        warned=status.get("warned", False),
        used=_use_in(status),
        memory_stop=_describe_stop(status) if "memory_stop" in status else None,
        oom_killed=status.get("oom_killed", False),
        result=result,
        result_error=status.get("result_error"),
        started_at=status.get("started_at"),
        ended_at=status["ended_at"],
    )


def _use_in(status: RunStatus) -> ResourceUse | None:
    if "peak_memory" not in status:
        return None
    return ResourceUse(status["peak_memory"], status["cpu_seconds"])


def _describe_stop(status: RunStatus) -> str:
    """Says why a keeper stopped its job for its memory."""
    stop = status["memory_stop"]
    held, asked = format_size(stop["held"]), stop["asked"] and format_size(stop["asked"])
    if "spare" in stop:
        whose = "that dibs's cgroup allows" if stop["of_cgroup"] else "of its machine"
        left = f"{format_size(stop['spare']) if stop['spare'] else 'nothing'} was left"
        return (
            f"stopped as memory ran short: it held {held} and asked for {asked or 'none'} "
            f"(--memory), and {left} of the {format_size(stop['capacity'])} {whose}"
        )
    limit = f"its memory limit of {asked} (--memory, with enforce_memory)"
    if status.get("oom_killed"):
        return f"it ran out of memory at {limit}, and the kernel killed one of its processes"
    return f"stopped as it held {held}, over {limit}"
