"""The tree of queues with their usage, and the resource names that GPUs count under.

A GPU is *charged* under its vendor's name and each name of its model. Just one of those, under
which it is *judged*, says whether its queue borrows it.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from operator import attrgetter

from dibs.model.gpu_models import is_model, model_of
from dibs.model.node import Device
from dibs.model.queue import ROOT, Amounts, Tree, children_of
from dibs.model.resources import gpu_resource, split_gpu_resource
from dibs.model.settings import QuotaMode
from dibs.model.units import UNIT
from dibs.scheduler.placement.gpu_choice import GpuKind
from dibs.scheduler.quota import shares
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.quota.vgpu import VgpuQuotas


def _named_in(tree: Tree) -> set[str]:
    """Returns the resources on which some queue states a quota."""
    return {name for queue in tree.values() for quota in queue.quotas.values() for name in quota}


class QuotaTree:
    def __init__(self, tree: Tree, mode: QuotaMode, devices: Iterable[Device] = ()) -> None:
        self.tree, self.mode = tree, mode
        self.vgpu = VgpuQuotas(_named_in(tree), devices)
        tree = {name: self.vgpu.with_entitlements(queue) for name, queue in tree.items()}
        guaranteed = {resource for queue in tree.values() for resource in queue.guarantee}
        self.has_guarantees = bool(guaranteed)
        self.root = QueueUsage(tree[ROOT], None, guaranteed)
        self.by_name = {ROOT: self.root}
        children, downward = children_of(tree), [self.root]
        for usage in downward:
            usage.children = [QueueUsage(q, usage, guaranteed) for q in children[usage.name]]
            self.by_name |= {child.name: child for child in usage.children}
            downward += usage.children
        for usage in reversed(downward):
            for child in usage.children:
                for resource in guaranteed:
                    idle = child.idle_below[resource] + child.idle_guarantee(resource)
                    usage.idle_below[resource] += idle
        self.depth = len(downward[-1].path)
        self._named = sorted(_named_in(tree))
        self._charged_as: dict[GpuKind, tuple[str, ...]] = {}
        self._judged_as: dict[tuple[str, GpuKind], str] = {}
        # These two go by a parent and a resource.
        self._division_of: dict[tuple[QueueUsage, str], shares.Division] = {}
        self._undivided: set[tuple[QueueUsage, str]] = set()
        self.totals: Amounts = {}
        self._on_every_gpu: set[str] = set()  # the names that any GPU is charged under
        self.divisions = 0  # rises whenever `deserved` is recomputed

    def set_totals(
        self, amounts: Amounts, devices: Collection[Device], kinds: list[GpuKind]
    ) -> None:
        """Sets what the nodes have. Unlike `devices`, `kinds` includes GPUs that are out of use."""
        names = [set(self.charged_as(kind)) for kind in kinds]
        self._on_every_gpu = set.intersection(*names) if names else set()
        self.totals = totals = dict(amounts)
        for kind, count in Counter([(d.vendor, d.name) for d in devices]).items():
            for name in self.charged_as(kind):
                totals[name] = totals.get(name, 0) + count * UNIT
        for name, offered in self.vgpu.totals(devices).items():
            totals[name] = totals.get(name, 0) + offered
        root, stated = self.root, self.root.queue.capability
        resources = sorted({*totals, *self._named, *root.capability})
        on_nodes = {resource: totals.get(resource, 0) for resource in resources}
        root.capability = {r: min(total, stated.get(r, total)) for r, total in on_nodes.items()}
        for resource, amount in root.capability.items():
            root.ceiling[resource] = root.reach[resource] = amount
            root.set_deserved(resource, amount)
            shares.set_ceilings(root, resource)
        parents = [usage for usage in self.by_name.values() if usage.children]
        self._undivided = {(parent, resource) for parent in parents for resource in resources}
        self._division_of = {key: shares.Division(*key, self.mode) for key in self._undivided}

    def add_demand(self, queue: str, amounts: Amounts, times: int) -> None:
        for resource, amount in amounts.items():
            more = times * amount
            for usage in self.by_name[queue].lineage[:-1]:
                before = usage.demand[resource]
                usage.demand[resource] = after = before + more
                division = self._division_of.get(key := (usage.lineage[1], resource))
                by_weight = division and division.note_demand(usage)
                # Demand matters only where it is what limits a queue's part.
                if by_weight and min(before, after) <= usage.deserved[resource]:
                    self._undivided.add(key)
                if (most := usage.queue.capability.get(resource)) is not None:
                    more = min(after, most) - min(before, most)

    def divide(self) -> None:
        """Recomputes `deserved` wherever totals or demand have changed it."""
        if not self._undivided:
            return
        for depth in range(self.depth):  # a parent's part is known before it is divided
            for key in [key for key in self._undivided if len(key[0].path) == depth]:
                changed = self._division_of[key].divide()
                self._undivided.update((child, key[1]) for child in changed if child.children)
        self.divisions += 1
        self._undivided.clear()

    def anyone_borrows(self) -> bool:
        return any(map(attrgetter("borrowed"), self.by_name.values()))

    def exceeds_own_capability(self, usage: QueueUsage, gpus: int) -> bool:
        """Whether that amount of GPUs, of any kind, would exceed the queue's own capability."""
        if not gpus:
            return False
        for name, most in usage.capability.items():
            if name in self._on_every_gpu and usage.used[name] + gpus > most:
                return True
        return False

    def charged_as(self, kind: GpuKind) -> tuple[str, ...]:
        """Returns the resources that such a GPU uses: its vendor's first, then its model's."""
        if kind not in self._charged_as:
            vendor, device_name = kind
            named = filter(None, map(split_gpu_resource, self._named))
            models = [m for v, m in named if v == vendor and m and is_model(device_name, m)]
            # The most specific first: a100-80gb before a100.
            models.sort(key=len, reverse=True)
            names = dict.fromkeys(["gpu", *models, model_of(device_name)])
            self._charged_as[kind] = tuple(gpu_resource(vendor, name) for name in names if name)
        return self._charged_as[kind]

    def judged_as(self, usage: QueueUsage, kind: GpuKind) -> str:
        """Returns the resource that says whether the queue borrows such a GPU."""
        if (usage.name, kind) not in self._judged_as:
            self._judged_as[usage.name, kind] = self._judge(usage, kind)
        return self._judged_as[usage.name, kind]

    def _judge(self, usage: QueueUsage, kind: GpuKind) -> str:
        stated = set() if self.mode is QuotaMode.PROPORTION else set(usage.queue.deserved)
        if self.mode is QuotaMode.CAPACITY and not any(map(split_gpu_resource, stated)):
            stated |= usage.queue.guarantee.keys()
        any_gpu, *models = self.charged_as(kind)
        if named := [model for model in models if model in stated]:
            return named[0]
        stated_gpus = filter(None, map(split_gpu_resource, stated))
        names_others = any(vendor == kind[0] for vendor, _ in stated_gpus)
        return models[-1] if models and names_others and any_gpu not in stated else any_gpu
