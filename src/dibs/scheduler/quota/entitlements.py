"""Keeps jobs that cannot be evicted off what other queues are promised.

A queue's entitlement is what it would deserve if every queue wanted all that it could get. Unlike
deserved, it does not shrink while the queue is idle. Jobs that cannot be evicted must together
leave every entitlement free, as all jobs must leave every guarantee free.
"""

from dibs.model.queue import BUILT_IN, DEFAULT_QUEUE, QueueState
from dibs.model.resources import split_gpu_resource
from dibs.model.units import UNIT
from dibs.scheduler.placement.gpu_choice import GpuKind
from dibs.scheduler.quota import shares
from dibs.scheduler.quota.queue_usage import UNLIMITED, QueueUsage
from dibs.scheduler.quota.tree import QuotaTree

_ByQueue = dict[QueueUsage, int]


class Entitlements:
    """The entitlements under one set of nodes and queues. Make a new one when those change."""

    def __init__(self, quota_tree: QuotaTree, kinds: list[GpuKind]) -> None:
        self._quota_tree, self._kinds = quota_tree, kinds
        # Each by resource, and by whether `default` takes part.
        self._amounts: dict[tuple[str, bool], _ByQueue] = {}
        self._unused: dict[tuple[str, bool], _ByQueue] = {}

    def note_pinned(self) -> None:
        """Drops cached amounts. Call when a job that cannot be evicted has started or ended."""
        self._unused.clear()

    def headroom(self, usage: QueueUsage, resource: str) -> tuple[int, QueueUsage]:
        """Returns how much a queue's job that cannot be evicted may take, and under which queue."""
        unused = self._unused_amounts(usage, resource)
        least, whose = UNLIMITED, usage
        own = 0  # of the unused entitlements, the part that the job may fill
        for each in usage.lineage:
            own += unused[each] - sum([unused[child] for child in each.children])
            capability = each.capability.get(resource)
            if capability is None or not (for_others := unused[each] - own):
                continue
            room = capability - each.pinned[resource] - for_others
            if split_gpu_resource(resource):
                # Others' fractions of a GPU are no use to them, and must not block every such job.
                room = -(-room // UNIT) * UNIT
            if (room := max(room, own)) < least:
                least, whose = room, each
        return least, whose

    def entitled(self, usage: QueueUsage, under: QueueUsage, resource: str) -> list[str]:
        """Returns the queues beside this queue's branch whose entitlements are kept free."""
        unused = self._unused_amounts(usage, resource)
        above = usage.lineage[: usage.lineage.index(under) + 1]
        beside = (child for each in above for child in each.children if child not in above)
        return [child.name for child in beside if unused[child]]

    def _unused_amounts(self, asking: QueueUsage, resource: str) -> _ByQueue:
        """Returns what is promised in each subtree, and not held there by unevictable jobs."""
        default = self._quota_tree.by_name[DEFAULT_QUEUE]
        # Nobody promised anything to the queue that always exists, unless they use or define it.
        defined = bool(default.children) or default.queue != BUILT_IN[DEFAULT_QUEUE]
        with_default = defined or default is asking or bool(default.demand.get(resource))
        if (key := (resource, with_default)) not in self._unused:
            if key not in self._amounts:
                self._amounts[key] = self._divide(resource, None if with_default else default)
            amounts, unused = self._amounts[key], _ByQueue()
            for each in reversed(self._quota_tree.by_name.values()):  # children before parents
                below = sum([unused[child] for child in each.children])
                unused[each] = max(amounts[each] - each.pinned[resource], below)
            self._unused[key] = unused
        return self._unused[key]

    def _divide(self, resource: str, left_out: QueueUsage | None) -> _ByQueue:
        """Returns each queue's entitlement to a resource.

        Only GPUs go by weight: a share of CPUs that nobody stated promises nothing.
        """
        quota_tree, mode = self._quota_tree, self._quota_tree.mode
        amounts = dict.fromkeys(quota_tree.by_name.values(), 0)
        for parent in quota_tree.by_name.values():
            left = amounts[parent] if parent.parent else parent.capability.get(resource, 0)
            by_weight = {}
            for child in parent.children:
                if child is left_out or child.queue.state is QueueState.CLOSED:
                    continue
                models = self._models_judged(child, resource)
                least = shares.promised_below(child, resource, mode)
                goes_by_weight = shares.goes_by_weight(child, resource, mode)
                if goes_by_weight and split_gpu_resource(resource) and not models:
                    most = max(least, child.ceiling.get(resource, 0))
                    by_weight[child] = shares.WeightedShare(child.queue.weight, least, most)
                else:
                    of_models = sum(shares.promised_below(child, m, mode) for m in models)
                    amounts[child] = max(least, of_models)
                    left -= amounts[child]
            parts = shares.divide(left, list(by_weight.values()))
            amounts |= zip(by_weight, parts, strict=True)
        return amounts

    def _models_judged(self, usage: QueueUsage, resource: str) -> set[str]:
        """Returns the models that a queue states in place of that count of all GPUs."""
        quota_tree = self._quota_tree
        kinds = (kind for kind in self._kinds if quota_tree.charged_as(kind)[0] == resource)
        return {quota_tree.judged_as(usage, kind) for kind in kinds} - {resource}
