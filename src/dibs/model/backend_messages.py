"""What the control loop and a back end say to each other."""

import re
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.cloud import CloudProgress, TrainingInputs
from dibs.model.node import Device, Node, Place
from dibs.model.resources import ResourceUse
from dibs.model.snapshots import TreeOrder
from dibs.model.units import UNIT, Amount, format_duration
from dibs.model.workers import WorkerReport

# The device plugin shows a container its GPUs and no others, and these variables would undo that.
CHOOSES_GPUS = re.compile(r"(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")


class AttemptRef(Struct, frozen=True):
    """One replica of an attempt."""

    job_id: str
    number: int
    handle: str
    rank: int = 0
    place: Place = Place.LOCAL
    node: str = ""


class PodOptions(Struct, frozen=True):
    """What a Pod needs beyond the rest of its launch."""

    image: str
    resources: tuple[tuple[str, int], ...]
    open_env: dict[str, str]  # the variables that are no secret
    leader: AttemptRef | None  # rank 0, if it is one of a gang


class RunOptions(Struct, frozen=True, kw_only=True):
    """The options of a job that only its executor reads: its keeper, or its Pod.

    A launch and a keeper's order carry them whole, and a worker says which of them it knows.
    """

    time_limit: float | None = None
    grace: float = 30.0
    stop_signal: str = "SIGTERM"
    umask: int = 0o022
    interactive: bool = False  # clients attach to its standard input
    terminal: tuple[int, int] | None = None  # its rows and columns; without it, that is a pipe
    # Patterns in a job's spec, and paths in a launch. A relative one starts in its directory.
    output: str | None = None
    error: str | None = None
    append_output: bool = False
    warn_signal: str | None = None
    warn_before: float = 60.0
    # A module of dibs and its arguments, which each node runs in the command's place.
    runner: tuple[str, ...] = ()

    @property
    def stated_options(self) -> frozenset[str]:
        """The names of the run options that differ from their defaults."""
        plain = RunOptions()
        return frozenset(n for n in RUN_OPTION_NAMES if getattr(self, n) != getattr(plain, n))


RUN_OPTION_NAMES = frozenset(RunOptions.__struct_fields__)


class GpuPart(Struct, frozen=True):
    """What a replica is promised of a card that it shares."""

    amount: Amount
    memory: int | None  # bytes; None if the card does not say how much it has


class Holding(Struct, frozen=True):
    """The GPUs of one replica, as its machine needs to know them to watch their use."""

    uuids: tuple[str, ...] = ()
    part: GpuPart | None = None  # None if it has them to itself
    booking: bool = False  # what runs on them is started by hand, and not by the job
    idle_gpu_seconds: float = 0.0  # so far

    @property
    def amount(self) -> Amount:
        return self.part.amount if self.part else UNIT

    def memory_on(self, card_memory: int | None) -> int:
        """Returns the bytes that it is promised of a card with that much."""
        return (self.part and self.part.memory) or (card_memory or 0) * self.amount // UNIT


class ScriptCopy(Struct, frozen=True):
    """A job's script, and where to write it: in a new folder, which goes when the attempt ends."""

    path: str
    text: str


class Launch(Struct, frozen=True, kw_only=True):
    """An order to start an attempt."""

    ref: AttemptRef
    command: tuple[str, ...]
    cwd: str
    env: dict[str, str]
    devices: tuple[Device, ...]
    files: dict[str, str]  # to write before the command starts, by absolute path
    gpu_part: GpuPart | None = None  # None if it has its devices to itself
    options: RunOptions = RunOptions()
    memory: int | None = None  # the bytes that it asked for
    enforce_memory: bool = False
    idle_timeout: float | None = None  # ends an interactive job that is detached and idle
    # The Unix account to run as, if not the back end's own. Empty if it needs one, and has none.
    account: str | None = None
    fenced: bool = False
    port: int | None = None  # that it is to listen on, and that must be free
    cwd_optional: bool = False  # nobody chose it, so a worker that lacks it may use its own
    container: PodOptions | None = None
    shell: bool = False  # the machine that runs it chooses the shell
    rlimits: dict[str, int] = {}
    nice: int = 0
    in_gang: bool = False
    tree: TreeOrder | None = None  # to make or find before the command starts
    path_stayed: bool = False  # it is in a tree of the node's own, without its submitter's PATH
    booking: bool = False
    pinned: tuple[str, ...] = ()  # the variables that SimpleTuner's own files may not override
    script: ScriptCopy | None = None

    @property
    def holding(self) -> Holding:
        return Holding(tuple(device.uuid for device in self.devices), self.gpu_part, self.booking)

    def with_time_limit(self, seconds: float | None) -> "Launch":
        return replace(self, options=replace(self.options, time_limit=seconds))


class CloudLaunch(Struct, frozen=True, kw_only=True):
    """An order to take an attempt at the provider on from wherever `remote` says that it is."""

    ref: AttemptRef
    model: str
    training: TrainingInputs | None
    refusal: str | None  # why there is no training to send
    hf_token: str | None
    remote: CloudProgress


class TreeCheck(Struct, frozen=True):
    """An order to find the files of a git work tree that changed while a job waited."""

    job_id: str
    root: str
    commit: str
    account: str | None  # whose rights it is read with
    since: float
    until: float


class Ending(StrEnum):
    EXITED = "exited"
    LAUNCH_FAILED = "launch_failed"
    LOST = "lost"
    # Its command did not run and now never will, through no fault of the job.
    UNSTARTED = "unstarted"
    CANCELLED = "cancelled"  # by someone at the provider, or for being detached and idle
    UNKNOWN = "unknown"


def describe_idle_stop(seconds: float) -> str:
    """Returns the detail of the end of an interactive job that nobody came back to."""
    return f"stopped after {format_duration(seconds)} detached and idle (detached_idle_timeout)"


class ErrorLine(Struct, frozen=True):
    """The line of a replica's output that says why it failed."""

    text: str
    blames_peer: bool = False  # it says that another rank has gone, or does not answer
    is_fatal: bool = False  # it tells of an error of its own, which surely ended a process


class AttemptEnded(Struct, frozen=True, kw_only=True):
    """A report that all of a replica's processes are gone."""

    ref: AttemptRef
    ending: Ending
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    ended_by_itself: bool = False  # before any stop reached it
    detail: str | None = None
    left_running: str | None = None  # what was stopped after the command had ended
    has_log: bool = False  # the server has a file of its output
    lost_output: int = 0  # bytes that its log had no room for
    file_failure: str | None = None  # why its `output` or its `error` file is not whole
    warned: bool = False  # it was sent its `warn_signal`
    idle_gpu_seconds: float = 0.0
    used: ResourceUse | None = None
    memory_stop: str | None = None  # why its keeper stopped it for its memory
    oom_killed: bool = False  # the kernel killed one of its processes for lack of memory
    result: bytes | None = None  # as it wrote them to DIBS_RESULT
    result_error: str | None = None  # why what it wrote there could not be had
    error_line: ErrorLine | None = None  # the server adds this, from its log
    started_at: float | None = None
    ended_at: float | None = None
    remote: CloudProgress | None = None


class Overuse(Struct, frozen=True):
    """A replica's memory on a shared card, where that is more than its part. Both are in bytes."""

    held: int
    promised: int
    must_go: bool = False  # with it there, the card cannot give each neighbour its part


class GpuFinding(Struct, frozen=True, kw_only=True):
    """What is amiss in a replica's use of GPUs. It is reported on a change, and while it lasts."""

    ref: AttemptRef
    overuse: Overuse | None = None
    trespassed: tuple[str, ...] = ()  # the UUIDs of cards that it computes on, and was not given
    idle: dict[str, float] = {}  # by UUID: the seconds for which it has left a card at 0%
    idle_gpu_seconds: float = 0.0  # since it began


class Progressed(Struct, frozen=True):
    """A cloud attempt's next step. The back end waits until it is told that this is committed."""

    ref: AttemptRef
    remote: CloudProgress
    event: str | None = None  # for the job's story


class StraySettled(Struct, frozen=True):
    """A prediction whose creation was in doubt has been found and stopped, or never came."""

    handle: str
    billed_seconds: float = 0.0


class NodeChanged(Struct, frozen=True):
    node: Node


class NodeGone(Struct, frozen=True):
    name: str


class QueuesChanged(Struct, frozen=True):
    """A report that the cluster's queues have changed."""


class SuccessorsWanted(Struct, frozen=True):
    """A report that a keeper has found no successor to start, and waits for one."""


class FilesErased(Struct, frozen=True):
    job_ids: tuple[str, ...]


class TreeChecked(Struct, frozen=True):
    job_id: str
    changed: tuple[str, ...] | None  # None if git could not read the tree


Report = (
    AttemptEnded
    | GpuFinding
    | Progressed
    | StraySettled
    | NodeChanged
    | NodeGone
    | QueuesChanged
    | SuccessorsWanted
    | FilesErased
    | TreeChecked
    | WorkerReport
)
