"""What the control loop needs of a place that runs attempts."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from dibs.model.backend_messages import (
    AttemptEnded,
    AttemptRef,
    CloudLaunch,
    Holding,
    Launch,
    TreeCheck,
)
from dibs.model.cloud import CloudProgress
from dibs.model.errors import Invalid
from dibs.model.node import GpuUse, Node, Place
from dibs.model.queue import SyncedQueues
from dibs.model.resources import ResourceUse
from dibs.model.settings import Settings
from dibs.model.streams import Stream, StreamRequest
from dibs.model.worker_protocol import Dismissed, Known, Refused
from dibs.model.workers import Presence
from dibs.node.job_files import JobFiles

L = TypeVar("L", contravariant=True)  # the kind of launch that a back end takes


class Capabilities(NamedTuple):
    """What a back end can do beyond starting and stopping attempts."""

    retimes: bool = False  # it can change the time limit of a running attempt
    picks_gpus: bool = False  # a job gets the very cards that the scheduler chose
    runs_in_cwd: bool = False  # a job runs in its submitter's directory, if its node has that


# Those of the back ends whose attempts run under keepers: the server's machine, and workers.
WITH_KEEPERS = Capabilities(retimes=True, picks_gpus=True, runs_in_cwd=True)


class RunningReplica(NamedTuple):
    """What a back end needs to find a replica that may be running."""

    ref: AttemptRef
    holding: Holding
    lease: float | None
    worker_id: str | None
    remote: CloudProgress | None


class Backend(Protocol[L]):
    """A place that runs attempts. No call blocks: what comes of one arrives later, as a `Report`.

    Every replica that is started or adopted is reported ended, and again after each restart
    until it is released. A back end overrides only the methods that it needs.
    """

    capabilities: Capabilities = Capabilities()

    def start(self, launch: L) -> None: ...

    def stop(self, ref: AttemptRef) -> None: ...

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        """Gives a replica a new time limit, counted from its start."""
        return

    def is_in_reach(self, ref: AttemptRef) -> bool:
        """Returns False while an order for the replica would have to wait for its node."""
        return True

    def resource_use(self, ref: AttemptRef) -> ResourceUse | None:
        """Returns what a running replica had used when it was last measured, if it has been."""
        return None

    async def serve_stream(self, ref: AttemptRef, request: StreamRequest, stream: Stream) -> None:
        """Serves the far end of a stream until it ends. A `DibsError` reaches the near end."""
        raise Invalid(f"job {ref.job_id} runs on {ref.node}, which no stream can reach")

    def adopt(self, replicas: Sequence[RunningReplica]) -> None:
        """Takes up all the replicas that an earlier server left here."""
        return

    def recover_start(self, replica: RunningReplica, cause: str) -> None:
        """Finds out what began of a replica whose `start` raised, so as to report its end."""
        return

    def release(self, ref: AttemptRef) -> None:
        """Forgets a replica whose end is committed."""
        return

    def configure(self, settings: Settings) -> None:
        """Takes the server's settings, at its start and after each change."""
        return


class HostBackend(Backend[Launch], Protocol):
    """The back end of the server's own machine."""

    @property
    def node(self) -> Node: ...

    @property
    def gpu_use(self) -> Mapping[str, GpuUse]: ...

    def new_handle(self) -> str: ...

    def busy_ports(self) -> frozenset[int]: ...

    def check_tree(self, check: TreeCheck) -> None: ...

    def erase(self, jobs: Sequence[tuple[str, int]]) -> None:
        """Removes the files of deleted jobs, given each one's id and number of attempts."""


class SuccessorBackend(Protocol):
    """Lets this machine's keepers start waiting jobs themselves, each as another job completes."""

    @property
    def started(self) -> Mapping[str, float]:
        """When each successor started, by handle, until the next `offer` or `extend`."""

    @property
    def is_idle(self) -> bool:
        """Whether nothing is left of any offer."""

    def recover(self, offered: Sequence[AttemptRef]) -> list[AttemptRef]:
        """Recalls an earlier server's successors. Returns those that have started, to adopt."""

    def room(self) -> int:
        """Returns how many more it could take. No earlier server's offers may be stored by now."""

    def is_waiting(self, handle: str) -> bool:
        """Whether it has that successor, which has not started."""

    def has_news(self) -> bool:
        """Whether a successor has started."""

    def collect(self, recall: bool) -> list[AttemptEnded]:
        """Brings `started` up to date, and returns the ends of the predecessors, each once.

        After a recall, no other successor starts until the next `offer`.
        """

    def offer(
        self,
        order: Sequence[str],
        launches: Sequence[Launch],
        predecessors: Collection[str],
        deadline: float,
    ) -> None:
        """Replaces the recalled successors. It takes handles, and the launches of the new ones."""

    def extend(self, launches: Sequence[Launch]) -> None:
        """Adds successors behind those that are out."""


class CloudBackend(Backend[CloudLaunch], Protocol):
    """A cloud provider. Its `start` also resumes an attempt that an earlier server left."""

    is_private: bool  # it is on a private network itself, and so may reach others that are

    def confirm(self, ref: AttemptRef) -> None:
        """Lets an attempt take its next step, since its last `Progressed` is committed."""

    def look_for_stray(self, handle: str, asked_at: float) -> None: ...

    async def take_webhook(self, headers: Mapping[str, str], body: bytes) -> None:
        """Takes a webhook. Raises Unauthenticated unless the provider signed it."""


class Greeting(Struct, frozen=True):
    """What to tell a worker that has joined, once what came of its joining is committed."""

    worker_id: str
    link: int
    name: str
    expected: list[tuple[AttemptRef, Known]]
    fenced: frozenset[str]  # handles
    left_alone: tuple[str, ...]  # handles


# Ends a worker's connection so that it dials again, and reconciles what it has with the server.
REDIAL = Refused("the server met an error, which its log has", final=False)


class WorkerBackend(Backend[Launch], Protocol):
    """The connections to workers."""

    def presence(self, worker_id: str) -> Presence: ...

    def await_return(self, worker_id: str, handle: str, lease: float | None) -> None:
        """Gives the worker of a running replica a full timeout in which to be heard."""

    def greet(self, greeting: Greeting) -> None: ...

    async def serve(
        self,
        worker_id: str,
        server_address: str | None,
        receive: Callable[[], Awaitable[bytes | None]],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """Serves one connection of a worker whose token has been checked, until it ends."""

    def turn_away(self, worker_id: str, link: int | None, why: Dismissed | Refused) -> None:
        """Ends that connection of the worker or, given None, whichever it has."""


class ClusterView(Protocol):
    """What is known of a Kubernetes cluster."""

    @property
    def nodes(self) -> Mapping[str, Node]: ...

    @property
    def queues(self) -> SyncedQueues | None:
        """The cluster's queues, or None unless the server takes its own from there."""

    @property
    def lasting_paths(self) -> tuple[str, ...]:
        """The folders in which a Pod's writes outlast it."""

    def empty_nodes(self) -> list[Node]:
        """Returns the nodes as they would be without the Pods of others."""

    def address_of(self, leader: AttemptRef) -> str:
        """Returns the address at which a gang finds its rank 0."""


class ClusterBackend(Backend[Launch], ClusterView, Protocol):
    """A Kubernetes cluster."""


class _Absent(Backend[Any]):
    """Stands for a cluster or a cloud that an earlier server had, and this one lacks."""

    def start(self, launch: object) -> None: ...

    def stop(self, ref: AttemptRef) -> None: ...


class Backends(NamedTuple):
    """A server's back ends, and the files in which all of them keep their jobs' output."""

    files: JobFiles
    local: HostBackend
    workers: WorkerBackend
    cloud: CloudBackend | None = None
    cluster: ClusterBackend | None = None
    local_jobs: bool = True  # whether the server's own machine takes any
    lineup: SuccessorBackend | None = None

    def at(self, place: Place) -> Backend[Any]:
        if place is Place.LOCAL:
            return self.local
        if place is Place.WORKER:
            return self.workers
        return (self.cloud if place is Place.CLOUD else self.cluster) or _Absent()

    def capabilities(self, place: Place) -> Capabilities:
        return self.at(place).capabilities

    def resource_use(self, ref: AttemptRef) -> ResourceUse | None:
        return self.at(ref.place).resource_use(ref)
