"""Changing the tree of queues. Each change is checked against the whole tree that it would make."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.control.queues.cluster_sync import refuse_local_change
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.manifests.queues import Manifests, manifest_of
from dibs.model.errors import Invalid, WrongState
from dibs.model.people import User
from dibs.model.queue import DEFAULT_QUEUE, ROOT, Amounts, Queue, QueueState, Tree, lineage
from dibs.model.queue_rules import Refusal, check_deletion, check_tree, require_queue
from dibs.model.resources import MEMORY, describe_amount, is_device_class
from dibs.model.states import Status
from dibs.model.text import did_you_mean, listing, quote
from dibs.model.units import UNIT
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SetNode, SetQueues, SetSettings

_LONGEST_DETAIL = 2000


class Application(Struct):
    """A tree that has passed its checks."""

    tree: Tree
    results: dict[str, str]  # created, changed or unchanged
    warnings: list[str]


def check_manifests(state: State, manifests: Manifests, only_new: bool) -> Application:
    before, tree, results = state.queues, dict(state.queues), {}
    for name, queue in manifests.queues.items():
        if name in before and only_new:
            raise WrongState(f"queue {quote(name)} exists; `dibs queue apply` changes it")
        tree[name] = replace(queue, state=before[name].state) if name in before else queue
        changed = "unchanged" if tree[name] == before.get(name) else "changed"
        results[name] = changed if name in before else "created"
    try:
        check_tree(tree, unfinished_by_queue(state))
    except Refusal as refusal:
        raise _located(refusal, manifests) from None
    return Application(
        tree, results, [*manifests.warnings, *warnings_about(state, tree, manifests.queues)]
    )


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
    """The queue, or the ancestor, that someone has closed."""
    return next((q for q in lineage(tree, name) if q.state is not QueueState.OPEN), None)


def unfinished_by_queue(state: State) -> Counter[str]:
    return Counter(job.spec.queue for job in state.jobs.values() if not job.spec.cloud)


def _located(refusal: Refusal, manifests: Manifests) -> Invalid:
    for name in refusal.queues:
        if document := manifests.fields.get(name):
            spec = document.mapping().get("spec")
            return (spec.mapping().get(refusal.field, spec) if spec else document).error(
                str(refusal)
            )
    return Invalid(str(refusal))


def warnings_about(state: State, tree: Tree, applied: Tree) -> Iterator[str]:
    nodes = map(SetNode, state.scheduler.nodes.values())
    empty = Scheduler.rebuilt_from([SetSettings(state.settings), SetQueues(tree), *nodes])
    totals, groups = empty.totals(), empty.node_groups()
    for name, queue in applied.items():
        yield from (f"queue {name}: {warning}" for warning in _about_amounts(queue, totals))
        if queue.affinity and not any(map(queue.affinity.allows, groups)):
            yield f"queue {name}: its affinity allows no node"
        for team in queue.teams:
            if team not in (teams := state.directory.teams):
                yield f"queue {name}: there is no team {team} yet{did_you_mean(team, teams)}"
        if queue.parent == DEFAULT_QUEUE:
            yield f"queue {name}: default is now a parent, so every job must name its queue"
        with_queues = (team for team in state.directory.teams.values() if team.queue)
        for team in (each.name for each in with_queues if each.queue == queue.parent):
            yield (
                f"queue {name}: {queue.parent} is now a parent, and team {team} submits to it; "
                f"`dibs team set {team} --queue` names a leaf"
            )
        if dropped := _dropped(state.queues.get(name), queue):
            yield f"queue {name}: it no longer states {dropped}"
    yield from _about_sums(tree, empty)
    waiting = (job for job in state.jobs.values() if job.status is Status.PENDING)
    for job in {(job.spec.queue, job.spec.request): job for job in waiting}.values():
        if (reason := empty.why_never(sched_job_of(job))) and not state.scheduler.why_never(
            sched_job_of(job)
        ):
            yield f"job {job.id}, and any like it, can no longer start: {reason.message}"
    if state.settings.local_job_max_concurrent == 1 and len(state.fleet.local.devices) > 1:
        yield (
            "this machine runs one GPU job at a time, so queues take turns rather than share; "
            "`dibs limits set local_job_max_concurrent=none` lifts that"
        )


def _about_amounts(queue: Queue, totals: Amounts) -> Iterator[str]:
    """Only warnings, since nodes come and go."""
    for resource in dict.fromkeys(name for quota in queue.quotas.values() for name in quota):
        # Reading the manifest has already said why a device class limits nothing.
        if not totals.get(resource) and not is_device_class(resource):
            in_full = [name for name in totals if name.endswith(f"/{resource}")]
            hint = (
                f"; did you mean '{in_full[0]}'?"
                if in_full
                else did_you_mean(resource, totals.keys() - {resource})
            )
            yield f"no node offers {resource}{hint}"
    for field, quota in queue.quotas.items():
        for resource, amount in quota.items():
            stated = f"its {field} of {describe_amount(resource, amount)} {resource}"
            if 0 < totals.get(resource, 0) < amount:
                total = describe_amount(resource, totals[resource])
                yield f"{stated} is above the cluster's {total}"
            elif resource == MEMORY and 0 < amount < 2**20 * UNIT:
                yield f"{stated} is in bytes; write it like 512Mi or 16Gi"


def _dropped(before: Queue | None, after: Queue) -> str:
    gone = (
        f"a {field} of {resource}"
        for field, quota in (before.quotas.items() if before else ())
        for resource in sorted(quota.keys() - after.quotas[field].keys())
    )
    return ", ".join(gone)


def _about_sums(tree: Tree, empty: Scheduler) -> Iterator[str]:
    totals = empty.totals()
    for field in ("guarantee", "deserved"):
        top = [queue.quotas[field] for queue in tree.values() if queue.parent == ROOT]
        for resource, total in totals.items():
            amounts = [quota.get(resource, 0) for quota in top]
            if max(amounts) <= total < sum(amounts):
                yield (
                    f"the {field} of root's children adds up to "
                    f"{describe_amount(resource, sum(amounts))} {resource}, "
                    f"above the cluster's {describe_amount(resource, total)}"
                )
    for name, numbers in empty.queue_numbers().items():
        for resource, deserved in tree[name].deserved.items():
            if (ceiling := numbers.ceiling[resource]) < deserved <= totals.get(resource, 0):
                yield (
                    f"queue {name}: other queues' quotas leave it "
                    f"{describe_amount(resource, ceiling)} of "
                    f"the {describe_amount(resource, deserved)} {resource} that it deserves"
                )
