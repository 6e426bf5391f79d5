"""One queue's place in the tree, and its numbers. Amounts are in thousandths."""

import math
from collections import defaultdict
from typing import NamedTuple

from sortedcontainers import SortedList

from dibs.model.queue import Affinity, Amounts, Queue

# A queue that deserves nothing ranks just behind one that has all that it deserves.
_SHARE_OF_NOTHING = math.nextafter(1.0, 2.0)
_UNLIMITED = 2**200


class Seniority(NamedTuple):
    """Sorts the running job that gives way first to the front."""

    priority: int
    minus_started_at: float
    minus_order: int
    job_id: str


class Account:
    def __init__(self, queue: Queue, parent: "Account | None") -> None:
        self.queue, self.name, self.parent = queue, queue.name, parent
        self.children: list[Account] = []
        self.lineage: list[Account] = [self, *parent.lineage] if parent else [self]
        self.affinity: Affinity | None = queue.affinity or (parent.affinity if parent else None)
        self.capability = queue.capability  # the root's becomes what the nodes have
        self.ceiling: Amounts = {}
        self.deserved: Amounts = {}
        # These three take in the whole subtree.
        self.use: defaultdict[str, int] = defaultdict(int)
        self.demand: defaultdict[str, int] = defaultdict(int)  # running and waiting
        self.pledged: defaultdict[str, int] = defaultdict(int)  # own use + what children hold
        self.running: SortedList[Seniority] = SortedList()  # its own jobs
        self._share: float | None = None

    def held(self, resource: str) -> int:
        return max(self.queue.guarantee.get(resource, 0), self.pledged[resource])

    def spare(self, resource: str) -> int:
        """How much more it deserves. Below zero, it borrows."""
        return self.deserved.get(resource, 0) - self.use[resource]

    @property
    def share(self) -> float:
        if self._share is None:
            shares = [self.use[name] / amount for name, amount in self.deserved.items() if amount]
            self._share = max(shares, default=_SHARE_OF_NOTHING)
        return self._share

    def set_deserved(self, resource: str, amount: int) -> None:
        self.deserved[resource], self._share = amount, None

    def charge(self, amounts: Amounts, sign: int) -> None:
        for resource, amount in amounts.items():
            amount = more_held = sign * amount
            for account in self.lineage:
                account.use[resource] += amount
                # Use that fills a guarantee changes nothing for the queues above.
                guarantee, before = account.queue.guarantee.get(resource), account.pledged[resource]
                account.pledged[resource] = after = before + more_held
                if guarantee:
                    more_held = max(guarantee, after) - max(guarantee, before)
        for account in self.lineage:
            account._share = None

    def headroom(self, resource: str) -> tuple[int, "Account"]:
        """The most that a start may add, and the queue whose capability says so."""
        return self._headroom(resource, self.lineage)

    def headroom_on_empty_nodes(self, resource: str) -> tuple[int, "Account"]:
        """The same, if the cluster's being full were no obstacle."""
        root = self.lineage[-1]
        stated = self.lineage if resource in root.queue.capability else self.lineage[:-1]
        room, whose = self._headroom(resource, stated)
        ceiling = self.ceiling.get(resource, 0)
        return (room, whose) if room <= ceiling else (ceiling, root)

    def _headroom(self, resource: str, lineage: list["Account"]) -> tuple[int, "Account"]:
        """A start may push neither use nor what is held past a capability.

        An unused guarantee is held already, so filling it is allowed even where the guarantees
        add up to more than there is.
        """
        least, whose, unused_guarantee = _UNLIMITED, self, 0
        for account in lineage:
            held = pledged = account.pledged[resource]
            if (guarantee := account.queue.guarantee.get(resource, 0)) > pledged:
                held, unused_guarantee = guarantee, unused_guarantee + guarantee - pledged
            capability = account.capability.get(resource, None if account.parent else 0)
            if capability is not None:
                unheld = unused_guarantee + max(0, capability - held)
                if (room := min(capability - account.use[resource], unheld)) < least:
                    least, whose = room, account
        return least, whose

    def distance_to(self, other: "Account") -> int:
        """How far up the tree their nearest common ancestor is."""
        return next(steps for steps, account in enumerate(self.lineage) if account in other.lineage)
