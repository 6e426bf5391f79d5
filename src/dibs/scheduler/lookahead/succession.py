"""Finds the waiting jobs that are sure to start next on a node, one for each that ends there.

It knows only jobs without GPUs that hold the same room. Each end and start then leaves the
allocations as they were, so whatever else waits is no nearer to starting.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile

from msgspec import Struct

from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocation
from dibs.scheduler.backlog import RankKey, shape_of
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.state import SchedulerState


class Succession(Struct, frozen=True):
    """Whichever of `predecessors` ends, the next of `successors` takes its room, and joins them.

    That holds until the scheduler is told of anything else, and no longer than `until`.
    """

    predecessors: list[str]
    successors: Iterator[str]  # to be read before the scheduler changes
    until: float


def find(state: SchedulerState, node: str, like: SchedJob) -> Succession | None:
    """Returns the succession of the jobs that hold the same room as `like`, if one is certain."""
    predecessors, rivals = _predecessors(state, node, like), _rivals(state, like)
    if not (predecessors and (first := next(rivals, None))):
        return None
    head, second = state.backlog.job(first.job_id), next(rivals, None)
    if not (_has_same_room(head, like) and _would_follow(state, head, predecessors[0])):
        return None
    others = (state.backlog.job(key.job_id) for key in _rivals(state, like))
    if like.request.resources and any(_may_gain(other, head) for other in others):
        return None
    line = state.backlog.line_of(head.id)
    assert line is not None
    ahead = takewhile(lambda key: second is None or key < second, line.keys)
    return _succession(state, predecessors, (key.job_id for key in ahead))


def find_among_held(
    state: SchedulerState, node: str, like: SchedJob, held: Iterable[str]
) -> Succession | None:
    """Returns the succession of held jobs that are released in this order, one at each end."""
    predecessors, jobs = _predecessors(state, node, like), map(state.backlog.job, held)
    if not (predecessors and (head := next(jobs, None))) or next(_rivals(state, like), None):
        return None
    if not (_has_same_room(head, like) and _would_follow(state, head, predecessors[0])):
        return None
    shape = shape_of(head)
    alike = takewhile(lambda job: shape_of(job) == shape, chain([head], jobs))
    return _succession(state, predecessors, (job.id for job in alike))


def _succession(
    state: SchedulerState, predecessors: list[Allocation], successors: Iterator[str]
) -> Succession:
    starving = (r.starves_at for r in state.reservations.by_queue.values() if not r.starving)
    until = min(starving, default=math.inf)
    return Succession([each.job.id for each in predecessors], successors, until)


def _predecessors(state: SchedulerState, node: str, like: SchedJob) -> list[Allocation]:
    """Returns the node's jobs that hold such room, unless others than their queue's may take it."""
    machine = state.allocations.cluster.machines.get(node)
    if machine is None or not (_is_calm(state) and _has_same_room(like, like)):
        return []
    if _has_rivals_elsewhere(state, like):
        return []
    running = (state.allocations.by_job[job_id] for job_id in machine.jobs)
    return [each for each in running if _has_same_room(each.job, like)]


def _is_calm(state: SchedulerState) -> bool:
    """Whether no room is promised or kept, and neither a start nor the time changes any rank."""
    is_moving = state.leaving or state.claimants or state.promises or state.followers.until
    is_kept_back = state.blackouts.all or state.backlog.withheld or state.backlog.stale
    return not (is_moving or is_kept_back or state.settings.enable_fair_share)


def _has_same_room(job: SchedJob, like: SchedJob) -> bool:
    is_simple = job.replicas == 1 and job.preemptible and not (job.request.gpus or job.in_cloud)
    return is_simple and job.queue == like.queue and job.request.resources == like.request.resources


def _rivals(state: SchedulerState, like: SchedJob) -> Iterator[RankKey]:
    """Yields the first job of each line in that queue which could use such a job's room."""
    for key in state.backlog.heads(like.queue):
        request = state.backlog.job(key.job_id).request
        if not request.gpus or (request.resources and like.request.resources):
            yield key


def _has_rivals_elsewhere(state: SchedulerState, like: SchedJob) -> bool:
    others = (name for name in state.backlog.queues() if name != like.queue)
    needs = map(state.backlog.least_needs, others)
    return any(not each.gpus or (like.request.resources and not each.only_gpus) for each in needs)


def _may_gain(rival: SchedJob, job: SchedJob) -> bool:
    """Whether a start of a job that asks for resources could let a rival behind it start.

    The job's reservation may be all that holds back one of another size, and a boost may have put
    it ahead of one that could preempt it.
    """
    return not _has_same_room(rival, job) or rival.priority > job.priority


def _would_follow(state: SchedulerState, job: SchedJob, predecessor: Allocation) -> bool:
    """Whether the waiting job could start in the predecessor's room, and nowhere else."""
    allocations = state.allocations
    allocations.bring_up_to_date()
    if job.user_id in state.paused or not state.may_start_in(job.queue):
        return False
    # A quota or a hold may be all that keeps it from another node.
    if len(allocations.machines_for(job)) > 1 and fitting.room_for(allocations, job):
        return False
    allocations.remove(predecessor)
    try:
        return predecessor.placement == fitting.fit(
            allocations, job, fitting.nothing_reserved, borrow=True
        )
    finally:
        allocations.add(predecessor)
