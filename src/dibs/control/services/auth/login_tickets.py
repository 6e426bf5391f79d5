"""Login tickets, which carry someone's sign-in from their terminal to their browser.

A ticket is part of a link, so it is good for one request and expires soon. Tickets are kept only in
memory.
"""

import secrets
import time
from collections.abc import Callable

from dibs.control.people.tokens import digest_of
from dibs.model.errors import Unauthenticated
from dibs.model.people import Token

TICKET_PREFIX = "dibs-ticket-"
TICKET_SECONDS = 120
_MOST_PER_USER = 20


class LoginTickets:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._issued: dict[str, tuple[Token, float]] = {}  # by digest; oldest first

    def issue(self, token: Token) -> str:
        own = [key for key, (held, _) in self._issued.items() if held.user_id == token.user_id]
        for key in own[: 1 - _MOST_PER_USER]:
            del self._issued[key]
        secret = TICKET_PREFIX + secrets.token_hex(32)
        self._issued[digest_of(secret)] = token, self._clock() + TICKET_SECONDS
        return secret

    def spend(self, secret: str) -> str:
        """Uses up a ticket, and returns the digest of the token that it stands for."""
        token, expires = self._issued.pop(digest_of(secret), (None, 0.0))
        if token is None or expires <= self._clock():
            raise Unauthenticated("that link has been used, or has expired; run `dibs open` again")
        return token.digest
