"""Keeps the tree of queues as the Kubernetes cluster states it, as far as the rules allow.

A change that `dibs queue apply` would refuse is left out, and the queue stays as it was. A queue
that was deleted drains first. Both are tried again when the jobs in their way have ended.
"""

import logging
from collections.abc import Collection

from msgspec.structs import replace

from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.manifests.differences import describe_changes
from dibs.model.accounting import AuditEntry
from dibs.model.errors import Invalid, NotFound, WrongState
from dibs.model.queue import BUILT_IN, Queue, QueueState, SyncedQueues, Tree, lineage
from dibs.model.queue_rules import QueueRuleError, check_tree
from dibs.model.text import quote
from dibs.scheduler.messages import SetQueues

log = logging.getLogger(__name__)

_ACTOR = "kubernetes"


def why_unknown(state: StateView) -> str | None:
    """Returns why the cluster's queues cannot be read now, if they are synced and cannot."""
    source = _source(state)
    return source.away if source else None


def refuse_local_change(state: StateView) -> None:
    if _source(state):
        raise WrongState(
            "this server takes its queues from the cluster (--sync-queues); change the Queue "
            "objects there, with kubectl"
        )


def refuse_if_left_out(state: StateView, name: str) -> None:
    if name not in state.queues and (trouble := state.queue_sync.troubles.get(name)):
        raise NotFound(f"the cluster's Queue {quote(name)} is left out: {trouble}")


def follow(state: State) -> None:
    """Updates the queues from the cluster's. Every turn calls it, so it is cheap when idle."""
    source, sync = _source(state), state.queue_sync
    if source is None or (source is sync.source and all(j in state.jobs for j in sync.awaited)):
        return
    if state.bulk.queues():  # jobs are on their way into a queue that the cluster may have dropped
        return
    sync.source, sync.awaited = source, []
    if source.away:
        unknown = {name: replace(q, state=QueueState.UNKNOWN) for name, q in state.queues.items()}
        state.scheduler.apply(SetQueues(unknown))
        return
    newest_job = state.newest_job_by_queue(with_cloud=True)
    tree, troubles = _nearest_allowed(state.queues, source, newest_job)
    for name, trouble in troubles.items():
        if sync.troubles.get(name) != trouble:
            log.warning("the cluster's Queue %s is not followed: %s", name, trouble)
    sync.troubles, sync.awaited = troubles, list(newest_job.values()) if troubles else []
    _audit(state, tree)
    state.set_queues(tree)


def _source(state: StateView) -> SyncedQueues | None:
    return state.backends.cluster.queues if state.backends.cluster else None


def _nearest_allowed(
    before: Tree, source: SyncedQueues, busy: Collection[str]
) -> tuple[Tree, dict[str, str]]:
    """Returns the allowed tree that is nearest to the cluster's, and why any queue differs."""
    tree: dict[str, Queue] = {**BUILT_IN, **source.queues}
    troubles = dict(source.unreadable)
    tree |= {name: before[name] for name in troubles if name in before}
    for name in [name for name in busy if name in before and name not in tree]:
        troubles[name] = "it was deleted, and goes when its last job has ended"
        tree[name] = replace(before[name], state=QueueState.CLOSING)
    while True:
        _keep_parents(tree, before, troubles)
        try:
            check_tree(tree, busy)
        except (QueueRuleError, Invalid) as refusal:
            changed = [name for name in tree if _differs(tree[name], before.get(name))]
            named = refusal.queues if isinstance(refusal, QueueRuleError) else ()
            if not changed:
                return before, troubles
            for name in [name for name in named if name in changed][:1] or changed:
                troubles[name] = str(refusal)
                if name in before:
                    tree[name] = replace(before[name], state=tree[name].state)
                else:
                    del tree[name]
        else:
            return tree, troubles


def _keep_parents(tree: dict[str, Queue], before: Tree, troubles: dict[str, str]) -> None:
    """Puts back into `tree` the deleted queues that still have a descendant in it."""
    for child in list(tree.values()):
        if child.parent not in before:
            continue
        for parent in lineage(before, child.parent):
            if parent.name in tree:
                break
            troubles[parent.name] = f"it was deleted, and is still above {quote(child.name)}"
            tree[parent.name] = parent


def _differs(new: Queue, old: Queue | None) -> bool:
    """Whether a queue is new, or has changed in more than its state."""
    return old is None or replace(new, state=old.state) != old


def _audit(state: State, tree: Tree) -> None:
    for name in sorted(state.queues.keys() | tree.keys()):
        if (old := state.queues.get(name)) != (new := tree.get(name)):
            action = "queue.set" if old and new else "queue.add" if new else "queue.delete"
            detail = describe_changes(old, new) if new else ""
            state.changes.audit.append(AuditEntry(state.clock.wall(), _ACTOR, action, name, detail))
