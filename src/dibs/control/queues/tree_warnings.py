"""Warnings about a tree of queues that is allowed, but is probably not what its author meant."""

from collections.abc import Iterator

from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.queue import DEFAULT_QUEUE, ROOT, Amounts, Queue, Tree
from dibs.model.resources import MEMORY, describe_amount, is_device_class
from dibs.model.states import Status
from dibs.model.text import did_you_mean
from dibs.model.units import UNIT
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SetNode, SetQueues, SetSettings


def warnings_about(state: StateView, tree: Tree, applied: Tree) -> Iterator[str]:
    """Yields the warnings about a new `tree`, in which the queues of `applied` were stated."""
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
    yield from _about_sums(tree, empty)
    waiting = (job for job in state.jobs.values() if job.status is Status.PENDING)
    for job in {(job.spec.queue, job.spec.request): job for job in waiting}.values():
        sched_job = sched_job_of(job)
        if (reason := empty.why_never(sched_job)) and not state.scheduler.why_never(sched_job):
            yield f"job {job.id}, and any like it, can no longer start: {reason.message}"
    if state.settings.local_job_max_concurrent == 1 and len(state.fleet.local.devices) > 1:
        yield (
            "this machine runs one GPU job at a time, so queues take turns rather than share; "
            "`dibs limits set local_job_max_concurrent=none` lifts that"
        )


def _about_amounts(queue: Queue, totals: Amounts) -> Iterator[str]:
    """Warns of quotas that the nodes cannot meet. They are not refused, since nodes come and go."""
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
