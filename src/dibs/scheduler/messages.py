"""What the scheduler is told, and what it answers. Times are seconds on one steady clock."""

from msgspec import Struct

from dibs.model.node import Node
from dibs.model.queue import DEFAULT_QUEUE, Tree
from dibs.model.resources import Request, Target
from dibs.model.settings import Settings


class SchedJob(Struct, frozen=True, kw_only=True, gc=False):
    """As much of a job as a decision needs."""

    id: str
    order: int  # of submission
    request: Request  # of each replica
    replicas: int = 1
    queue: str = DEFAULT_QUEUE
    user_id: int = 0
    team: str | None = None
    priority: int = 0
    preemptible: bool = True
    time_limit: float | None = None
    # Its wait is `waited` plus the time since `waiting_since`, which is None while it is held.
    waited: float = 0.0
    waiting_since: float | None = 0.0

    @property
    def gpus(self) -> int:
        return self.request.gpus * self.replicas

    @property
    def in_cloud(self) -> bool:
        return self.request.target is Target.CLOUD


class Slot(Struct, frozen=True, gc=False):
    """Where one replica runs."""

    node: str
    gpus: tuple[str, ...] = ()  # UUIDs


# A cloud job has none.
Placement = tuple[Slot, ...]


class SetSettings(Struct, frozen=True):
    settings: Settings


class SetNode(Struct, frozen=True):
    node: Node


class RemoveNode(Struct, frozen=True):
    """Nothing may be running there."""

    name: str


class SetQueues(Struct, frozen=True):
    """The whole tree. It must still hold the queue of every job."""

    tree: Tree


class SetPaused(Struct, frozen=True):
    """Holds back one user's jobs while a cancel of theirs settles."""

    user_id: int
    paused: bool


class SetUsage(Struct, frozen=True):
    """What fair share goes by, for each user. From `at` on, the scheduler counts for itself."""

    at: float
    gpu_hours: dict[int, float]  # older ones counted for less
    last_starts: dict[int, float]


class Enqueue(Struct, frozen=True):
    """The job waits, whatever it did before."""

    job: SchedJob


class Occupy(Struct, frozen=True):
    """The job is running already. If it is `leaving`, it has been told to stop."""

    job: SchedJob
    placement: Placement
    started_at: float = 0.0
    leaving: bool = False
    evicted_for: str | None = None


class Claim(Struct, frozen=True):
    """Restores the first choice of a waiting job that others were evicted for."""

    job_id: str
    placement: Placement | None


class RestoreReservation(Struct, frozen=True):
    """Restores a reservation: how many of the waiting job's replicas each node is kept for."""

    job_id: str
    nodes: dict[str, int]
    wants_nodes: bool


class Expect(Struct, frozen=True):
    """The held job is about to be ready. Until then, or `until`, its room is not lent."""

    job_id: str
    until: float


class Remove(Struct, frozen=True):
    job_id: str


Change = (
    SetSettings
    | SetNode
    | RemoveNode
    | SetQueues
    | SetPaused
    | SetUsage
    | Enqueue
    | Occupy
    | Claim
    | RestoreReservation
    | Expect
    | Remove
)


class PlannedStart(Struct, frozen=True):
    job_id: str
    placement: Placement


class Eviction(Struct, frozen=True):
    job_id: str
    for_job: str
    cause: str


class Plan(Struct):
    starts: list[PlannedStart] = []
    evictions: list[Eviction] = []
    # These have room that is not empty yet. A later plan starts them, when it is.
    promises: list[PlannedStart] = []
