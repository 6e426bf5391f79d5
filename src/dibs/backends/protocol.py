"""What the control loop needs of a place that runs attempts."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from dibs.model.backend_messages import AttemptRef, CloudLaunch, Launch, TreeCheck
from dibs.model.node import GpuUse, Node, Place
from dibs.model.queue import SyncedQueues
from dibs.model.worker_protocol import Dismissed, Known, Refused
from dibs.model.workers import Presence


class Files(Protocol):
    """A job's logs, snapshots and outputs. These calls may block, and any thread may make them."""

    def log_path(self, job_id: str, attempt: int, rank: int = 0) -> str: ...

    def outputs_folder(self, job_id: str, attempt: int) -> str: ...

    def snapshot_folder(
        self, job_id: str, attempt: int, for_other_account: bool, nth: int = 0
    ) -> str: ...

    def has_room_for_a_log(self) -> bool: ...

    def log_size(self, job_id: str, attempt: int, rank: int = 0) -> int: ...

    def read_log(self, job_id: str, attempt: int, offset: int, rank: int = 0) -> bytes: ...

    def note_gpu_use(self, job_id: str, attempt: int, line: bytes) -> None: ...

    def read_gpu_use(self, job_id: str, attempt: int) -> bytes: ...

    def write_log(self, ref: AttemptRef, offset: int, data: bytes, ending: bool = False) -> int: ...

    def set_aside_log(self, ref: AttemptRef) -> None: ...

    def tail_offset(self, job_id: str, attempt: int, lines: int, rank: int = 0) -> int: ...


class Backend(Protocol):
    """No call blocks or raises. What comes of one arrives later, as a `Report`.

    Every attempt that is started or adopted is reported ended, and again after each restart
    until it is released.
    """

    @property
    def node(self) -> Node: ...

    @property
    def gpu_use(self) -> Mapping[str, GpuUse]: ...

    @property
    def files(self) -> Files: ...

    def new_handle(self) -> str: ...

    def busy_ports(self) -> frozenset[int]: ...

    def start(self, launch: Launch) -> None: ...

    def stop(self, ref: AttemptRef) -> None: ...

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        """Gives it a new time limit, counted from its start."""

    def check_tree(self, check: TreeCheck) -> None: ...

    def adopt(self, running: Sequence[tuple[AttemptRef, tuple[str, ...]]]) -> None:
        """Takes up all the attempts, with their GPUs' UUIDs, that an earlier server left."""

    def release(self, ref: AttemptRef) -> None: ...

    def erase(self, jobs: Sequence[tuple[str, int]]) -> None:
        """Removes the files of deleted jobs, given each one's id and number of attempts."""


class Provider(Protocol):
    """A cloud. As with a `Backend`, only `hear` waits or raises."""

    is_private: bool  # it is on a private network itself, and so may reach others that are

    def start(self, launch: CloudLaunch) -> None:
        """Also takes up an attempt that an earlier server left."""

    def stop(self, ref: AttemptRef) -> None: ...

    def confirm(self, ref: AttemptRef) -> None:
        """Its last `Progressed` is committed."""

    def look_for_stray(self, handle: str, asked_at: float) -> None: ...

    async def hear(self, headers: Mapping[str, str], body: bytes) -> None:
        """A webhook. Raises Unauthenticated unless the provider signed it."""


class Greeting(Struct, frozen=True):
    """What to tell a worker that has joined, once what came of its joining is committed."""

    worker_id: str
    link: int
    name: str
    expected: list[tuple[AttemptRef, Known]]
    fenced: frozenset[str]  # handles
    left_alone: tuple[str, ...]  # handles


class Workers(Protocol):
    """The connections to workers. But for `serve`, no call blocks or raises."""

    def presence(self, worker_id: str) -> Presence: ...

    def set_times(self, heartbeat: float, timeout: float) -> None: ...

    def await_return(self, worker_id: str, handle: str, lease: float | None) -> None:
        """For an attempt that an earlier server left. Its worker gets a full timeout."""

    def greet(self, greeting: Greeting) -> None: ...

    async def serve(
        self,
        worker_id: str,
        server_address: str | None,
        receive: Callable[[], Awaitable[bytes | None]],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """One connection of a worker whose token has been checked, until it ends."""

    def turn_away(self, worker_id: str, link: int | None, why: Dismissed | Refused) -> None:
        """Ends that connection of the worker's, or whichever it has."""

    def start(self, launch: Launch) -> None: ...

    def stop(self, ref: AttemptRef) -> None: ...

    def retime(self, ref: AttemptRef, seconds: float) -> None: ...

    def release(self, ref: AttemptRef) -> None: ...


class ClusterBackend(Protocol):
    """Kubernetes. As with a `Backend`, no call blocks or raises."""

    @property
    def nodes(self) -> Mapping[str, Node]: ...

    @property
    def queues(self) -> SyncedQueues | None:
        """None unless the cluster is their source."""

    @property
    def lasting_paths(self) -> tuple[str, ...]:
        """The folders in which a Pod's writes outlast it."""

    def empty_nodes(self) -> list[Node]:
        """As they would be without the Pods of others."""

    def drain_after(self, failures: int | None) -> None:
        """How many Pods in a row a node may refuse."""

    def address_of(self, leader: AttemptRef) -> str:
        """Where a gang finds its rank 0."""

    def start(self, launch: Launch) -> None: ...

    def stop(self, ref: AttemptRef) -> None: ...

    def adopt(self, running: Sequence[AttemptRef]) -> None: ...

    def release(self, ref: AttemptRef) -> None: ...


class Backends(NamedTuple):
    local: Backend
    workers: Workers
    cloud: Provider | None = None
    cluster: ClusterBackend | None = None
    local_jobs: bool = True  # whether the server's own machine takes any

    def start(self, launch: Launch) -> None:
        if runner := self._runner(launch.ref):
            runner.start(launch)

    def stop(self, ref: AttemptRef) -> None:
        if holder := (self.cloud if ref.place is Place.CLOUD else self._runner(ref)):
            holder.stop(ref)

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        (self.local if ref.place is Place.LOCAL else self.workers).retime(ref, seconds)

    def release(self, ref: AttemptRef) -> None:
        if runner := self._runner(ref):
            runner.release(ref)

    def _runner(self, ref: AttemptRef) -> Backend | Workers | ClusterBackend | None:
        if ref.place is Place.LOCAL:
            return self.local
        return {Place.WORKER: self.workers, Place.KUBERNETES: self.cluster}.get(ref.place)
