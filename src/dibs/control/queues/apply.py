"""Applying, opening, closing and deleting queues, each checked against the whole tree."""

from collections.abc import Iterator
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.people.team_queues import queue_of_team
from dibs.control.queues.cluster_sync import refuse_local_change
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.manifests.differences import describe_changes
from dibs.manifests.queues import Manifests
from dibs.model.errors import Invalid, WrongState
from dibs.model.people import User
from dibs.model.queue import DEFAULT_QUEUE, ROOT, Amounts, Queue, QueueState, Tree, lineage
from dibs.model.queue_rules import QueueRuleError, check_deletion, check_tree, require_queue
from dibs.model.resources import MEMORY, describe_amount, is_device_class
from dibs.model.text import did_you_mean, listing, quote
from dibs.model.units import UNIT
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SetNode, SetQueues, SetSettings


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
        in_use = set(state.newest_job_by_queue(with_cloud=False))
        check_tree(tree, in_use | state.bulk.queues())
    except QueueRuleError as refusal:
        raise _located(refusal, manifests) from None
    warnings = [*manifests.warnings, *_warnings_about(state, tree, manifests.queues)]
    return Application(tree, results, warnings)


def apply(state: State, caller: User, manifests: Manifests, only_new: bool) -> Application:
    refuse_local_change(state)
    before, application = state.queues, check_manifests(state, manifests, only_new)
    state.set_queues(application.tree)
    for name, result in application.results.items():
        if result != "unchanged":
            action = "queue.add" if result == "created" else "queue.set"
            detail = describe_changes(before.get(name), application.tree[name])
            state.audit(caller, action, name, detail)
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
    check_delete(state, name)
    state.audit(caller, "queue.delete", name)
    state.set_queues({other: queue for other, queue in state.queues.items() if other != name})


def check_delete(state: StateView, name: str) -> None:
    refuse_local_change(state)
    in_use = set(state.newest_job_by_queue(with_cloud=True)) | state.bulk.queues()
    check_deletion(state.queues, name, in_use)
    if teams := [team.name for team in state.directory.teams.values() if team.queue == name]:
        raise WrongState(
            f"queue {quote(name)} is where team {listing(teams)} submits; "
            f"`dibs team set {teams[0]} --queue` names another"
        )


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


def _warnings_about(state: StateView, tree: Tree, applied: Tree) -> Iterator[str]:
    """Warns of what is allowed but probably not meant, once `applied` has made this `tree`."""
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
        for team, stated in state.directory.teams.items():
            if stated.queue and stated.queue == queue.parent:
                yield (
                    f"queue {name}: {queue.parent} is now a parent, and team {team} submits to it; "
                    f"`dibs team set {team} --queue` names a leaf"
                )
        if name in state.queues and (dropped := _dropped(state.queues[name], queue)):
            yield f"queue {name}: it no longer states {dropped}"
    yield from _about_teams(state, tree, applied)
    yield from _about_sums(tree, empty)
    samples = map(state.jobs.__getitem__, state.scheduler.one_of_each_shape())
    waiting = sorted(samples, key=attrgetter("number"))
    for job in {(job.spec.queue, job.spec.request): job for job in waiting}.values():
        sched_job = sched_job_of(job)
        if (reason := empty.why_never(sched_job)) and not state.scheduler.why_never(sched_job):
            yield f"job {job.id}, and any like it, can no longer start: {reason.message}"
    if state.settings.local_job_max_concurrent == 1 and len(state.fleet.local.devices) > 1:
        yield (
            "this machine runs one GPU job at a time, so queues take turns rather than share; "
            "`dibs limits set local_job_max_concurrent=none` lifts that"
        )


def _about_teams(state: StateView, tree: Tree, applied: Tree) -> Iterator[str]:
    """Warns of teams whose jobs change queue, or pass by a queue that seems meant for them."""
    for name, team in sorted(state.directory.teams.items()):
        before, after = queue_of_team(state.queues, team), queue_of_team(tree, team)
        meant = [q.name for q in applied.values() if q.teams == (name,) or q.name == name]
        if before != after:
            yield f"the jobs of team {name} now go to queue {after}, unless they name another"
        elif meant and after == DEFAULT_QUEUE and not team.queue:
            yield (
                f"queue {meant[0]}: the jobs of team {name} still go to {DEFAULT_QUEUE}; "
                f"`dibs team set {name} --queue` names a leaf for them"
            )


def _about_amounts(queue: Queue, totals: Amounts) -> Iterator[str]:
    """Warns of quotas that the nodes cannot meet. They are not refused, since nodes come and go."""
    for resource in dict.fromkeys(name for quota in queue.quotas.values() for name in quota):
        # Reading the manifest has already said why a device class limits nothing.
        if not totals.get(resource) and not is_device_class(resource):
            in_full = [name for name in totals if name.endswith(f"/{resource}")]
            if in_full:
                yield f"no node offers {resource}; did you mean '{in_full[0]}'?"
            else:
                yield f"no node offers {resource}{did_you_mean(resource, set(totals) - {resource})}"
    for field, quota in queue.quotas.items():
        for resource, amount in quota.items():
            stated = f"its {field} of {describe_amount(resource, amount)} {resource}"
            if 0 < totals.get(resource, 0) < amount:
                total = describe_amount(resource, totals[resource])
                yield f"{stated} is above the cluster's {total}"
            elif resource == MEMORY and 0 < amount < 2**20 * UNIT:
                yield f"{stated} is in bytes; write it like 512Mi or 16Gi"


def _dropped(before: Queue, after: Queue) -> str:
    """Names the quotas that a queue stated before, and no longer does."""
    gone = (
        f"a {field} of {resource}"
        for field, quota in before.quotas.items()
        for resource in sorted(quota.keys() - after.quotas[field].keys())
    )
    return ", ".join(gone)


def _about_sums(tree: Tree, empty: Scheduler) -> Iterator[str]:
    """Warns of quotas that each fit the cluster, but do not fit it together."""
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
