import pytest

from dibs.control.services.people.authentication import TICKET_SECONDS, LoginTickets
from dibs.model.errors import Unauthenticated
from dibs.model.people import Token
from tests.support.rig import HandClock


def token_of(user_id):
    return Token(id=user_id, user_id=user_id, digest=f"digest-{user_id}", created_at=0)


def test_a_ticket_expires():
    tickets = LoginTickets((clock := HandClock()).monotonic)
    early, late = tickets.issue(token_of(1)), tickets.issue(token_of(1))
    clock.advance(TICKET_SECONDS - 1)
    assert tickets.spend(early) == "digest-1"
    clock.advance(1)
    with pytest.raises(Unauthenticated, match="expired"):
        tickets.spend(late)


def test_a_flood_of_tickets_pushes_out_only_its_makers():
    tickets = LoginTickets()
    anothers, first, *_, last = (tickets.issue(token_of(user)) for user in [1] + [2] * 100)
    assert (tickets.spend(anothers), tickets.spend(last)) == ("digest-1", "digest-2")
    with pytest.raises(Unauthenticated):
        tickets.spend(first)
