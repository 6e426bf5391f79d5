"""The changes that rebuild a scheduler, with all of its waiting jobs or with those that matter."""

import heapq
from collections.abc import Iterable

from dibs.model.node import Node
from dibs.model.units import UNIT
from dibs.scheduler import messages
from dibs.scheduler.allocations import Allocation
from dibs.scheduler.messages import Change, SchedJob
from dibs.scheduler.state import SchedulerState

# Lines up to this long are copied whole.
_SHORT_LINE = 100
# How many jobs that ask for nothing are taken to be able to run on a node, or in the cloud.
_MOST_PLAIN_JOBS = 500


def history(state: SchedulerState, nodes: Iterable[Node], waiting: list[SchedJob]) -> list[Change]:
    """Returns the changes that rebuild the state with these of its waiting jobs."""
    allocations, backlog, use = state.allocations, state.backlog, state.recent_use
    copied = backlog if len(waiting) == len(backlog) else {job.id for job in waiting}
    expected = state.followers.until.items()
    usage = messages.SetUsage(use.at, dict(use.gpu_hours), dict(backlog.last_starts))
    blackouts = messages.SetBlackouts(state.blackouts.all, state.blackouts.now)
    kept = (r for r in state.reservations.by_queue.values() if r.job.id in copied)
    return [
        messages.SetSettings(state.settings),
        messages.SetQueues(allocations.quota_tree.tree),
        *map(messages.SetNode, nodes),
        *([blackouts] if blackouts.blackouts else []),
        *(messages.SetPaused(user_id, True) for user_id in state.paused),
        *([usage] if state.settings.enable_fair_share else []),
        *map(messages.Enqueue, waiting),
        *(messages.Expect(job_id, until) for job_id, until in expected if job_id in copied),
        *state.cloud.running.values(),
        *(messages.Claim(*claim) for claim in state.claimants.items()),
        *(_occupation(state, allocation) for allocation in allocations.by_job.values()),
        *(messages.RestoreReservation(r.job.id, r.nodes, r.wants_nodes) for r in kept),
    ]


def short_history(state: SchedulerState, nodes: Iterable[Node], most: int | None) -> list[Change]:
    """Returns a history with, of each line, only as many jobs as the nodes could hold at once.

    The others count only as demand. No more than `most` of the best ranked are kept in all.
    """
    backlog, ids = state.backlog, dict[str, None]()
    state.allocations.bring_up_to_date()
    lines = list(backlog.lines())
    for line in lines:
        count = len(line.keys)
        if count > _SHORT_LINE:
            count = _most_at_once(state, backlog.job(line.head.job_id)) + _SHORT_LINE
        ids |= dict.fromkeys(line.leaders(min(count, most or count)))
    if most is not None and len(ids) > most:
        ids = dict.fromkeys(heapq.nsmallest(most, ids, key=backlog.rank_key))
    reservers = (each.job.id for each in state.reservations.by_queue.values())
    special = (*reservers, *state.claimants, *state.followers.until)
    ids |= dict.fromkeys(job_id for job_id in special if job_id in backlog)
    left_out = {line: len(line.keys) for line in lines}
    for line in filter(None, map(backlog.line_of, ids)):
        left_out[line] -= 1
    demands = ((backlog.job(line.head.job_id), count) for line, count in left_out.items() if count)
    return [
        *history(state, nodes, [backlog.job(job_id) for job_id in ids]),
        *(messages.AddDemand(job, count) for job, count in demands if not job.in_cloud),
    ]


def _most_at_once(state: SchedulerState, job: SchedJob) -> int:
    """Returns at least as many such jobs as could run at once, under any quotas."""
    allocations = state.allocations
    if job.in_cloud:
        return _MOST_PLAIN_JOBS
    totals = allocations.quota_tree.totals
    machines = [m for m in allocations.cluster.machines.values() if m.accepts(job.request)]
    counts = [totals.get(name, 0) // amount for name, amount in job.resources]
    if job.gpus:
        cards = sum(len(machine.devices) for machine in machines)
        counts.append(cards * (UNIT // allocations.least_each(job)) // job.gpus)
    else:
        counts.append(len(machines) * _MOST_PLAIN_JOBS)
    return min(counts)


def _occupation(state: SchedulerState, allocation: Allocation) -> messages.Occupy:
    job, evicted_for = allocation.job, state.leaving.get(allocation.job.id)
    stopping = job.id in state.leaving, evicted_for, evicted_for in state.claimants
    return messages.Occupy(job, allocation.placement, allocation.started_at, *stopping)
