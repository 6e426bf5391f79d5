"""Tokens, and the sessions that browsers trade them for. Only a secret's digest is stored."""

import hashlib
import secrets
from typing import NamedTuple

from msgspec.structs import replace

from dibs.control.people.trust_checks import refuse_acting_as, user_meant
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, NotFound, WrongState
from dibs.model.people import Level, Token, User
from dibs.model.text import check_name
from dibs.model.units import parse_duration

SESSION_SECONDS = 14 * 86400
_MOST_TOKENS = 100
_MOST_SESSIONS = 20
_BROWSER_LABEL = "dibs open"


def digest_of(secret: str) -> str:
    """Returns a secret's digest. A secret has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


class BrowserSession(NamedTuple):
    """The two secrets of a browser's session, neither of which reveals the other.

    A browser sends a cookie to every port of the host, whoever listens there. So a session has a
    second secret, the CSRF token, which the page keeps.
    """

    cookie: str
    csrf_token: str

    @property
    def digest(self) -> str:
        return digest_of(f"{self.cookie} {self.csrf_token}")


def issue(
    state: State,
    user: User,
    label: str | None,
    lifetime: float | None = None,
    repeat_key: str | None = None,
) -> tuple[Token, str]:
    """Stores a new token, with no checks and no audit entry. Returns it and its secret."""
    secret = _new_secret()
    return _store(state, user, digest_of(secret), label, lifetime, repeat_key=repeat_key), secret


def reissue(state: State, caller: User, repeat_key: str | None) -> tuple[Token, User, str] | None:
    """Gives a new secret to the token that an earlier try of this request made, if one did.

    The first secret was lost with its reply, and is not stored.
    """
    if repeat_key is None:
        return None
    tokens = state.directory.tokens
    old = state.directory.token_made_by(repeat_key)
    if old is None or old.revoked_at or any(t.session_of == old.digest for t in tokens.values()):
        return None
    user = user_meant(state, caller, state.directory.user(old.user_id).name, "tokens")
    refuse_acting_as(state, caller, user, f"make a token for {user.name}")
    token = replace(old, digest=digest_of(secret := _new_secret()))
    tokens.remove(old.digest)
    state.audit(caller, "token.create", f"token {token.id}", f"for {user.name}, with a new secret")
    return state.directory.store_token(token), user, secret


def create(
    state: State,
    caller: User,
    name: str | None,
    label: str | None,
    expires_in: float | str | None,
    repeat_key: str | None = None,
) -> tuple[Token, User, str]:
    """Makes a token for the user `name`, or the caller. Returns it, its user and its secret."""
    if again := reissue(state, caller, repeat_key):
        return again
    user = user_meant(state, caller, name, "tokens")
    refuse_acting_as(state, caller, user, f"make a token for {user.name}")
    lifetime = None if expires_in is None else parse_duration(expires_in)
    if lifetime == 0:
        raise Invalid("expires_in must be longer than 0s")
    if sum(t.revoked_at is None for t in _tokens(state) if t.user_id == user.id) >= _MOST_TOKENS:
        raise WrongState(f"{user.name} has the limit of {_MOST_TOKENS} tokens; revoke one first")
    label = label and check_name("the label", label)
    token, secret = issue(state, user, label, lifetime, repeat_key)
    state.audit(caller, "token.create", f"token {token.id}", f"for {user.name}")
    return token, user, secret


def list_tokens(state: StateView, caller: User, name: str | None) -> list[tuple[Token, User]]:
    """Returns a user's tokens, each with its user. An admin who names nobody gets everyone's."""
    user = user_meant(state, caller, name, "tokens")
    takes_all = name is None and caller.level is Level.ADMIN
    chosen = (token for token in _tokens(state) if takes_all or token.user_id == user.id)
    return [(token, state.directory.user(token.user_id)) for token in chosen]


def revoke(state: State, caller: User, token_id: int) -> tuple[Token, User]:
    token = next((token for token in _tokens(state) if token.id == token_id), None)
    if token is None:
        raise NotFound(f"there is no token {token_id}; `dibs token list` shows their numbers")
    user = state.directory.user(token.user_id)
    user_meant(state, caller, user.name, "tokens")
    if token.revoked_at is None:
        token = replace(token, revoked_at=state.clock.wall())
        state.directory.tokens.put(token.digest, token)
        state.audit(caller, "token.revoke", f"token {token.id}", f"of {user.name}")
    return token, user


def token_for_browser(state: State, caller: User, presented: Token | None) -> Token:
    """Returns the token that a browser's session is to rest on, and to end with.

    A caller who presented no token gets one whose secret nobody has.
    """
    if presented and presented.session_of:
        raise Invalid("a session cannot make another; run `dibs open`")
    lasting = (t for t in _tokens(state) if t.revoked_at is None and t.expires_at is None)
    earlier = (t for t in lasting if (t.user_id, t.label) == (caller.id, _BROWSER_LABEL))
    return presented or next(earlier, None) or create(state, caller, None, _BROWSER_LABEL, None)[0]


def open_session(state: State, caller: User, traded: Token | None) -> BrowserSession:
    """Trades a token for a session, and drops the caller's oldest sessions beyond the limit."""
    if traded is None or traded.session_of:
        raise Invalid("a session is traded for a token; send one as Authorization: Bearer")
    tokens = state.directory.tokens
    own = [token for token in tokens.values() if token.session_of and token.user_id == caller.id]
    for old in sorted(own, key=lambda token: -token.id)[_MOST_SESSIONS - 1 :]:
        tokens.remove(old.digest)
    session = BrowserSession(secrets.token_hex(32), secrets.token_hex(32))
    _store(state, caller, session.digest, None, SESSION_SECONDS, traded.digest)
    return session


def id_behind(state: StateView, _: User, session: Token | None) -> int | None:
    """Returns the id of the token that a session was traded for."""
    traded = state.directory.tokens.get(session.session_of or "") if session else None
    return traded.id if traded else None


def close_session(state: State, _: User, session: Token | None) -> None:
    if session and session.session_of and session.digest in state.directory.tokens:
        state.directory.tokens.remove(session.digest)


def _new_secret() -> str:
    return f"dibs_{secrets.token_hex(32)}"


def _store(
    state: State,
    user: User,
    digest: str,
    label: str | None,
    lifetime: float | None,
    session_of: str | None = None,
    repeat_key: str | None = None,
) -> Token:
    now = state.clock.wall()
    token = Token(
        id=state.next_id("session" if session_of else "token"),
        user_id=user.id,
        digest=digest,
        created_at=now,
        label=label,
        expires_at=lifetime and now + lifetime,
        session_of=session_of,
        repeat_key=repeat_key,
    )
    return state.directory.store_token(token)


def _tokens(state: StateView) -> list[Token]:
    """Returns the tokens that are not sessions, oldest first."""
    found = (token for token in state.directory.tokens.values() if not token.session_of)
    return sorted(found, key=lambda token: token.id)
