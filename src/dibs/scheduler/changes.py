"""What the scheduler is told, and what it answers. Times are seconds on one steady clock."""

from msgspec import Struct

from dibs.model.job import DEFAULT_QUEUE
from dibs.model.node import Node
from dibs.model.resources import Request
from dibs.model.settings import Settings


class Ticket(Struct, frozen=True, kw_only=True):
    """As much of a job as a decision needs."""

    id: str
    order: int  # of submission
    request: Request
    queue: str = DEFAULT_QUEUE
    user_id: int = 0
    priority: int = 0
    # The starvation boost counts `waited` plus the time since `waiting_since`, which is None
    # while the job is held.
    waited: float = 0.0
    waiting_since: float | None = 0.0


class Placement(Struct, frozen=True):
    node: str
    gpus: tuple[str, ...] = ()  # UUIDs


class SetSettings(Struct, frozen=True):
    settings: Settings


class SetNode(Struct, frozen=True):
    node: Node


class SetPaused(Struct, frozen=True):
    """Holds back one user's jobs while a cancel of theirs settles."""

    user_id: int
    paused: bool


class Enqueue(Struct, frozen=True):
    """The job waits, whatever it did before."""

    ticket: Ticket


class Occupy(Struct, frozen=True):
    """The job is running already."""

    ticket: Ticket
    placement: Placement


class Remove(Struct, frozen=True):
    job_id: str


Change = SetSettings | SetNode | SetPaused | Enqueue | Occupy | Remove


class Start(Struct, frozen=True):
    job_id: str
    placement: Placement


class Plan(Struct):
    starts: list[Start] = []
