"""Puts what holds a job back into numbers and words. The first of these that applies is the reason:
the job itself, its queue, quotas, room, reservations, and last a cap, so that a cap is blamed only
when lifting it would help."""

from dibs.model.reasons import Reason, ReasonCode
from dibs.scheduler.books import Books, nothing_kept
from dibs.scheduler.changes import Ticket
from dibs.scheduler.explain import others, quotas, room
from dibs.scheduler.state import State


def explain(state: State, ticket: Ticket) -> Reason:
    books = state.books
    if ticket.waiting_since is None:
        return Reason(ReasonCode.HELD, "it is held", remedy=f"dibs release {ticket.id}")
    if not state.may_start_in(ticket.queue):
        return quotas.shut(books.account(ticket))
    if ticket.id in state.promises:
        return others.making_room(state, ticket)
    with state.as_planned():
        return why_never(books, ticket) or _in_the_way(state, ticket)


def why_never(books: Books, ticket: Ticket) -> Reason | None:
    return quotas.above_capability(books, ticket) or room.no_node(books, ticket)


def _in_the_way(state: State, ticket: Ticket) -> Reason:
    books = state.books
    if obstacle := books.quota_in_the_way(ticket, but_for_room=True):
        return quotas.blocked(books, ticket, obstacle)
    borrows, may_borrow = books.would_borrow(ticket), books.may_borrow(ticket)
    if borrows and not may_borrow:
        return quotas.may_not_borrow(books, ticket)
    placement = books.room_for(ticket)
    if placement is None:
        return room.no_room(books, ticket)
    if books.fit(ticket, nothing_kept, may_borrow) is None:
        charge = books.price(ticket, placement, 0.0).charge
        obstacle = books.obstacle(books.account(ticket), charge.items())
        return (
            quotas.blocked(books, ticket, obstacle)
            if obstacle
            else quotas.may_not_borrow(books, ticket)
        )
    if ticket.user_id in state.paused:
        return others.settling(state.settings)
    reservations = state.reservations
    owed = not borrows and books.fit(ticket, reservations.kept_from(ticket, False), borrow=False)
    if not (owed or books.fit(ticket, reservations.kept_from(ticket, True), may_borrow)):
        return others.reserved(state, ticket)
    return Reason(ReasonCode.STARTING, "nothing is in its way; it is about to start")
