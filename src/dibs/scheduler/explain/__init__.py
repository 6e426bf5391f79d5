"""Puts what holds a job back into numbers and words. The first of these that applies is the reason:
the job itself, its queue, quotas, room, reservations, and last a cap, so that a cap is blamed only
when lifting it would help."""

from dibs.model.reasons import Reason, ReasonCode
from dibs.scheduler.allocations import Allocations, CapabilityExceeded, nothing_kept
from dibs.scheduler.explain import capacity, other_jobs, quotas, user_limits
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.quota_reservations import QuotaReservations
from dibs.scheduler.state import SchedulerState

_STARTING = Reason(ReasonCode.STARTING, "nothing is in its way; it is about to start")


def explain(state: SchedulerState, ticket: SchedJob) -> Reason:
    allocations = state.allocations
    if ticket.waiting_since is None:
        return Reason(ReasonCode.HELD, "it is held", remedy=f"dibs release {ticket.id}")
    if ticket.in_cloud:
        return _in_cloud(state, ticket)
    if not state.may_start_in(ticket.queue):
        return quotas.shut(allocations.account(ticket))
    if ticket.id in state.promises:
        return other_jobs.making_room(state, ticket)
    with state.as_planned():
        unplaceable = why_never(allocations, ticket) or capacity.all_closed(allocations, ticket)
        return unplaceable or _in_the_way(state, ticket)


def why_never(allocations: Allocations, ticket: SchedJob) -> Reason | None:
    too_large = quotas.above_capability(allocations, ticket) or capacity.no_node(
        allocations, ticket
    )
    return too_large or user_limits.above_user_cap(allocations.cluster.settings, ticket)


def _in_cloud(state: SchedulerState, ticket: SchedJob) -> Reason:
    if capped := state.cloud.cap_on(ticket, state.settings):
        return user_limits.cloud_cap(ticket, *capped)
    return other_jobs.cancel_pause(state.settings) if ticket.user_id in state.paused else _STARTING


def _in_the_way(state: SchedulerState, ticket: SchedJob) -> Reason:
    allocations = state.allocations
    if first := state.held_by_user_cap(ticket):
        return user_limits.user_cap(allocations, ticket, first)
    ruled_out = allocations.quota_in_the_way(ticket, QueueUsage.headroom_on_empty_nodes)
    if ruled_out and ruled_out.resource in ruled_out.account.queue.capability:
        return quotas.blocked(allocations, ticket, ruled_out)
    if past := allocations.past_stated_deserved(ticket):
        return quotas.may_not_borrow(allocations, ticket, *past)
    if promised := allocations.entitlement_in_the_way(ticket):
        return quotas.promised_to_others(allocations, ticket, promised)
    borrows, may_borrow = allocations.would_borrow(ticket), allocations.may_borrow(ticket)
    if allocations.fit(ticket, nothing_kept, may_borrow) is None:
        return _does_not_fit(allocations, ticket, ruled_out)
    if ticket.user_id in state.paused:
        return other_jobs.cancel_pause(state.settings)
    reservations = state.reservations
    owed = not borrows and allocations.fit(
        ticket, reservations.kept_from(ticket, False), borrow=False
    )
    if reservation := QuotaReservations(allocations, reservations).against(
        ticket, borrows=not owed
    ):
        return other_jobs.quota_reserved(reservation)
    placement = owed or allocations.fit(ticket, reservations.kept_from(ticket, True), may_borrow)
    if not placement:
        return other_jobs.reserved(state, ticket)
    if follower := state.followers.needing(ticket, placement):
        return other_jobs.kept_for(follower, state.followers.until[follower.id] - state.backlog.now)
    return _STARTING


def _does_not_fit(
    allocations: Allocations, ticket: SchedJob, ruled_out: CapabilityExceeded | None
) -> Reason:
    placement = allocations.room_for(ticket)
    if placement is None:
        out_of_reach = ruled_out and quotas.out_of_reach(allocations, ticket, ruled_out)
        return out_of_reach or capacity.no_room(allocations, ticket)
    booking = allocations.price(ticket, placement, 0.0)
    if obstacle := allocations.obstacle(booking.account, booking.charge.items()):
        return quotas.blocked(allocations, ticket, obstacle)
    # What is free is of a model that it would have to borrow.
    for name, needed in booking.charge.items():
        room_left, under = allocations.entitlements.headroom(booking.account, name)
        if needed > room_left:
            return quotas.promised_to_others(
                allocations, ticket, CapabilityExceeded(under, name, needed)
            )
    return quotas.may_not_borrow(allocations, ticket, *next(iter(booking.judged.items())))
