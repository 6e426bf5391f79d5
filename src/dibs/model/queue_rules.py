"""Which trees of queues, and which changes to one, are allowed."""

from collections import Counter
from collections.abc import Collection
from itertools import combinations

from dibs.model.errors import Invalid, NotFound, WrongState
from dibs.model.queue import BUILT_IN, DEFAULT_QUEUE, ROOT, Queue, Tree, children_of, lineage
from dibs.model.size_limits import MAX_QUEUES, MAX_TREE_DEPTH
from dibs.model.text import did_you_mean, listing, quote
from dibs.model.units import format_quantity


class QueueRuleError(Exception):
    """A broken rule, with the queues that a user could change to mend it, likeliest first."""

    def __init__(self, message: str, field: str, *queues: str) -> None:
        super().__init__(f"queue {quote(queues[0])}: {message}")
        self.field, self.queues = field, queues


def require_queue(tree: Tree, name: str) -> Queue:
    if name not in tree:
        hint = did_you_mean(name, tree) or "; `dibs queue list` shows them"
        raise NotFound(f"there is no queue {quote(name)}{hint}")
    return tree[name]


def check_shape(tree: Tree) -> None:
    """Checks that the queues form a tree, within the limits on size and depth."""
    if len(tree) > MAX_QUEUES:
        raise Invalid(f"that makes {len(tree):,} queues; the limit is {MAX_QUEUES:,}")
    for queue in tree.values():
        if queue.parent is not None and queue.parent not in tree:
            hint = did_you_mean(queue.parent, set(tree) - {queue.name})
            message = f"its parent {quote(queue.parent)} is not defined{hint}"
            raise QueueRuleError(message, "parent", queue.name)
    for name in tree:
        path: list[str] = []
        for queue in lineage(tree, name):
            if queue.name in path:
                cycle = [*path[path.index(queue.name) :], queue.name]
                message = f"its parents form a cycle: {' -> '.join(cycle)}"
                raise QueueRuleError(message, "parent", *cycle)
            if len(path) > MAX_TREE_DEPTH:
                message = f"it is more than the limit of {MAX_TREE_DEPTH} levels below root"
                raise QueueRuleError(message, "parent", *path)
            path.append(queue.name)


def check_tree(tree: Tree, busy: Collection[str]) -> None:
    """Checks a tree's shape and quotas. `busy` names the queues that have unfinished jobs."""
    check_shape(tree)
    if tree[DEFAULT_QUEUE].parent != ROOT:
        raise QueueRuleError("its parent is always root", "parent", DEFAULT_QUEUE)
    for name, children in children_of(tree).items():
        _check_own_numbers(tree[name])
        _check_against_ancestors(tree, tree[name])
        _check_children(tree[name], children)
        if children and name in busy:
            message = f"its parent {quote(name)} has unfinished jobs, and only leaves hold jobs"
            raise QueueRuleError(message, "parent", *(child.name for child in children))


def check_deletion(tree: Tree, name: str, busy: Collection[str]) -> None:
    require_queue(tree, name)
    if name in BUILT_IN:
        raise Invalid(f"the queue {quote(name)} always exists")
    if children := [child.name for child in children_of(tree)[name]]:
        raise WrongState(
            f"queue {quote(name)} is the parent of {listing(children)}; delete those first"
        )
    if name in busy:
        raise WrongState(f"queue {quote(name)} has unfinished jobs; close it, and let them end")


def _check_own_numbers(queue: Queue) -> None:
    for (low_field, low), (high_field, high) in combinations(queue.quotas.items(), 2):
        for resource in sorted(low.keys() & high.keys()):
            if low[resource] > high[resource]:
                raise QueueRuleError(
                    f"its {low_field} of {format_quantity(low[resource])} {resource} is above its "
                    f"{high_field} of {format_quantity(high[resource])}",
                    low_field,
                    queue.name,
                )


def _check_against_ancestors(tree: Tree, queue: Queue) -> None:
    for ancestor in lineage(tree, queue.parent):
        for resource, amount in queue.capability.items():
            if amount > (most := ancestor.capability.get(resource, amount)):
                raise QueueRuleError(
                    f"its capability of {format_quantity(amount)} {resource} is above the "
                    f"{format_quantity(most)} of its ancestor {quote(ancestor.name)}",
                    "capability",
                    queue.name,
                    ancestor.name,
                )


def _check_children(parent: Queue, children: list[Queue]) -> None:
    for field in ("guarantee", "deserved"):
        total: Counter[str] = Counter()
        for child in children:
            total.update(child.quotas[field])
        for resource, most in parent.quotas[field].items():
            if total[resource] > most:
                names = [child.name for child in children if resource in child.quotas[field]]
                raise QueueRuleError(
                    f"its {field} is {format_quantity(most)} {resource}, and that of its children "
                    f"({listing(names)}) adds up to {format_quantity(total[resource])}",
                    field,
                    parent.name,
                    *names,
                )
