"""The use cases of notifications: destinations, tests, the outbox and the allow-list."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.people.trust_checks import user_meant
from dibs.control.permissions import require_role, require_submitter
from dibs.control.services.outbox_sender import OutboxSender, allowed_for
from dibs.control.state.live import State
from dibs.control.state.outbox import lane_of
from dibs.control.state.view import StateView
from dibs.model.errors import Forbidden, Invalid, NotFound, TooLarge, WrongState
from dibs.model.notifications import (
    SILENT,
    AllowlistEntry,
    Delivery,
    Destination,
    Message,
    Topic,
    check_job_urls,
    check_url,
    scheme_of,
)
from dibs.model.options import naming
from dibs.model.people import Level, User
from dibs.model.submission import JobOptions
from dibs.model.text import did_you_mean, quote
from dibs.notify.allowlist import read_allowlist_entry
from dibs.notify.helper_client import HelperClient
from dibs.notify.messages import CheckEntry, MessageBody, Result, Send, Verdict

_MOST_DESTINATIONS = 10
_MOST_ALLOWLIST_ENTRIES = 200
_MOST_URLS_PER_BATCH = 100


class DestinationForm(Struct, forbid_unknown_fields=True):
    url: str
    on: list[str] | None = None
    user: str | None = None


class NotificationService:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop, self._helper = loop, HelperClient()
        self._sender = OutboxSender(loop, self._helper)
        # Each request to the helper is a process, so a user gets one check and one test at a time.
        self._checking: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._testing: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check_options(self, owner: User, options: Iterable[JobOptions]) -> None:
        """Refuses a submission whose messages could never be sent."""
        with naming("notify"):
            urls = {url for each in options if each.notify for url in check_job_urls(each.notify)}
            if len(urls) > _MOST_URLS_PER_BATCH:
                raise TooLarge(f"a batch may name {_MOST_URLS_PER_BATCH} destinations to notify")
            for url in urls - {SILENT}:
                await self._checked(Destination(url=url, shown=scheme_of(url), user_id=owner.id))

    async def add(self, caller: User, form: DestinationForm) -> Destination:
        user = user_meant(self._loop.state, caller, form.user, "notifications")
        require_submitter(caller, self._loop.state.settings)
        url, topics = check_url(form.url), _topics(form.on)
        wanted = Destination(
            url=url, shown="", user_id=user.id, topics=topics, vouched=user.id != caller.id
        )
        checked = await self._checked(wanted)
        return await self._loop.do(lambda state: _add(state, caller, checked))

    async def test(
        self, caller: User, url: str | None, destination_id: int | None
    ) -> list[tuple[Destination, Result]]:
        """Sends a test past the outbox: to the URL, to one destination, or to all the caller's."""
        state = self._loop.state
        require_submitter(caller, state.settings)
        if url is not None and destination_id is not None:
            raise Invalid("give a URL or the id of a destination, not both")
        if url is not None:
            url = check_url(url)
            chosen = [Destination(url=url, shown=scheme_of(url), user_id=caller.id)]
        elif destination_id is not None:
            chosen = [_find(state, caller, destination_id)]
        elif not (chosen := destinations(state, caller, None, False)):
            raise NotFound("you have no destination to test; give a URL, or `dibs notify add` one")
        body = MessageBody(None, "A test from dibs", f"{caller.name} asked for it. It works.")
        requests = [Send(each.url, allowed_for(state, each), body) for each in chosen]
        async with self._testing[caller.id]:
            results = await asyncio.gather(*map(self._helper.run, requests))
        return list(zip(chosen, results, strict=True))

    async def allow(self, caller: User, pattern: str) -> AllowlistEntry:
        entry = read_allowlist_entry(pattern)
        await self._ask(caller.id, CheckEntry(entry))
        return await self._loop.do(lambda state: _allow(state, caller, entry))

    async def _checked(self, destination: Destination) -> Destination:
        """Returns the destination with its display name, or refuses if it could not be sent to."""
        request = Send(destination.url, allowed_for(self._loop.state, destination), None)
        result = await self._ask(destination.user_id, request)
        return replace(destination, shown=result.shown or destination.shown)

    async def _ask(self, user_id: int, request: Send | CheckEntry) -> Result:
        async with self._checking[user_id]:
            result = await self._helper.run(request)
        if result.verdict is not Verdict.DONE:
            raise (Forbidden if result.verdict is Verdict.FORBIDDEN else Invalid)(result.cause)
        return result


def destinations(
    state: StateView, caller: User, name: str | None, everyone: bool
) -> list[Destination]:
    whose = _whose(state, caller, name, everyone)
    chosen = (d for d in state.outbox.destinations.values() if whose in (None, d.user_id))
    return sorted(chosen, key=lambda destination: destination.id or 0)


def trouble_with(state: StateView, _: User, destination: Destination) -> str | None:
    """Returns why the last try to send to the destination failed, if it did."""
    own = state.outbox.of(destination.user_id)
    tried = (message for message in own if message.to.id == destination.id and message.tries)
    latest = max(tried, key=lambda message: message.tried_at or 0.0, default=None)
    return latest.error if latest else None


def remove(state: State, caller: User, destination_id: int) -> None:
    """Removes a destination, with its undelivered messages."""
    destination = _find(state, caller, destination_id)
    state.outbox.destinations.remove(destination_id)
    for message in _undelivered(state, destination.user_id):
        if message.to.id == destination_id:
            state.outbox.remove(message)
    _audit(state, caller, "remove", destination)


def messages(state: StateView, caller: User, name: str | None, everyone: bool) -> list[Message]:
    return state.outbox.of(_whose(state, caller, name, everyone))


def retry(state: State, caller: User, name: str | None, everyone: bool) -> int:
    """Has undelivered messages tried now; those given up start afresh. Returns how many."""
    now, chosen = state.now(), _undelivered(state, _whose(state, caller, name, everyone))
    for message in chosen:
        if message.status is Delivery.FAILED:
            message = replace(message, status=Delivery.WAITING, since=now, tries=0, refusals=0)
        state.outbox.put(replace(message, due=now))
    return len(chosen)


def clear(state: State, caller: User, name: str | None, everyone: bool) -> int:
    """Drops undelivered messages. Returns how many."""
    chosen = _undelivered(state, _whose(state, caller, name, everyone))
    for message in chosen:
        state.outbox.remove(message)
    if chosen:
        whose = "everyone" if everyone else name or caller.name
        state.audit(caller, "notify.clear", whose, f"{len(chosen)} undelivered")
    return len(chosen)


def others_undelivered(state: StateView, caller: User, name: str | None, everyone: bool) -> int:
    """Counts other people's undelivered messages, for an admin who did not say whose."""
    if name or everyone or caller.level is not Level.ADMIN:
        return 0
    return sum(message.to.user_id != caller.id for message in _undelivered(state, None))


def allowlist(state: StateView, _: User) -> list[AllowlistEntry]:
    return sorted(state.outbox.allowlist.values(), key=lambda entry: entry.id)


def disallow(state: State, caller: User, entry_id: int) -> None:
    if (entry := state.outbox.allowlist.get(str(entry_id))) is None:
        raise NotFound(f"there is no entry {entry_id}; `dibs notify allowed` shows them")
    state.outbox.allowlist.remove(entry_id)
    state.audit(caller, "notify.disallow", str(entry))


def _allow(state: State, caller: User, entry: AllowlistEntry) -> AllowlistEntry:
    known = state.outbox.allowlist
    if same := next((each for each in known.values() if replace(each, id=0) == entry), None):
        return same
    if len(known) >= _MOST_ALLOWLIST_ENTRIES:
        raise WrongState(f"the allow-list has its limit of {_MOST_ALLOWLIST_ENTRIES} entries")
    state.audit(caller, "notify.allow", str(entry))
    entry = replace(entry, id=state.next_id("allowance"))
    return known.put(entry.id, entry)


def _add(state: State, caller: User, destination: Destination) -> Destination:
    """Stores a destination. Adding a URL that the user has already changes its topics."""
    saved = state.outbox.destinations
    own = {lane_of(d): d.id for d in saved.values() if d.user_id == destination.user_id}
    if lane_of(destination) not in own and len(own) >= _MOST_DESTINATIONS:
        raise WrongState(f"a user may have {_MOST_DESTINATIONS} destinations; remove one first")
    destination_id = own.get(lane_of(destination)) or state.next_id("destination")
    destination = saved.put(destination_id, replace(destination, id=destination_id))
    _audit(state, caller, "add", destination)
    return destination


def _audit(state: State, caller: User, verb: str, destination: Destination) -> None:
    detail = f"{destination.shown}, of {state.directory.user(destination.user_id).name}"
    state.audit(caller, f"notify.{verb}", f"destination {destination.id}", detail)


def _undelivered(state: StateView, user_id: int | None) -> list[Message]:
    return [m for m in reversed(state.outbox.of(user_id)) if m.status is not Delivery.SENT]


def _find(state: StateView, caller: User, destination_id: int) -> Destination:
    if (destination := state.outbox.destinations.get(str(destination_id))) is None:
        raise NotFound(f"there is no destination {destination_id}; `dibs notify list` shows them")
    user_meant(state, caller, state.directory.user(destination.user_id).name, "notifications")
    return destination


def _whose(state: StateView, caller: User, name: str | None, everyone: bool) -> int | None:
    """Returns the id of the user whose notifications are meant, or None for everyone's."""
    if not everyone:
        return user_meant(state, caller, name, "notifications").id
    require_role(caller, Level.ADMIN, "handling everyone's notifications")
    return None


def _topics(given: Sequence[str] | None) -> tuple[Topic, ...]:
    words = {word.strip().lower() for entry in given or Topic for word in entry.split(",")}
    for word in words - set(Topic):
        hint = did_you_mean(word, Topic) or f"; choose from {', '.join(Topic)}"
        raise Invalid(f"on: there is no topic {quote(word.partition('://')[0])}{hint}")
    return tuple(topic for topic in Topic if topic in words)
