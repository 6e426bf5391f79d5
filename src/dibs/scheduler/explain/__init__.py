"""Puts what holds a job back into numbers and words. The first of these that applies is the reason:
the job itself, its queue, quotas, room, reservations, and last a cap, so that a cap is blamed only
when lifting it would help."""

from dibs.model.reasons import Reason, ReasonCode
from dibs.scheduler.account import Account
from dibs.scheduler.books import Books, Obstacle, nothing_kept
from dibs.scheduler.changes import Ticket
from dibs.scheduler.explain import others, people, quotas, room
from dibs.scheduler.quota_holds import QuotaHolds
from dibs.scheduler.state import State

_STARTING = Reason(ReasonCode.STARTING, "nothing is in its way; it is about to start")


def explain(state: State, ticket: Ticket) -> Reason:
    books = state.books
    if ticket.waiting_since is None:
        return Reason(ReasonCode.HELD, "it is held", remedy=f"dibs release {ticket.id}")
    if ticket.in_cloud:
        return _in_cloud(state, ticket)
    if not state.may_start_in(ticket.queue):
        return quotas.shut(books.account(ticket))
    if ticket.id in state.promises:
        return others.making_room(state, ticket)
    with state.as_planned():
        unplaceable = why_never(books, ticket) or room.all_closed(books, ticket)
        return unplaceable or _in_the_way(state, ticket)


def why_never(books: Books, ticket: Ticket) -> Reason | None:
    too_large = quotas.above_capability(books, ticket) or room.no_node(books, ticket)
    return too_large or people.above_user_cap(books.cluster.settings, ticket)


def _in_cloud(state: State, ticket: Ticket) -> Reason:
    if capped := state.cloud.cap_on(ticket, state.settings):
        return people.cloud_cap(ticket, *capped)
    return others.settling(state.settings) if ticket.user_id in state.paused else _STARTING


def _in_the_way(state: State, ticket: Ticket) -> Reason:
    books = state.books
    if first := state.held_by_user_cap(ticket):
        return people.user_cap(books, ticket, first)
    ruled_out = books.quota_in_the_way(ticket, Account.headroom_on_empty_nodes)
    if ruled_out and ruled_out.resource in ruled_out.account.queue.capability:
        return quotas.blocked(books, ticket, ruled_out)
    if past := books.past_stated_deserved(ticket):
        return quotas.may_not_borrow(books, ticket, *past)
    if promised := books.entitlement_in_the_way(ticket):
        return quotas.promised_to_others(books, ticket, promised)
    borrows, may_borrow = books.would_borrow(ticket), books.may_borrow(ticket)
    if books.fit(ticket, nothing_kept, may_borrow) is None:
        return _does_not_fit(books, ticket, ruled_out)
    if ticket.user_id in state.paused:
        return others.settling(state.settings)
    reservations = state.reservations
    owed = not borrows and books.fit(ticket, reservations.kept_from(ticket, False), borrow=False)
    if reservation := QuotaHolds(books, reservations).against(ticket, borrows=not owed):
        return others.quota_reserved(reservation)
    placement = owed or books.fit(ticket, reservations.kept_from(ticket, True), may_borrow)
    if not placement:
        return others.reserved(state, ticket)
    if follower := state.followers.needing(ticket, placement):
        return others.kept_for(follower, state.followers.until[follower.id] - state.backlog.now)
    return _STARTING


def _does_not_fit(books: Books, ticket: Ticket, ruled_out: Obstacle | None) -> Reason:
    placement = books.room_for(ticket)
    if placement is None:
        out_of_reach = ruled_out and quotas.out_of_reach(books, ticket, ruled_out)
        return out_of_reach or room.no_room(books, ticket)
    booking = books.price(ticket, placement, 0.0)
    if obstacle := books.obstacle(booking.account, booking.charge.items()):
        return quotas.blocked(books, ticket, obstacle)
    # What is free is of a model that it would have to borrow.
    for name, needed in booking.charge.items():
        room_left, under = books.entitlements.headroom(booking.account, name)
        if needed > room_left:
            return quotas.promised_to_others(books, ticket, Obstacle(under, name, needed))
    return quotas.may_not_borrow(books, ticket, *next(iter(booking.judged.items())))
