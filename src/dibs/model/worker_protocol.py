"""What a worker and the server say to each other, as MessagePack over a WebSocket.

A field may be added with a default if the other side can safely ignore it. A job option goes in
`RunOptions`, of which each worker says which it knows. Any other change needs a new PROTOCOL.
"""

from msgspec import Struct

from dibs.model.backend_messages import AttemptEnded, GpuFinding, Holding, Launch
from dibs.model.log_limits import LogLimits
from dibs.model.node import GpuUse, Node
from dibs.model.resources import ResourceUse
from dibs.model.streams import StreamRequest
from dibs.model.workers import Facts

PROTOCOL = 4
PATH = "/api/v1/worker"
# Headers, so that they can be read whatever becomes of the messages.
TOKEN_HEADER, PROTOCOL_HEADER = "x-worker-token", "x-dibs-protocol"
LARGEST_MESSAGE = 16 * 2**20


class WorkerMessage(Struct, frozen=True, tag=True):
    pass


class Hello(WorkerMessage, frozen=True):
    facts: Facts
    node: Node
    handles: tuple[str, ...]
    busy_ports: tuple[int, ...] = ()


class Described(WorkerMessage, frozen=True):
    """A worker's description of its node. The first one says that it is ready for jobs."""

    node: Node


class Heartbeat(WorkerMessage, frozen=True):
    sent_at: float  # on the worker's own clock; the answer gives it back
    lease: float  # the length of the one that it holds
    use: dict[str, GpuUse] = {}
    busy_ports: tuple[int, ...] = ()
    used: dict[str, ResourceUse] = {}  # by handle


class Output(WorkerMessage, frozen=True):
    """A piece of a log. The next is sent once this one is `Stored`."""

    handle: str
    offset: int
    data: bytes
    ending: bool = False  # it stands for all the rest, so it may take the last of the disk


class Ended(WorkerMessage, frozen=True):
    """A replica's end, sent once its log is stored, and on each connection until its release."""

    report: AttemptEnded


class Found(WorkerMessage, frozen=True):
    """A finding on a replica's GPUs. One that is lost is made up for by the next."""

    finding: GpuFinding


class Known(Struct, frozen=True):
    """An attempt, as the server knows it."""

    handle: str
    holding: Holding = Holding()
    stop: bool = False
    stale: bool = False  # it counts for nothing any more, but its log is still wanted
    log_size: int = 0
    time_limit: float | None = None


class Welcome(WorkerMessage, frozen=True):
    """The answer to a Hello: a lease from when that was sent, and the attempts to keep running."""

    name: str
    heartbeat: float
    timeout: float
    attempts: tuple[Known, ...]
    server_time: float | None = None
    left_alone: tuple[str, ...] = ()  # handles of jobs that its database has never had


class Heard(WorkerMessage, frozen=True):
    """The answer to a heartbeat, which renews the lease. Without `sent_at`, it asks for one."""

    sent_at: float | None
    heartbeat: float
    timeout: float
    server_time: float | None = None
    log_limits: LogLimits = LogLimits()


class Start(WorkerMessage, frozen=True):
    launch: Launch


class Stop(WorkerMessage, frozen=True):
    handle: str


class Retime(WorkerMessage, frozen=True):
    handle: str
    time_limit: float


class Stored(WorkerMessage, frozen=True):
    handle: str
    size: int
    disk_full: bool = False  # the server has no room for more of it


class Release(WorkerMessage, frozen=True):
    handle: str


class Dismissed(WorkerMessage, frozen=True):
    """Tells a worker that it is removed or done, so that it stops what it has and exits."""

    reason: str


class Refused(WorkerMessage, frozen=True):
    """The server turns a worker away. Its form never changes, so that any release can read it."""

    reason: str
    final: bool = True  # trying again would not help


class StreamOpen(WorkerMessage, frozen=True):
    stream: int  # its number, which is used once on a connection
    handle: str
    request: StreamRequest


class StreamData(WorkerMessage, frozen=True):
    stream: int
    channel: int
    data: bytes


class StreamCredit(WorkerMessage, frozen=True):
    """Lets the other side send so many more bytes on a stream."""

    stream: int
    size: int


class StreamEnd(WorkerMessage, frozen=True):
    stream: int
    error: tuple[str, str] | None = None  # its code and its detail
    abort: bool = False  # what has been sent and is yet to be handled must be dropped


StreamMessage = StreamData | StreamCredit | StreamEnd
FromWorker = Hello | Described | Heartbeat | Output | Ended | Found | StreamMessage
ToWorker = (
    Welcome
    | Heard
    | Start
    | Stop
    | Retime
    | Stored
    | Release
    | Dismissed
    | Refused
    | StreamOpen
    | StreamMessage
)
