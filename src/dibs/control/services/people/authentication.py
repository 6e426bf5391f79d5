"""Identifies callers. Whoever gets in can run code, so every doubt leads to a refusal."""

import asyncio
import hmac
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from dibs import __version__, accounts
from dibs.control.loop.runner import ControlLoop
from dibs.control.people import signup, users
from dibs.control.people.job_tokens import JOB_TOKEN_PREFIX, CallingJob, job_of
from dibs.control.people.tokens import BrowserSession, digest_of
from dibs.control.services.people import account_watch
from dibs.model.errors import Forbidden, Invalid, TooManyTries, Unauthenticated, Unavailable
from dibs.model.people import OWNER_ID, Level, Token, User, read_signup_groups
from dibs.model.text import quote
from dibs.model.worker_protocol import PROTOCOL, PROTOCOL_HEADER, TOKEN_HEADER
from dibs.model.workers import TOKEN_PREFIX, worker_id_in

log = logging.getLogger(__name__)

_SESSION_COOKIE = "dibs_session"
_OTHER_PAGES = ("cross-site", "same-site")
_HOW_TO_SIGN_IN = "run `dibs login URL`, or set DIBS_TOKEN"
# This text has no double quotes, which JSON would escape, so it can be pasted from curl's output.
_HOW_TO_SEND_A_TOKEN = (
    "`dibs token create` makes one, to send as Authorization: Bearer. "
    "For curl: `curl --oauth2-bearer $(dibs token create) URL`. "
    "For SimpleTuner's client: `export SIMPLETUNER_API_KEY=$(dibs token create)`. "
    f"For dibs: {_HOW_TO_SIGN_IN}"
)
# A browser reaches a Unix socket only through a proxy, so its headers also mean forwarding.
_FORWARDING_HEADER = re.compile(
    r"forwarded|via|x-forwarded.*|x-real-ip|.*(client|connecting)-ip|origin|sec-fetch-site"
)

TICKET_PREFIX = "dibs-ticket-"
TICKET_SECONDS = 120
_MOST_TICKETS_PER_USER = 20
_FREE_GUESSES = 5
_STEP_SECONDS, _LONGEST_STEP_SECONDS = 0.05, 1.0
_LONGEST_WAIT_SECONDS = 5.0
_FORGIVEN_AFTER_SECONDS = 60.0
_MOST_SOURCES = 10_000


class Peer(Struct, frozen=True):
    """The other end of a connection, as the kernel knows it."""

    uid: int | None
    over_tcp: bool
    address: str | None = None

    @property
    def source(self) -> str:
        return f"account {self.uid}" if self.uid is not None else f"address {self.address}"


class Credentials(Struct, frozen=True):
    """What a request offers as proof of who sent it: its connection and its headers."""

    peer: Peer
    headers: Mapping[str, str]  # names in lower case

    @property
    def has_session(self) -> bool:
        return any(session.csrf_token for session in _sessions_in(self.headers))


class Identity(Struct, frozen=True):
    """An authenticated user, with the token or the session that they used, if any."""

    user: User
    token: Token | None = None
    job: CallingJob | None = None  # if they came with its token


class Authenticator:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._owner_uid = os.geteuid()
        self._throttle = AuthThrottle()
        self.tickets = LoginTickets()

    @property
    def is_personal(self) -> bool:
        return not self._loop.state.directory.team_mode

    async def identify(self, credentials: Credentials) -> Identity:
        """Returns who is calling: by their token, or their session, or else their Unix account."""
        directory = self._loop.state.directory
        secret = _token_in(credentials.headers)
        if TOKEN_HEADER in credentials.headers or secret.startswith(TOKEN_PREFIX):
            raise Unauthenticated("a worker's token is only for `dibs worker`")
        if secret.startswith(JOB_TOKEN_PREFIX):
            return await self._by_job(credentials, secret)
        digest_for = self.tickets.spend if secret.startswith(TICKET_PREFIX) else digest_of
        token = directory.tokens.get(digest_for(secret)) if secret else None
        if token and not token.session_of:
            return Identity(self._holder_of(token), token)
        # A personal server ignores its owner's unknown token, which may be for another server.
        if secret and not (self.is_personal and credentials.peer.uid == self._owner_uid):
            await self._throttle.slow_down(credentials.peer.source)
            remedy = _HOW_TO_SEND_A_TOKEN if self.is_personal else "ask an admin for one"
            raise Unauthenticated(f"this server does not know that token; {remedy}")
        sessions = _sessions_in(credentials.headers)
        for session in sessions:
            if (token := directory.tokens.get(session.digest)) and token.session_of:
                return self._by_session(credentials, token)
        if credentials.has_session:
            await self._throttle.slow_down(credentials.peer.source)
            raise Unauthenticated("that session has ended; sign in again")
        if sessions:
            raise Unauthenticated(
                "a session's cookie is not enough; send the X-CSRF-Token that came with it"
            )
        return Identity(await self._by_account(credentials))

    def still_admits(self, credentials: Credentials, admitted: Identity) -> bool:
        """Whether a caller who was admitted earlier would be admitted now, with the same role."""
        try:
            state = self._loop.state
            if admitted.job:
                return job_of(state, _token_in(credentials.headers)) == admitted.job
            if admitted.token:
                token = state.directory.tokens.get(admitted.token.digest)
                return token is not None and self._holder_of(token).level is admitted.user.level
            user = _enabled(state.directory.user(admitted.user.id))
            return (user.level, user.unix_user) == (admitted.user.level, admitted.user.unix_user)
        except Unauthenticated:
            return False
        except Unavailable:  # nothing can have been revoked without the database
            return True

    async def identify_worker(self, credentials: Credentials) -> str:
        """Returns the id of the calling worker, or refuses its token or its protocol."""
        token = credentials.headers.get(TOKEN_HEADER, "")
        worker = self._loop.state.workers.get(worker_id_in(token) or "")
        if worker is None or not hmac.compare_digest(worker.digest, digest_of(token)):
            await self._throttle.slow_down(credentials.peer.source)
            raise Unauthenticated(
                "this server does not know that worker's token; `dibs node add` makes one"
            )
        if (theirs := credentials.headers.get(PROTOCOL_HEADER, "none")) != str(PROTOCOL):
            raise Invalid(
                f"this worker speaks protocol {quote(theirs)}, and the server, dibs {__version__}, "
                f"speaks {PROTOCOL}; install that release of dibs on the worker"
            )
        return worker.id

    def _holder_of(self, token: Token) -> User:
        """Returns a token's user, or refuses a revoked or expired token, or a disabled user."""
        state = self._loop.state
        if token.revoked_at is not None:
            raise Unauthenticated("that token was revoked; ask an admin for another")
        if token.expires_at is not None and token.expires_at <= state.clock.wall():
            what = "session" if token.session_of else "token"
            raise Unauthenticated(f"that {what} has expired; sign in with another token")
        if token.session_of:
            return self._holder_of(state.directory.tokens[token.session_of])
        return _enabled(state.directory.user(token.user_id))

    async def _by_job(self, credentials: Credentials, secret: str) -> Identity:
        """Returns a running job's owner, with no more than a researcher's role."""
        try:
            job = job_of(self._loop.state, secret)
        except Unauthenticated:
            await self._throttle.slow_down(credentials.peer.source)
            raise
        user = _enabled(self._loop.state.directory.user(job.user_id))
        if user.level.reaches(Level.LEAD):
            user = replace(user, level=Level.RESEARCHER)
        return Identity(user, job=job)

    def _by_session(self, credentials: Credentials, token: Token) -> Identity:
        user = self._holder_of(token)
        if credentials.headers.get("sec-fetch-site") in _OTHER_PAGES:
            raise Forbidden("a session is refused for requests that another web page made")
        return Identity(user, token)

    async def _by_account(self, credentials: Credentials) -> User:
        directory, peer = self._loop.state.directory, credentials.peer
        if peer.uid is None:
            raise Unauthenticated(f"this server needs a token; {_HOW_TO_SEND_A_TOKEN}")
        # A proxy in front of the socket connects as its own account, on anyone's behalf.
        if any(map(_FORWARDING_HEADER.fullmatch, credentials.headers)):
            raise Unauthenticated(f"a forwarded request needs a token; {_HOW_TO_SIGN_IN}")
        if peer.uid == self._owner_uid:
            return directory.owner
        if self.is_personal:
            raise Unauthenticated(
                f"this is a personal dibs server, open to the Unix account {directory.owner.name} "
                "and its tokens"
            )
        account = accounts.name_of(peer.uid)
        linked = await self._users_of(account, peer.uid) if account else []
        linked = [user for user in linked if not user.disabled] or linked[:1]
        if len(linked) != 1:
            count = "several users" if linked else "no user"
            raise Unauthenticated(
                f"the Unix account {account or peer.uid} is linked to {count}; ask an admin, "
                "or set DIBS_TOKEN"
            )
        return _enabled(linked[0])

    async def _users_of(self, account: str, uid: int) -> list[User]:
        """Returns the users who were linked to this very account, and not to an earlier one."""
        directory = self._loop.state.directory
        if not directory.linked_to(account):
            self._refuse_lost_link(account)
            if self._loop.state.settings.signup_groups:
                await self._sign_up(account, uid)
        linked = self._loop.state.directory.linked_to(account)
        if doubtful := [user for user in linked if not _holds(user, uid)]:
            await account_watch.review(self._loop, doubtful)
            if not (linked := self._loop.state.directory.linked_to(account)):
                self._refuse_lost_link(account)
            # A second source of accounts may have the name too.
            elif not (linked := [user for user in linked if _holds(user, uid)]):
                raise Unauthenticated(
                    f"two Unix accounts are called {quote(account)}; ask an admin"
                )
        return linked

    def _refuse_lost_link(self, account: str) -> None:
        directory = self._loop.state.directory
        former = directory.user(directory.unlinked.get(account, OWNER_ID))
        if former.lost_link and former.lost_link.account == account:
            cause, remedy = users.explain_lost_link(former)
            raise Unauthenticated(
                f"{cause}; {remedy}, and otherwise `dibs user add NAME --unix-user {account}`"
            )

    async def _sign_up(self, account: str, uid: int) -> None:
        named = read_signup_groups(self._loop.state.settings.signup_groups)
        # In a thread, since the look-up may ask a directory server.
        groups = await asyncio.to_thread(signup.groups_of, account, uid, named)
        signup.check(self._loop.state, account, groups)  # so that a refusal costs no turn
        await self._loop.do(lambda state: signup.sign_up(state, account, groups))


def session_cookie_name(csrf_token: str) -> str:
    """Returns the name of that session's cookie.

    A browser shares a host's cookies among all its ports, so under one name the servers there, and
    those forwarded there, would replace each other's.
    """
    return f"{_SESSION_COOKIE}_{digest_of(csrf_token)[:12]}"


def _holds(user: User, uid: int) -> bool:
    """Whether the account with this uid is beyond doubt the one that the user was linked to."""
    mark = user.account_mark
    return mark is not None and mark.uid == uid and not account_watch.is_in_doubt(user)


def _enabled(user: User) -> User:
    if user.disabled:
        raise Unauthenticated(f"the user {user.name} is disabled")
    return user


def _token_in(headers: Mapping[str, str]) -> str:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    return (bearer if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()


def _sessions_in(headers: Mapping[str, str]) -> list[BrowserSession]:
    """Returns each session cookie, of whatever server, paired with the request's CSRF token."""
    cookies = re.findall(rf"(?:^|;\s*){_SESSION_COOKIE}\w*=(\w+)", headers.get("cookie", ""))
    return [BrowserSession(cookie, headers.get("x-csrf-token", "")) for cookie in cookies]


class LoginTickets:
    """Tickets, kept only in memory, which carry a sign-in from a terminal to a browser.

    A ticket is part of a link, so it is good for one request and expires soon.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._issued: dict[str, tuple[Token, float]] = {}  # by digest; oldest first

    def issue(self, token: Token) -> str:
        own = [key for key, (held, _) in self._issued.items() if held.user_id == token.user_id]
        for key in own[: 1 - _MOST_TICKETS_PER_USER]:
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


class AuthThrottle:
    """Slows down whoever keeps sending unknown tokens. A valid token is never slowed down."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each source's number of wrong guesses, and when its last is answered. Oldest first.
        self._sources: dict[str, tuple[int, float]] = {}

    async def slow_down(self, source: str) -> None:
        await asyncio.sleep(self.delay_for(source))

    def delay_for(self, source: str) -> float:
        """Counts a wrong guess, and returns how long its answer must wait.

        A source's delays add up, so that guessing in parallel gains nothing.
        """
        now = self._clock()
        count, answered = self._sources.get(source, (0, now))
        if answered - now > _LONGEST_WAIT_SECONDS:
            raise TooManyTries("too many unknown tokens have come from you; wait a few seconds")
        count = 1 if now - answered > _FORGIVEN_AFTER_SECONDS else count + 1
        if count == _FREE_GUESSES + 1:
            log.warning("%s keeps sending unknown tokens; its answers are slowed down", source)
        step = min(max(0, count - _FREE_GUESSES) * _STEP_SECONDS, _LONGEST_STEP_SECONDS)
        self._sources.pop(source, None)
        self._sources[source] = count, max(answered, now) + step
        if len(self._sources) > _MOST_SOURCES:
            del self._sources[next(iter(self._sources))]
        return self._sources[source][1] - now
