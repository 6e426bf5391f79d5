"""One queue in the quota tree: its use, demand, share and headroom. Amounts are in thousandths."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from dibs.model.queue import Affinity, Amounts, Queue, QueueState
from dibs.model.resources import Request

# A queue that deserves nothing ranks just behind one that has all that it deserves.
_SHARE_OF_NOTHING = math.nextafter(1.0, 2.0)
UNLIMITED = 2**200


class RunningKey(Struct, frozen=True, order=True, gc=False):
    """The sort key of a running job within its queue: the least is evicted first."""

    priority: int
    minus_started_at: float
    minus_order: int
    job_id: str


class QueueUsage:
    def __init__(self, queue: Queue, parent: "QueueUsage | None", guaranteed: set[str]) -> None:
        self.queue, self.name, self.parent = queue, queue.name, parent
        self.children: list[QueueUsage] = []
        self.lineage: list[QueueUsage] = [self, *parent.lineage] if parent else [self]  # up to root
        self.path = self.lineage[-2::-1]  # from the root's child down
        self.is_capped: bool = bool(queue.capability or (parent and parent.is_capped))
        starts_jobs = queue.state in (QueueState.OPEN, QueueState.CLOSING)
        closed_above = parent.closed_by if parent else None
        self.closed_by: Queue | None = closed_above if starts_jobs else queue
        self.affinity: Affinity | None = queue.affinity or (parent.affinity if parent else None)
        self.capability = queue.capability  # the root's becomes what the nodes have
        self.ceiling: Amounts = {}
        # The ceiling, less what is guaranteed further down in other branches.
        self.reach: Amounts = {}
        self.deserved: Amounts = {}
        # `used`, `pinned`, `demand` and `idle_below` cover the whole subtree.
        self.used: defaultdict[str, int] = defaultdict(int)
        self.pinned: defaultdict[str, int] = defaultdict(int)  # used by non-preemptible jobs
        # Of its own judged GPUs, the parts of cards.
        self.in_parts: defaultdict[str, int] = defaultdict(int)
        # Running and waiting; each child's counts only up to its capability.
        self.demand: defaultdict[str, int] = defaultdict(int)
        self.idle_below: defaultdict[str, int] = defaultdict(int)  # descendants' idle guarantees
        # The resources of which a capability, or anyone's guarantee, could leave it too little.
        self.limited: set[str] = {*queue.capability, *(parent.limited if parent else guaranteed)}
        self._guaranteed = guaranteed
        self.running: list[RunningKey] = []  # its own jobs, the first to be evicted first
        self.changes = 0  # rises when its own jobs' use changes, or what it deserves
        # The latest request that was asked about, and how many such cards it still deserves.
        self.last_owed: tuple[Request, int] | None = None
        self._share: float | None = None
        self._borrowed: set[str] | None = None

    def idle_guarantee(self, resource: str) -> int:
        """Returns the part of its guarantee that neither use nor descendants' guarantees fill."""
        held = self.used[resource] + self.idle_below[resource]
        return max(0, self.queue.guarantee.get(resource, 0) - held)

    def spare(self, resource: str) -> int:
        """Returns how much more the queue deserves than it uses; negative if it borrows."""
        return self.deserved.get(resource, 0) - self.used[resource]

    def borrows_whole_cards(self, names: Iterable[str]) -> bool:
        """Whether it would borrow any of these GPU resources even without its parts of cards."""
        return any([self.spare(name) + self.in_parts[name] < 0 for name in names])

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
        self.changes, self.last_owed = self.changes + 1, None

    def charge(self, amounts: Amounts, sign: int) -> None:
        self.changes += 1
        if self._guaranteed:
            for resource in self._guaranteed.intersection(amounts):
                self._charge_guaranteed(resource, sign * amounts[resource])
        for usage in self.lineage:
            used = usage.used
            for resource, amount in amounts.items():
                used[resource] += sign * amount
            usage._share = usage._borrowed = usage.last_owed = None

    def pin(self, amounts: Amounts, sign: int) -> None:
        for usage in self.lineage:
            for resource, amount in amounts.items():
                usage.pinned[resource] += sign * amount

    def _charge_guaranteed(self, resource: str, amount: int) -> None:
        """Updates `idle_below` up the tree: use that fills a guarantee is no longer kept idle."""
        more_idle = 0
        for usage in self.lineage:
            before = usage.idle_guarantee(resource)
            usage.idle_below[resource] += more_idle
            below = usage.used[resource] + amount + usage.idle_below[resource]
            more_idle += max(0, usage.queue.guarantee.get(resource, 0) - below) - before

    def headroom(self, resource: str) -> tuple[int, "QueueUsage"]:
        """Returns the most that a start may add, and the queue whose capability sets that."""
        return self._headroom(resource, self.lineage)

    def headroom_on_empty_nodes(self, resource: str) -> tuple[int, "QueueUsage"]:
        """Returns the headroom that quotas leave, as if a full cluster were no obstacle."""
        root = self.lineage[-1]
        narrows = root.capability.get(resource, 0) == root.queue.capability.get(resource)
        room, whose = self._headroom(resource, self.lineage if narrows else self.lineage[:-1])
        reach = self.reach.get(resource, 0)
        return (room, whose) if room <= reach else (reach, root)

    def stated_headroom(self, resource: str) -> int:
        """Returns the headroom under stated capabilities only, for a job that has its node."""
        root = self.lineage[-1]
        stated = root.queue.capability.get(resource, UNLIMITED)
        return min(self._headroom(resource, self.lineage[:-1])[0], stated - root.used[resource])

    def headroom_at_best(self, resource: str) -> tuple[int, "QueueUsage"]:
        """Returns the headroom that the queue would have if no job ran anywhere."""
        return self.reach.get(resource, 0), self.lineage[-1]

    def _headroom(self, resource: str, lineage: list["QueueUsage"]) -> tuple[int, "QueueUsage"]:
        """Returns the most that takes neither use nor what is held past a capability.

        A queue holds its use and its idle guarantees. So filling a guarantee is allowed even where
        the guarantees add up to more than there is.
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
        """Returns how many steps up the tree the nearest common ancestor is."""
        steps = 0
        while self.lineage[steps] not in other.lineage:
            steps += 1
        return steps
