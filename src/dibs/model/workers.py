"""Workers: what the server keeps of one, and what it knows while one is connected."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.node import GpuUse, Node
from dibs.model.resources import ResourceUse

TOKEN_PREFIX = "dibsw_"
# The ports that jobs are given. They lie below those that the kernel hands out.
JOB_PORTS = range(20000, 30000)


class WorkerStatus(StrEnum):
    CONNECTING = "connecting"
    IDLE = "idle"
    BUSY = "busy"
    DRAINING = "draining"
    OFFLINE = "offline"


class Facts(Struct, frozen=True, kw_only=True):
    """What a worker says of itself, beside its hardware."""

    instance: str  # of its state folder, which holds the records of its attempts
    boot: str
    name: str | None = None
    persistent: bool = False
    runs_as_root: bool = False
    account: str | None = None  # the agent's
    trust: tuple[str, ...] = ()  # other users whose jobs may run as that account, or "all"
    address: str = "127.0.0.1"  # at which other nodes reach it
    dialled: str | None = None  # the address at which it reaches the server, or its proxy
    pass_env: tuple[str, ...] = ()
    snapshots: str = "/"
    shared_snapshots: str = "/"  # for jobs of other accounts
    version: str = ""
    # The `RunOptions` that it enforces. The default is for a worker that release 0.1 stored.
    run_options: tuple[str, ...] = ("time_limit", "grace", "stop_signal", "umask")


class Worker(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    name: str
    digest: str  # of its token
    created_at: float
    persistent: bool = True
    labels: dict[str, str] = {}  # an admin's, which beat its own
    joined: int | None = None  # its place in the order of first joining
    node: Node | None = None  # as it last described itself
    facts: Facts | None = None
    draining: str | None = None  # why
    drained_of: tuple[str, ...] = ()  # the kinds of job that the drain is for, if not for all
    failed_launches: dict[str, str] = {}  # in a row: each job's kind, by its id
    spent: bool = False  # an ephemeral one has been given its job
    removed: bool = False  # it is kept until its jobs have stopped, and it has been told
    repeat_key: str | None = None  # of the request that made it

    @property
    def fully_drained(self) -> bool:
        return bool(self.draining) and not self.drained_of

    @property
    def drain_reason(self) -> str | None:
        if self.draining and self.drained_of:
            return f"{self.draining}; it still takes jobs unlike those"
        return self.draining


class Presence(Struct):
    """A worker's connection and latest samples. A restart outdates them, so none is stored."""

    connected: bool = False
    ready: bool = False  # it has stopped what it should not be running
    last_heartbeat: float | None = None
    connected_at: float | None = None
    server_address: str | None = None  # the one that it dialled
    busy_ports: frozenset[int] = frozenset()
    use: dict[str, GpuUse] = {}
    used: dict[str, ResourceUse] = {}  # by handle


class WorkerJoined(Struct, frozen=True):
    worker_id: str
    link: int  # tells this connection from its others
    facts: Facts
    node: Node
    handles: frozenset[str]  # of the attempts that it has


class WorkerChanged(Struct, frozen=True):
    """A report that a worker's presence or hardware has changed."""

    worker_id: str
    node: Node | None = None


class WorkerSilent(Struct, frozen=True):
    """A report that a worker has been silent for so long that its leases have run out."""

    worker_id: str
    seconds: float


WorkerReport = WorkerJoined | WorkerChanged | WorkerSilent


def worker_id_in(token: str) -> str | None:
    """Returns the worker's id in a token, by which an agent finds its folder after a rotation."""
    worker_id, _, secret = token.removeprefix(TOKEN_PREFIX).partition("_")
    plain = token.isascii() and worker_id.isalnum() and secret.isalnum()
    return worker_id if token.startswith(TOKEN_PREFIX) and plain else None
