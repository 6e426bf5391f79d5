"""Times for which nodes or cards are taken from the queue. Times are seconds since the epoch."""

import math

from msgspec import Struct

from dibs.model.node import Place
from dibs.model.start_times import Moment
from dibs.model.units import UNIT, Amount


class NodeKey(Struct, frozen=True):
    """Identifies a node whatever it is called: the server's host and workers can be renamed."""

    place: Place
    id: str = ""  # a worker's id, or the name of a cluster's node


class Card(Struct, frozen=True):
    uuid: str
    index: int


class Drain(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An admin's order that a card, a node or every node take no jobs.

    With a start it is a maintenance window, in which nothing runs. Without, running jobs finish.
    """

    id: int
    node: NodeKey | None  # None for every node, those that join later too
    resumed: tuple[NodeKey, ...] = ()  # the exceptions to every node
    card: Card | None = None
    starts: float | None = None
    ends: float | None = None  # None until it is resumed
    zone: str = "UTC"  # in which its times are written
    by: str
    reason: str | None = None
    repeat_key: str | None = None  # of the request that made it

    @property
    def span(self) -> tuple[float, float]:
        return -math.inf if self.starts is None else self.starts, self.ends or math.inf

    def covers(self, node: NodeKey) -> bool:
        return node == self.node if self.node else node not in self.resumed

    def is_in_force(self, now: float) -> bool:
        return self.span[0] <= now

    def describe(self, node: str | None) -> str:
        """Returns a phrase for the drain. `node` is its node's name, or None for every node."""
        until = f"until {Moment(self.ends, self.zone)}" if self.ends else None
        why = ": ".join(filter(None, [f"by {self.by}", self.reason]))
        if self.starts is None:
            return f"draining {until} ({why})" if until else f"draining ({why})"
        what = f"GPU {self.card.index} of {node}" if self.card else node or "every node"
        starts = Moment(self.starts, self.zone)
        return f"maintenance of {what} from {starts} {until or 'until it is resumed'} ({why})"


class SetAside(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The cards that are promised to a booking which has yet to start."""

    job_id: str
    node: NodeKey
    cards: tuple[Card, ...]
    amount: Amount = UNIT  # of each card
    starts: float
    ends: float
    zone: str
    made_at: float  # on the steady clock; jobs that start later make way for the booking
    victims: tuple[str, ...] = ()  # the earlier jobs on its cards that are to be gone by then
    trouble: str | None = None  # why the promise may not be kept, once its owner has been told

    def describe(self, node: str) -> str:
        gpus = ",".join(str(card.index) for card in self.cards)
        starts, ends = Moment(self.starts, self.zone), Moment(self.ends, self.zone)
        return (
            f"the booking of GPU {gpus} of {node} from {starts} until {ends} for job {self.job_id}"
        )
