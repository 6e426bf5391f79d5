"""Applying, opening, closing and deleting queues, each checked against the whole tree."""

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.control.queues.cluster_sync import refuse_local_change
from dibs.control.queues.tree_warnings import warnings_about
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.manifests.queues import Manifests, manifest_of
from dibs.model.errors import Invalid, WrongState
from dibs.model.people import User
from dibs.model.queue import ROOT, Queue, QueueState, Tree, lineage
from dibs.model.queue_rules import QueueRuleError, check_deletion, check_tree, require_queue
from dibs.model.text import listing, quote

_LONGEST_DETAIL = 2000


class Application(Struct):
    """The tree of queues that some manifests would make, which has passed its checks."""

    tree: Tree
    results: dict[str, str]  # for each queue: created, changed or unchanged
    warnings: list[str]


def check_manifests(state: StateView, manifests: Manifests, only_new: bool) -> Application:
    """Returns what applying the manifests would do, or refuses them. It changes nothing."""
    before, tree, results = state.queues, dict(state.queues), {}
    for name, queue in manifests.queues.items():
        if name in before and only_new:
            raise WrongState(f"queue {quote(name)} exists; `dibs queue apply` changes it")
        tree[name] = replace(queue, state=before[name].state) if name in before else queue
        changed = "unchanged" if tree[name] == before.get(name) else "changed"
        results[name] = changed if name in before else "created"
    try:
        check_tree(tree, {job.spec.queue for job in state.jobs.values() if not job.spec.cloud})
    except QueueRuleError as refusal:
        raise _located(refusal, manifests) from None
    warnings = [*manifests.warnings, *warnings_about(state, tree, manifests.queues)]
    return Application(tree, results, warnings)


def apply(state: State, caller: User, manifests: Manifests, only_new: bool) -> Application:
    refuse_local_change(state)
    application = check_manifests(state, manifests, only_new)
    state.set_queues(application.tree)
    for name, result in application.results.items():
        if result != "unchanged":
            manifest = manifest_of(application.tree[name])
            stated = manifest["spec"] | manifest["metadata"].get("annotations", {})
            action = "queue.add" if result == "created" else "queue.set"
            state.audit(caller, action, name, json.encode(stated).decode()[:_LONGEST_DETAIL])
    return application


def set_closed(state: State, caller: User, name: str, closed: bool) -> None:
    refuse_local_change(state)
    queue = require_queue(state.queues, name)
    if closed and name == ROOT:
        raise Invalid("root cannot be closed; close its children")
    if not closed and (above := closed_by(state.queues, queue.parent)):
        raise WrongState(f"queue {quote(name)} cannot open while {quote(above.name)} is closed")
    stored = QueueState.CLOSING if closed else QueueState.OPEN
    state.set_queues({**state.queues, name: replace(queue, state=stored)})
    state.audit(caller, "queue.close" if closed else "queue.open", name)


def delete(state: State, caller: User, name: str) -> None:
    refuse_local_change(state)
    check_deletion(state.queues, name, {job.spec.queue for job in state.jobs.values()})
    if teams := [team.name for team in state.directory.teams.values() if team.queue == name]:
        raise WrongState(
            f"queue {quote(name)} is where team {listing(teams)} submits; "
            f"`dibs team set {teams[0]} --queue` names another"
        )
    state.audit(caller, "queue.delete", name)
    state.set_queues({other: queue for other, queue in state.queues.items() if other != name})


def closed_by(tree: Tree, name: str | None) -> Queue | None:
    """Returns the queue or its nearest ancestor that has been closed, if there is one."""
    return next((q for q in lineage(tree, name) if q.state is not QueueState.OPEN), None)


def _located(refusal: QueueRuleError, manifests: Manifests) -> Invalid:
    """Returns the refusal as an error that points to the line in the manifest, where it can."""
    for name in refusal.queues:
        if document := manifests.fields.get(name):
            spec = document.mapping().get("spec")
            field = spec.mapping().get(refusal.field, spec) if spec else document
            return field.error(str(refusal))
    return Invalid(str(refusal))
