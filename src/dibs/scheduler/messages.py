"""What the scheduler is told, and what it answers. Times are seconds on one steady clock."""

import math
from collections.abc import Collection

from msgspec import Struct

from dibs.model.node import Node
from dibs.model.queue import DEFAULT_QUEUE, Tree
from dibs.model.resources import Grant, Request, Target
from dibs.model.settings import Settings
from dibs.model.units import UNIT, Amount


class SchedJob(Struct, frozen=True, kw_only=True, gc=False):
    """The part of a job that the scheduler needs."""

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
    grace: float = 0.0  # how long it may take to go, once it is told to stop
    spare_grace: float = 0.0  # how much of that it would give up, to start before a blackout
    # Its wait is `waited` plus the time since `waiting_since`, which is None while it is held.
    waited: float = 0.0
    waiting_since: float | None = 0.0

    @property
    def gpus(self) -> int:
        """How many cards it needs, in whole or in part."""
        return self.request.gpus * self.replicas

    @property
    def resources(self) -> tuple[tuple[str, int], ...]:
        """What all replicas ask for, apart from GPUs."""
        return self.request.times(self.replicas).resources

    @property
    def max_runtime(self) -> float:
        return self.time_limit or math.inf

    @property
    def least_grace(self) -> float:
        return self.grace - self.spare_grace

    @property
    def in_cloud(self) -> bool:
        return self.request.target is Target.CLOUD


class Slot(Struct, frozen=True, gc=False):
    """Where one replica runs."""

    node: str
    gpus: tuple[str, ...] = ()  # UUIDs
    amount: Amount = UNIT  # of each of those cards

    @property
    def grants(self) -> tuple[Grant, ...]:
        return tuple([Grant(uuid, self.amount) for uuid in self.gpus])


# A slot for each replica. The placement of a cloud job is empty.
Placement = tuple[Slot, ...]


class Blackout(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A time for which nodes or cards take no jobs, or only one booking."""

    what: str  # a phrase that names it in reasons
    node: str | None  # None for every node
    but: tuple[str, ...] = ()  # the exceptions to every node
    gpus: tuple[str, ...] = ()  # UUIDs; none for the whole node
    starts: float = -math.inf
    ends: float = math.inf
    for_job: str | None = None  # the booking that the cards are set aside for
    amount: Amount = UNIT  # of each card, that the booking needs
    victims: tuple[str, ...] = ()  # the jobs that go first, if a shared card lacks room for all

    @property
    def is_drain(self) -> bool:
        """Whether it has no start, and so lets running jobs finish."""
        return self.starts == -math.inf

    def is_on(self, node: str) -> bool:
        return node == self.node if self.node else node not in self.but

    def overlaps(self, other: "Blackout") -> bool:
        return self.starts < other.ends and other.starts < self.ends


class SetBlackouts(Struct, frozen=True):
    """Replaces all blackouts. Those that have begun by `now` are in force at once."""

    blackouts: tuple[Blackout, ...]
    now: float


class SetSettings(Struct, frozen=True):
    settings: Settings


class SetNode(Struct, frozen=True):
    node: Node


class RemoveNode(Struct, frozen=True):
    """Removes a node, on which no job may be running."""

    name: str


class SetQueues(Struct, frozen=True):
    """Replaces the whole tree of queues, which must still hold the queue of every job."""

    tree: Tree


class SetPaused(Struct, frozen=True):
    """Holds back one user's jobs for the pause after they cancel a job, or ends that pause."""

    user_id: int
    paused: bool


class SetWithheld(Struct, frozen=True):
    """Keeps jobs from starting while they are being changed, or ends that. Others pass them."""

    job_ids: Collection[str]
    withheld: bool


class SetUsage(Struct, frozen=True):
    """Sets each user's recent use, for fair share. From `at` on, the scheduler counts it."""

    at: float
    gpu_hours: dict[int, float]  # by user, decayed to `at`
    last_starts: dict[int, float]


class Enqueue(Struct, frozen=True):
    """Makes a job wait, whether it was new, waiting or running."""

    job: SchedJob


class Occupy(Struct, frozen=True):
    """Records a job that is already running. If it is `leaving`, it has been told to stop."""

    job: SchedJob
    placement: Placement
    started_at: float = 0.0
    leaving: bool = False
    evicted_for: str | None = None
    is_claimed: bool = True  # False if that job has lost its claim to the room since


class Claim(Struct, frozen=True):
    """Restores a claimant: a waiting job that others were evicted for, which is placed first."""

    job_id: str
    placement: Placement | None
    is_first: bool = False  # it goes before the other claimants, as a booking that is due does


class RestoreReservation(Struct, frozen=True):
    """Restores a reservation: how many of the waiting job's replicas each node is kept for."""

    job_id: str
    nodes: dict[str, int]
    wants_nodes: bool


class Expect(Struct, frozen=True):
    """Keeps room for a held job that is about to be ready, until it is ready or `until`."""

    job_id: str
    until: float


class AddDemand(Struct, frozen=True):
    """Counts that many more jobs like this one in its queue's demand, in a copy without them."""

    job: SchedJob
    count: int


class Remove(Struct, frozen=True):
    job_id: str


Change = (
    SetSettings
    | SetNode
    | RemoveNode
    | SetQueues
    | SetWithheld
    | SetBlackouts
    | SetPaused
    | SetUsage
    | Enqueue
    | Occupy
    | Claim
    | RestoreReservation
    | Expect
    | AddDemand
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
    # Jobs whose room is still being vacated. A later plan starts them, once it is empty.
    promises: list[PlannedStart] = []
