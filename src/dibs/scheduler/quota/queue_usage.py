"""One queue's place in the tree, and its numbers. Amounts are in thousandths."""

import math
from collections import defaultdict

from msgspec import Struct

from dibs.model.queue import Affinity, Amounts, Queue, QueueState

# A queue that deserves nothing ranks just behind one that has all that it deserves.
_SHARE_OF_NOTHING = math.nextafter(1.0, 2.0)
UNLIMITED = 2**200


class RunningKey(Struct, frozen=True, order=True, gc=False):
    """Sorts the running job that gives way first to the front."""

    priority: int
    minus_started_at: float
    minus_order: int
    job_id: str


class QueueUsage:
    def __init__(self, queue: Queue, parent: "QueueUsage | None", guaranteed: set[str]) -> None:
        self.queue, self.name, self.parent = queue, queue.name, parent
        self.children: list[QueueUsage] = []
        self.lineage: list[QueueUsage] = [self, *parent.lineage] if parent else [self]
        self.path = self.lineage[-2::-1]  # from the root's child down
        self.is_capped: bool = bool(queue.capability or (parent and parent.is_capped))
        starts_jobs = queue.state in (QueueState.OPEN, QueueState.CLOSING)
        self.closed_by: Queue | None = (
            (parent.closed_by if parent else None) if starts_jobs else queue
        )
        self.affinity: Affinity | None = queue.affinity or (parent.affinity if parent else None)
        self.capability = queue.capability  # the root's becomes what the nodes have
        self.ceiling: Amounts = {}
        # The ceiling, less what is guaranteed further down in other branches.
        self.reach: Amounts = {}
        self.deserved: Amounts = {}
        # These four take in the whole subtree.
        self.used: defaultdict[str, int] = defaultdict(int)
        self.pinned: defaultdict[str, int] = defaultdict(int)  # by jobs that cannot be evicted
        # Running and waiting; each child's counts only up to its capability.
        self.demand: defaultdict[str, int] = defaultdict(int)
        self.idle_below: defaultdict[str, int] = defaultdict(int)  # by idle guarantees below it
        # The resources of which a capability, or anyone's guarantee, could leave it too little.
        self.limited: set[str] = {*queue.capability, *(parent.limited if parent else guaranteed)}
        self._guaranteed = guaranteed
        self.running: list[RunningKey] = []  # its own jobs, in order
        self._share: float | None = None
        self._borrowed: set[str] | None = None

    def idle_guarantee(self, resource: str) -> int:
        """What it holds is its use, what is `kept` below it, and this."""
        return max(
            0,
            self.queue.guarantee.get(resource, 0) - self.used[resource] - self.idle_below[resource],
        )

    def spare(self, resource: str) -> int:
        """How much more it deserves. Below zero, it borrows."""
        return self.deserved.get(resource, 0) - self.used[resource]

    @property
    def share(self) -> float:
        if self._share is None:
            shares = [self.used[name] / amount for name, amount in self.deserved.items() if amount]
            self._share = max(shares, default=_SHARE_OF_NOTHING)
        return self._share

    @property
    def borrowed(self) -> set[str]:
        if self._borrowed is None:
            self._borrowed = {n for n, used in self.used.items() if used > self.deserved.get(n, 0)}
        return self._borrowed

    def set_deserved(self, resource: str, amount: int) -> None:
        self.deserved[resource], self._share, self._borrowed = amount, None, None

    def charge(self, amounts: Amounts, sign: int) -> None:
        for resource in self._guaranteed and self._guaranteed.intersection(amounts):
            self._charge_guaranteed(resource, sign * amounts[resource])
        for usage in self.lineage:
            use = usage.used
            for resource, amount in amounts.items():
                use[resource] += sign * amount
            usage._share = usage._borrowed = None

    def pin(self, amounts: Amounts, sign: int) -> None:
        for usage in self.lineage:
            for resource, amount in amounts.items():
                usage.pinned[resource] += sign * amount

    def _charge_guaranteed(self, resource: str, amount: int) -> None:
        """Use that fills a guarantee is no longer kept idle, so the queues above hold no more."""
        more_kept = 0
        for usage in self.lineage:
            before = usage.idle_guarantee(resource)
            usage.idle_below[resource] += more_kept
            below = usage.used[resource] + amount + usage.idle_below[resource]
            more_kept += max(0, usage.queue.guarantee.get(resource, 0) - below) - before

    def headroom(self, resource: str) -> tuple[int, "QueueUsage"]:
        """The most that a start may add, and the queue whose capability says so."""
        return self._headroom(resource, self.lineage)

    def headroom_on_empty_nodes(self, resource: str) -> tuple[int, "QueueUsage"]:
        """The same, if the cluster's being full were no obstacle."""
        root = self.lineage[-1]
        narrows = root.capability.get(resource, 0) == root.queue.capability.get(resource)
        room, whose = self._headroom(resource, self.lineage if narrows else self.lineage[:-1])
        reach = self.reach.get(resource, 0)
        return (room, whose) if room <= reach else (reach, root)

    def stated_headroom(self, resource: str) -> int:
        """The same, for a job that brings its node along."""
        root = self.lineage[-1]
        stated = root.queue.capability.get(resource, UNLIMITED)
        return min(self._headroom(resource, self.lineage[:-1])[0], stated - root.used[resource])

    def headroom_at_best(self, resource: str) -> tuple[int, "QueueUsage"]:
        """The same, if nothing else ran at all."""
        return self.reach.get(resource, 0), self.lineage[-1]

    def _headroom(self, resource: str, lineage: list["QueueUsage"]) -> tuple[int, "QueueUsage"]:
        """A start may push neither use nor what is held past a capability.

        An unused guarantee is held already, so filling it is allowed even where the guarantees
        add up to more than there is.
        """
        least, whose, unused_guarantee = UNLIMITED, self, 0
        for usage in lineage:
            idle = usage.idle_guarantee(resource) if usage.queue.guarantee else 0
            held = usage.used[resource] + usage.idle_below[resource] + idle
            unused_guarantee += idle
            capability = usage.capability.get(resource, None if usage.parent else 0)
            if capability is not None:
                unheld = unused_guarantee + max(0, capability - held)
                if (room := min(capability - usage.used[resource], unheld)) < least:
                    least, whose = room, usage
        return least, whose

    def distance_to(self, other: "QueueUsage") -> int:
        """How far up the tree their nearest common ancestor is."""
        steps = 0
        while self.lineage[steps] not in other.lineage:
            steps += 1
        return steps
