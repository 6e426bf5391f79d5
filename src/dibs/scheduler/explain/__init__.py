"""Says why a job waits, in words and numbers.

The first of these that applies is the reason: the job itself, its queue, quotas, room,
reservations, and last a cap, so that a cap is blamed only when lifting it would help.
"""

from msgspec.structs import replace

from dibs.model.reasons import Reason, ReasonCode
from dibs.model.units import format_duration
from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocations, CapabilityExceeded
from dibs.scheduler.explain import (
    blackouts,
    capacity,
    chosen_nodes,
    other_jobs,
    passed_over,
    quotas,
)
from dibs.scheduler.fitting import nothing_reserved
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.quota_reservations import QuotaReservations
from dibs.scheduler.state import SchedulerState

_STARTING = Reason(ReasonCode.STARTING, "nothing is in its way; it is about to start")


def explain(state: SchedulerState, job: SchedJob, now: float) -> Reason:
    allocations = state.allocations
    if job.waiting_since is None:
        return Reason(ReasonCode.HELD, "it is held", remedy=f"dibs release {job.id}")
    if job.in_cloud:
        return _in_cloud(state, job)
    if not state.may_start_in(job.queue):
        return quotas.queue_closed(allocations.usage_of(job))
    if job.id in state.promises:
        return other_jobs.making_room(state, job)
    with state.as_planned():
        plain = blackouts.unmarked(job)
        reason = (
            why_never(allocations, plain)
            or capacity.all_closed(allocations, plain)
            or blackouts.runs_into_one(state, job, now)
            or _in_the_way(state, job)
        )
        reason = chosen_nodes.if_busy(allocations, job, reason)
        reason = blackouts.during_a_window(state, reason, now)
        return passed_over.with_idle_nodes(allocations, job, reason)


def why_never(allocations: Allocations, job: SchedJob) -> Reason | None:
    too_large = quotas.above_capability(allocations, job) or chosen_nodes.if_never(
        allocations, job, capacity.no_node(allocations, job)
    )
    return too_large or quotas.above_user_cap(allocations, job)


def _in_cloud(state: SchedulerState, job: SchedJob) -> Reason:
    if capped := state.cloud.cap_on(job, state.settings):
        return quotas.cloud_cap(job, *capped)
    return other_jobs.cancel_pause(state.settings) if job.user_id in state.paused else _STARTING


def _in_the_way(state: SchedulerState, job: SchedJob) -> Reason:
    allocations = state.allocations
    if first := state.held_by_user_cap(job):
        return quotas.user_cap(allocations, job, first)
    ruled_out = allocations.quota_in_the_way(job, QueueUsage.headroom_on_empty_nodes)
    if ruled_out and ruled_out.resource in ruled_out.usage.queue.capability:
        return quotas.blocked(allocations, job, ruled_out)
    if past := allocations.past_stated_deserved(job):
        return quotas.may_not_borrow(allocations, job, *past)
    if promised := allocations.entitlement_in_the_way(job):
        return quotas.promised_to_others(allocations, job, promised)
    borrows, may_borrow = allocations.would_borrow(job), allocations.may_borrow(job)
    if fitting.fit(allocations, job, nothing_reserved, may_borrow) is None:
        return _with_passing(state, job, _does_not_fit(allocations, job, ruled_out))
    if job.user_id in state.paused:
        return other_jobs.cancel_pause(state.settings)
    reservations = state.reservations
    owed = not borrows and fitting.fit(
        allocations, job, reservations.reserved_against(job, False), False
    )
    if reservation := QuotaReservations(allocations, reservations).against(job, borrows=not owed):
        return other_jobs.quota_reserved(reservation)
    placement = owed or fitting.fit(
        allocations, job, reservations.reserved_against(job, True), may_borrow
    )
    if not placement:
        return other_jobs.reserved(state, job)
    if follower := state.followers.needing(job, placement):
        return other_jobs.kept_for(follower, state.followers.until[follower.id] - state.backlog.now)
    return _STARTING


def _with_passing(state: SchedulerState, job: SchedJob, reason: Reason) -> Reason:
    """Adds to the reason of a job that lacks a card that smaller jobs pass it, while they do."""
    if (
        reason.code is not ReasonCode.GPUS_BUSY
        or state.backlog.starves_at(job) <= state.backlog.now
    ):
        return reason
    if not any(machine.cards.shared for machine in state.allocations.machines_for(job).values()):
        return reason
    threshold = format_duration(state.settings.starvation_threshold_minutes * 60)
    passing = f"smaller jobs may pass it until it has waited {threshold}"
    return replace(reason, message=f"{reason.message}; {passing}")


def _does_not_fit(
    allocations: Allocations, job: SchedJob, ruled_out: CapabilityExceeded | None
) -> Reason:
    placement = fitting.room_for(allocations, job)
    if placement is None:
        out_of_reach = ruled_out and quotas.out_of_reach(allocations, job, ruled_out)
        return out_of_reach or capacity.no_room(allocations, job)
    allocation = allocations.allocation_for(job, placement, 0.0)
    if exceeded := allocations.exceeded_capability(allocation.usage, allocation.charge.items()):
        return quotas.blocked(allocations, job, exceeded)
    # The free GPUs are of a model that the job would have to borrow, and it may not.
    for name, needed in allocation.charge.items():
        room_left, under = allocations.entitlements.headroom(allocation.usage, name)
        if needed > room_left:
            promised = CapabilityExceeded(under, name, needed)
            return quotas.promised_to_others(allocations, job, promised)
    return quotas.may_not_borrow(allocations, job, *next(iter(allocation.judged.items())))
