"""Reasons that lie in quotas: those of the tree of queues, and the caps on a person or a team."""

from collections.abc import Iterator
from functools import partial

from dibs.model.queue import QueueState
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import describe_amount
from dibs.model.text import listing, plural
from dibs.model.units import UNIT, as_number
from dibs.scheduler.allocations import Allocations, CapabilityExceeded
from dibs.scheduler.explain import capacity
from dibs.scheduler.explain.phrases import blockers, in_brackets, naming
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.machine import Cap
from dibs.scheduler.quota.queue_usage import QueueUsage


def queue_closed(usage: QueueUsage) -> Reason:
    if (queue := usage.closed_by) is None:
        message = f"queue {usage.name} has children, and only leaves run jobs"
        return Reason(ReasonCode.QUEUE_CLOSED, message)
    remedy = f"dibs queue open {queue.name}" if queue.state is QueueState.CLOSED else None
    return Reason(ReasonCode.QUEUE_CLOSED, f"queue {queue.name} is {queue.state}", remedy=remedy)


def above_capability(allocations: Allocations, job: SchedJob) -> Reason | None:
    """Returns a reason if the job alone asks for more than some stated capability."""
    kinds = allocations.cluster.kinds(job.request) if job.gpus else []
    charged = [allocations.quota_tree.charged_as(kind) for kind in kinds]
    for usage in allocations.usage_of(job).lineage:
        stated = usage.queue.capability
        asked = dict(job.resources) | allocations.vgpu_needs(job)
        limits = [[name for name in names if name in stated] for names in charged]
        if limits and all(limits):
            tightest = sorted({min(names, key=stated.__getitem__) for names in limits})
            each = allocations.least_each(job)
            if sum(stated[name] // each for name in tightest) < job.gpus:
                asked[tightest[0]] = job.gpus * each
        for name, needed in asked.items():
            if needed > stated.get(name, needed):
                return Reason(
                    ReasonCode.CAPABILITY,
                    f"it needs {describe_amount(name, needed)} {name}, and the capability of queue "
                    f"{usage.name} is {describe_amount(name, stated[name])}",
                    {"needed": needed / UNIT, "capability": stated[name] / UNIT},
                )
    return None


def blocked(allocations: Allocations, job: SchedJob, exceeded: CapabilityExceeded) -> Reason:
    usage, name, needed = exceeded
    capability, used = usage.capability.get(name, 0), usage.used[name]
    numbers = {"needed": needed / UNIT, "used": used / UNIT, "capability": capability / UNIT}
    own = allocations.usage_of(job)
    others = (below for below in _subtree(usage) if below not in own.lineage)
    guaranteed = [below.name for below in others if below.idle_guarantee(name)]
    jobs, remedy = _users_of(allocations, usage, name), capacity.another_model(allocations, job)
    amount = partial(describe_amount, name)
    if (name in usage.queue.capability and used + needed > capability) or not guaranteed:
        message = (
            f"queue {usage.name} uses {amount(used)} of its capability of {amount(capability)} "
            f"{name}{in_brackets(jobs)}, and it needs {amount(needed)}"
        )
        return Reason(ReasonCode.CAPABILITY, message, numbers, jobs, remedy)
    idle = usage.idle_below[name]
    message = (
        f"it needs {amount(needed)} {name}, and the guarantee of queue {listing(guaranteed)} keeps "
        f"{amount(idle)} of {amount(capability)} free, with {amount(used)} in use"
    )
    numbers["guaranteed"] = idle / UNIT
    return Reason(ReasonCode.GUARANTEE, message, numbers, jobs, remedy)


def out_of_reach(
    allocations: Allocations, job: SchedJob, exceeded: CapabilityExceeded
) -> Reason | None:
    """Returns a reason if other queues' guarantees leave too little for the job ever to start."""
    usage, name = allocations.usage_of(job), exceeded.resource
    if usage.reach.get(name, 0) >= allocations.quota_tree.totals.get(name, 0):
        return None  # it is broken GPUs, and not guarantees, that leave too little
    return Reason(
        ReasonCode.GUARANTEE,
        f"it needs {describe_amount(name, exceeded.needed)} {name}, and what other queues are "
        f"guaranteed leaves queue {usage.name} at most "
        f"{describe_amount(name, usage.reach[name])}",
        {"needed": exceeded.needed / UNIT, "ceiling": usage.reach[name] / UNIT},
    )


def may_not_borrow(allocations: Allocations, job: SchedJob, name: str, needed: int) -> Reason:
    usage = allocations.usage_of(job)
    used, deserved = usage.used[name], usage.deserved.get(name, 0)
    jobs = _users_of(allocations, usage, name) if needed <= deserved else ()
    return Reason(
        ReasonCode.NO_PREEMPT,
        f"a --no-preempt job may not borrow: it needs {describe_amount(name, needed)} {name}, and "
        f"queue {usage.name} uses {describe_amount(name, used)} of the "
        f"{describe_amount(name, deserved)} that it deserves{in_brackets(jobs)}",
        {"needed": needed / UNIT, "used": used / UNIT, "deserved": deserved / UNIT},
        jobs,
        "submit it without --no-preempt",
    )


def promised_to_others(
    allocations: Allocations, job: SchedJob, exceeded: CapabilityExceeded
) -> Reason:
    (under, name, needed), usage = exceeded, allocations.usage_of(job)
    left = max(0, allocations.entitlements.headroom(usage, name)[0])
    queues = allocations.entitlements.entitled(usage, under, name)
    holders = (allocations.by_job[job_id].job for job_id in _users_of(allocations, under, name))
    jobs = tuple(holder.id for holder in holders if not holder.preemptible)
    beside = f", beside {naming(jobs)}" if jobs else ""
    return Reason(
        ReasonCode.NO_PREEMPT,
        f"a --no-preempt job or a booking may not borrow what another queue is promised: it needs "
        f"{describe_amount(name, needed)} {name}, and what is promised to {listing(queues)} "
        f"leaves it {describe_amount(name, left)}{beside}",
        {"needed": needed / UNIT, "left": left / UNIT},
        jobs,
        "use a queue that deserves that much (--queue), or submit a job that may be evicted",
    )


def above_user_cap(allocations: Allocations, job: SchedJob) -> Reason | None:
    most = allocations.cluster.settings.user_max_gpus
    needed = as_number(allocations.most_gpus(job))
    if most is None or needed <= most:
        return None
    return Reason(
        ReasonCode.USER_GPU_LIMIT,
        f"it asks for {needed} GPUs, and user_max_gpus lets one person hold {most}",
        {"needed": needed, "limit": most},
        remedy=f"ask for at most {most}, or have an admin raise user_max_gpus",
    )


def user_cap(allocations: Allocations, job: SchedJob, first: SchedJob) -> Reason:
    most = allocations.cluster.settings.user_max_gpus or 0
    held = as_number(allocations.gpus_of_user[job.user_id])
    running = (allocation.job for allocation in allocations.by_job.values())
    own = blockers(other.id for other in running if other.user_id == job.user_id and other.gpus)
    holds = plural(held, "GPU") + in_brackets(own)
    message = f"its owner holds {holds}, and user_max_gpus is {most}"
    if first is not job:
        message += f"; the rest is kept for their job {first.id}, which has waited too long"
    numbers = {"held": held, "limit": most, "needed": as_number(allocations.most_gpus(job))}
    return Reason(ReasonCode.USER_GPU_LIMIT, message, numbers, own)


def cloud_cap(job: SchedJob, cap: Cap, counted: list[str]) -> Reason:
    who = {
        ReasonCode.CLOUD_LIMIT: "the server",
        ReasonCode.USER_CLOUD_LIMIT: "its owner",
        ReasonCode.TEAM_CLOUD_LIMIT: f"team {job.team}",
    }[cap.code]
    jobs = blockers(counted)
    return Reason(
        cap.code,
        f"{who} runs {plural(cap.used, 'cloud job')} ({naming(jobs)}), and {cap.setting} is "
        f"{cap.limit}",
        {"running": cap.used, "limit": cap.limit},
        jobs,
        f"an admin can raise it: dibs limits set {cap.setting}={cap.used + 1}",
    )


def _subtree(usage: QueueUsage) -> Iterator[QueueUsage]:
    yield usage
    for child in usage.children:
        yield from _subtree(child)


def _users_of(allocations: Allocations, usage: QueueUsage, resource: str) -> tuple[str, ...]:
    """Returns the jobs of a queue and its descendants that use a resource, oldest first."""
    keys = (key for below in _subtree(usage) for key in reversed(below.running))
    running = (allocations.by_job[key.job_id] for key in keys)
    return blockers(allocation.job.id for allocation in running if resource in allocation.charge)
