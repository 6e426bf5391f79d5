"""Queues. Amounts are in thousandths, under names in lower case."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

from msgspec import Struct

ROOT = "root"
DEFAULT_QUEUE = "default"
NODE_GROUP_LABEL = "volcano.sh/nodegroup-name"

Amounts = dict[str, int]


class QueueState(StrEnum):
    OPEN = "Open"
    CLOSING = "Closing"  # takes no new jobs, and still starts those that it has
    CLOSED = "Closed"
    UNKNOWN = "Unknown"  # its source cannot be reached


class Affinity(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The node groups on which a queue's jobs must, should, may not and should not run."""

    required: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()
    avoided: tuple[str, ...] = ()

    def allows(self, group: str | None) -> bool:
        return group not in self.forbidden and (not self.required or group in self.required)

    def preference(self, group: str | None) -> int:
        return (group in self.preferred) - (group in self.avoided)


class Queue(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    parent: str | None = ROOT
    state: QueueState = QueueState.OPEN
    guarantee: Amounts = {}
    deserved: Amounts = {}
    capability: Amounts = {}
    weight: int = 1
    priority: int = 0
    reclaimable: bool = True
    affinity: Affinity | None = None  # None takes the parent's
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    idle_timeout: float | None = None
    teams: tuple[str, ...] = ()  # if any, only their members may use it and its subtree
    # What dibs does not act on, kept so that the manifest can be written again.
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    other_fields: dict[str, Any] = {}
    spellings: dict[str, str] = {}  # of the resources that were written under another name

    @property
    def quotas(self) -> dict[str, Amounts]:
        """The three quotas by name, from the smallest to the largest."""
        return {name: getattr(self, name) for name in ("guarantee", "deserved", "capability")}


class SyncedQueues(Struct, frozen=True, kw_only=True):
    """What a cluster's Queue objects say, or why that is not known."""

    queues: dict[str, Queue] = {}
    unreadable: dict[str, str] = {}  # what is wrong with each
    away: str | None = None


Tree = Mapping[str, Queue]

BUILT_IN: Tree = {ROOT: Queue(name=ROOT, parent=None), DEFAULT_QUEUE: Queue(name=DEFAULT_QUEUE)}


def lineage(tree: Tree, name: str | None) -> Iterator[Queue]:
    """Yields the named queue, then its ancestors."""
    while name is not None:
        yield tree[name]
        name = tree[name].parent


def children_of(tree: Tree) -> dict[str, list[Queue]]:
    children: dict[str, list[Queue]] = {name: [] for name in tree}
    for _, queue in sorted(tree.items()):
        if queue.parent is not None:
            children[queue.parent].append(queue)
    return children
