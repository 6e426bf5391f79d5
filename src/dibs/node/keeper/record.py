"""An attempt's record: the one file through which a server and a keeper agree on what happened.

    byte 0      set by the server to ask for a stop, or to let a successor follow the attempt
    bytes 1-7   set by the server: a new time limit in milliseconds, or zero
    bytes 8-15  the keeper's process id; zero until a keeper has claimed the attempt
    16-4095     the RunStatus, as JSON; its room is taken at once, so a full disk cannot lose it
    4096-       the Order, as JSON; after a NUL, what the job wrote to DIBS_RESULT

Whoever holds the file's lock owns the attempt. The kernel drops the lock when its holder dies.
"""

import fcntl
import json
import math
import os
import signal
from contextlib import suppress
from typing import Any, NotRequired, Self, TypedDict

# A keeper writes its version in the status. From 2 on, it takes connections.
VERSION, FIRST_WITH_SOCKET = 2, 2

# Tells a keeper to read its record again. Other processes ignore this signal, so it does no harm
# to one that has just been given the keeper's process id.
WAKE_SIGNAL = signal.SIGURG
# Tells a keeper to make its socket, which most jobs never need. It is as harmless.
LISTEN_SIGNAL = signal.SIGWINCH

# Holds an attempt's handle. All of its processes inherit it, so orphans can be found by it.
HANDLE_VARIABLE = "DIBS_ATTEMPT_ID"

# The prefix of the temporary folders that a keeper makes for one attempt.
PRIVATE_PREFIX = "dibs-attempt-"

_LIMIT_AT, _PID_AT, _STATUS_AT, _ORDER_AT = 1, 8, 16, 4096
_NO_WORD, _STOP, _PASS_ON = b"\0", b"\1", b"\2"
_LONGEST_ERROR = 240  # characters; JSON may spend 12 bytes on each


class HookOrders(TypedDict):
    """What `sitecustomize.py` needs to know beyond the job's variables."""

    pinned: list[str]  # the variables that SimpleTuner may not change
    gang: bool
    on_cpu: bool
    adds_multi_gpu: bool  # a --multi_gpu is dibs's own, and not the submitter's


class MemoryOrders(TypedDict):
    asked: int  # bytes
    enforced: bool
    unit_resets: bool  # dibs's systemd unit undoes what a limit does to its cgroup


class MemoryStop(TypedDict):
    """The figures, in bytes, for which a keeper stopped its job."""

    held: int
    asked: int | None
    # With these, memory was short. Without them, the job had reached its hard limit.
    spare: NotRequired[int]
    capacity: NotRequired[int]
    of_cgroup: NotRequired[bool]


class RunnerOrders(TypedDict):
    """How to run the program that a job has in its command's place. See `model/runners.py`."""

    command: list[str]  # which goes before the job's own
    installation: str  # the folder that it imports dibs from
    folder_variable: str
    log_variable: str
    script_link: str  # the name, in its folder, of a link to the job's script
    secret_variables: list[str]  # which it alone gets, and no command beside the job
    stop_notice: int


class Order(TypedDict):
    handle: str
    command: list[str]
    cwd: str
    env: dict[str, str]
    log: str
    files: dict[str, str]
    gpu_locks: list[str]
    options: dict[str, Any]  # the job's `RunOptions`, with signals as numbers
    # An order of the first release lacks most of the fields below.
    account: NotRequired[str | None]
    lease: NotRequired[str | None]  # the file of the lease that it may run under
    result_copy: NotRequired[str | None]  # where its result must outlive the record
    shell: NotRequired[bool]  # the command is bash's, or sh's on a machine without bash
    path_stayed: NotRequired[bool]  # it lacks its submitter's PATH
    rlimits: NotRequired[dict[str, int]]
    nice: NotRequired[int]
    hook: NotRequired[HookOrders]
    runner: NotRequired[RunnerOrders | None]
    gpu_mark: NotRequired[int | None]  # its queue's, if it shares its GPU's lock
    memory: NotRequired[MemoryOrders | None]
    idle_timeout: NotRequired[float | None]  # for an interactive job that nobody is attached to
    script: NotRequired[tuple[str, str] | None]  # its path, in a folder to make, and its text


class RunStatus(TypedDict, total=False):
    """What a keeper has recorded of an attempt: its progress, and finally its result."""

    version: int
    handle: str  # files are reused, and a power cut may bring back an earlier state
    follows: str  # of a successor that is being claimed: the handle of its predecessor
    cgroup: str | None
    pid: int
    pid_started: int  # in clock ticks since boot; with `pid`, it names one process for good
    private_folders: list[str]
    output: str  # the job's pipe, as the links in /proc name it
    errors: str  # likewise, if standard error has a pipe of its own
    started_at: float
    warned: bool  # it was sent its `warn_signal`
    timed_out: bool
    idle_for: float  # it was stopped after so many seconds of being detached and idle
    ended_by_itself: bool  # the command ended before the keeper did anything to stop it
    exit_code: int
    signal: int
    error: str  # why the command could not start
    lost: str  # why the attempt counts as lost, whatever its exit code
    left_running: str  # what had to be stopped after the command had ended by itself
    lost_output: int  # bytes that its log had no room for
    file_failure: str  # why its `output` or its `error` file is not whole
    gpu_taken: bool  # another queue holds one of its GPUs, so it did not start
    peak_memory: int  # bytes
    cpu_seconds: float
    standing: tuple[int | None, int, int, float]  # a `Standing`, for the other keepers
    memory_stop: MemoryStop
    oom_killed: bool  # the kernel killed one of its processes for lack of memory
    result_path: str  # the value of DIBS_RESULT
    has_result: bool  # what it wrote there is in the record
    result_error: str  # why that is not
    ended_at: float  # present only once all of the attempt's processes are gone


class Record:
    def __init__(self, path: str) -> None:
        self.path, self._handle = path, path.rpartition("/")[2]
        self._fd = os.open(path, os.O_RDWR)

    @staticmethod
    def content(order: bytes, claimed: bool = False, may_pass_on: bool = False) -> bytes:
        """Returns the bytes of a new record. A keeper takes a `claimed` one as abandoned."""
        head = (_PASS_ON if may_pass_on else _NO_WORD).ljust(_PID_AT, b"\0")
        head += (-claimed).to_bytes(_STATUS_AT - _PID_AT, "little", signed=True)
        return head.ljust(_ORDER_AT, b"\0") + order

    @staticmethod
    def create(path: str, content: bytes) -> None:
        try:
            if not os.path.isdir(folder := os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(content)
        except OSError:
            with suppress(OSError):
                os.unlink(path)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def lock(self, wait: bool) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    @property
    def withdrawn(self) -> bool:
        """Whether the server has removed the record, so that nothing may start from it."""
        # A symbolic link stands for a record that was cleared away while a keeper had it open.
        return os.fstat(self._fd).st_nlink == 0 and not os.path.islink(self.path)

    @property
    def claimed(self) -> bool:
        return self.keeper_pid != 0

    def claim(self) -> None:
        pid = os.getpid().to_bytes(_STATUS_AT - _PID_AT, "little", signed=True)
        os.pwrite(self._fd, pid, _PID_AT)

    @property
    def stop_requested(self) -> bool:
        return os.pread(self._fd, 1, 0) == _STOP

    def request_stop(self) -> None:
        os.pwrite(self._fd, _STOP, 0)
        self._wake_keeper()

    @property
    def may_pass_on(self) -> bool:
        """Whether its keeper may start a successor, once the attempt has completed."""
        return os.pread(self._fd, 1, 0) == _PASS_ON

    def allow_passing_on(self, allowed: bool) -> None:
        if not self.stop_requested:
            os.pwrite(self._fd, _PASS_ON if allowed else _NO_WORD, 0)

    @property
    def new_time_limit(self) -> float:
        """The time limit that replaces the order's, in seconds. Zero if there is none."""
        return int.from_bytes(os.pread(self._fd, _PID_AT - _LIMIT_AT, _LIMIT_AT), "little") / 1000

    def set_time_limit(self, seconds: float) -> None:
        milliseconds = math.ceil(seconds * 1000)
        os.pwrite(self._fd, milliseconds.to_bytes(_PID_AT - _LIMIT_AT, "little"), _LIMIT_AT)
        self._wake_keeper()

    def request_socket(self) -> None:
        self._wake_keeper(LISTEN_SIGNAL)

    def _wake_keeper(self, number: int = WAKE_SIGNAL) -> None:
        """Wakes the keeper. One that has yet to write its id will read the record afterwards."""
        pid = self.keeper_pid
        if pid > 0 and not self.lock(wait=False):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def order(self) -> Order:
        order: Order = json.loads(self._order_and_result()[0])
        if "options" not in order:  # release 0.1 wrote them beside the other fields
            order["options"] = dict(order)
        return order

    def result(self) -> bytes:
        """Returns what the job wrote to DIBS_RESULT, if the status says that it is here."""
        return self._order_and_result()[1]

    def write_result(self, result: bytes) -> None:
        offset, content = _ORDER_AT + len(self._order_and_result()[0]), b"\0" + result
        while content:
            written = os.pwrite(self._fd, content, offset)
            offset, content = offset + written, content[written:]
        os.ftruncate(self._fd, offset)

    def _order_and_result(self) -> tuple[bytes, bytes]:
        content = os.pread(self._fd, os.fstat(self._fd).st_size, _ORDER_AT)
        order, _, result = content.partition(b"\0")
        return order, result

    def status(self) -> RunStatus:
        text = os.pread(self._fd, _ORDER_AT - _STATUS_AT, _STATUS_AT).partition(b"\0")[0]
        try:
            status: RunStatus = json.loads(text.decode()) if text else {}
        except ValueError:  # torn by a power cut
            return {}
        return status if status.get("handle", self._handle) == self._handle else {}

    def write_status(self, status: RunStatus) -> None:
        status["version"], status["handle"] = VERSION, self._handle
        if "error" in status:
            status["error"] = status["error"][:_LONGEST_ERROR]
        if "file_failure" in status:
            status["file_failure"] = status["file_failure"][: _LONGEST_ERROR // 2]
        text = json.dumps(status).encode()
        os.pwrite(self._fd, text.ljust(_ORDER_AT - _STATUS_AT, b"\0"), _STATUS_AT)

    def sync(self) -> None:
        """Syncs the record and its name to disk."""
        os.fsync(self._fd)
        folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def copy_result(self, path: str, has_result: bool) -> None:
        """Copies the record, without its order, to the path. A failure is ignored."""
        with suppress(OSError):
            written = b"\0" + self.result() if has_result else b""
            Record.create(path, os.pread(self._fd, _ORDER_AT, 0) + written)

    @property
    def keeper_pid(self) -> int:
        raw = os.pread(self._fd, _STATUS_AT - _PID_AT, _PID_AT)
        return int.from_bytes(raw, "little", signed=True)
