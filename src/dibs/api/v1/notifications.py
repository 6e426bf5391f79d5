"""Notifications. A destination's URL comes in a body, and never goes out again."""

from datetime import datetime

from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.v1.people import Done
from dibs.api.views.jobs import moment
from dibs.control.people import users
from dibs.control.services import notifications
from dibs.control.services.notifications import DestinationForm
from dibs.model.notifications import Delivery, Destination, Topic
from dibs.model.people import Level

_DESTINATIONS = "/api/v1/notify/destinations"
_MESSAGES = "/api/v1/notify/messages"
_ALLOWED = "/api/v1/notify/allowed"

routes = Routes("notifications")


class DestinationView(Struct):
    """Where messages go. `destination` names the service and host; `error` is the last try's."""

    id: int | None
    user: str
    destination: str
    on: tuple[Topic, ...]
    error: str | None


class Destinations(Struct):
    destinations: list[DestinationView]


class TrialForm(Struct, forbid_unknown_fields=True):
    """Where to send a test message. With neither field, to all of the caller's destinations."""

    url: str | None = None
    destination_id: int | None = None


class Trial(Struct):
    id: int | None
    destination: str
    sent: bool
    error: str | None


class Trials(Struct):
    results: list[Trial]


class MessageView(Struct, kw_only=True):
    id: int
    user: str
    destination: str
    title: str
    status: Delivery
    tries: int
    error: str | None
    created_at: datetime
    tried_at: datetime | None


class Messages(Struct):
    messages: list[MessageView]


class MessageCount(Struct, omit_defaults=True):
    count: int
    others_left: int = 0


class AllowlistForm(Struct, forbid_unknown_fields=True):
    pattern: str


class AllowlistEntryView(Struct):
    id: int
    pattern: str


class Allowlist(Struct):
    allowed: list[AllowlistEntryView]


@routes.get(_DESTINATIONS, "The caller's standing destinations")
async def list_destinations(
    request: Call, user: FromQuery[str | None] = None, everyone: FromQuery[bool] = False
) -> Destinations:
    found = request.ask(notifications.destinations, user, everyone)
    return Destinations([_view(request, each) for each in found])


@routes.post(_DESTINATIONS, "Add a standing destination")
async def add_destination(request: Call, data: DestinationForm) -> DestinationView:
    return _view(request, await request.service.notifications.add(request.user, data))


@routes.delete(_DESTINATIONS + "/{destination_id:int}", "Remove a destination")
async def remove_destination(request: Call, destination_id: FromPath[int]) -> Done:
    await request.do(notifications.remove, destination_id)
    return Done()


@routes.action("/api/v1/notify/test", "Send a test message now")
async def send_test(request: Call, data: TrialForm) -> Trials:
    tried = await request.service.notifications.test(request.user, data.url, data.destination_id)
    return Trials([Trial(to.id, r.shown or to.shown, r.cause is None, r.cause) for to, r in tried])


@routes.get(_MESSAGES, "Messages that wait, were sent or were given up")
async def list_messages(
    request: Call,
    status: FromQuery[Delivery | None] = None,
    user: FromQuery[str | None] = None,
    everyone: FromQuery[bool] = False,
) -> Messages:
    names = _names(request)
    views = [
        MessageView(
            id=message.id,
            user=names[message.to.user_id],
            destination=message.to.shown,
            title=message.notice.title,
            status=message.status,
            tries=message.tries,
            error=message.error,
            created_at=moment(message.created_at),
            tried_at=moment(message.tried_at) if message.tried_at else None,
        )
        for message in request.ask(notifications.messages, user, everyone)
        if status in (None, message.status)
    ]
    return Messages(views)


@routes.action(_MESSAGES + "/retry", "Try the undelivered messages now")
async def retry_messages(
    request: Call, user: FromQuery[str | None] = None, everyone: FromQuery[bool] = False
) -> MessageCount:
    count = await request.do(notifications.retry, user, everyone)
    return MessageCount(count, request.ask(notifications.others_undelivered, user, everyone))


@routes.delete(_MESSAGES, "Drop undelivered messages")
async def clear_messages(
    request: Call, user: FromQuery[str | None] = None, everyone: FromQuery[bool] = False
) -> MessageCount:
    count = await request.do(notifications.clear, user, everyone)
    return MessageCount(count, request.ask(notifications.others_undelivered, user, everyone))


@routes.get(_ALLOWED, "Where the messages of those who are not admins may go")
async def list_allowed(request: Call) -> Allowlist:
    entries = request.ask(notifications.allowlist)
    return Allowlist([AllowlistEntryView(entry.id, str(entry)) for entry in entries])


@routes.post(_ALLOWED, "Add to the allow-list", Level.ADMIN)
async def allow(request: Call, data: AllowlistForm) -> AllowlistEntryView:
    entry = await request.service.notifications.allow(request.user, data.pattern)
    return AllowlistEntryView(entry.id, str(entry))


@routes.delete(_ALLOWED + "/{entry_id:int}", "Remove an allowed pattern", Level.ADMIN)
async def disallow(request: Call, entry_id: FromPath[int]) -> Done:
    await request.do(notifications.disallow, entry_id)
    return Done()


def _names(request: Call) -> dict[int, str]:
    return {user.id: user.name for user in request.ask(users.list_users)}


def _view(request: Call, each: Destination) -> DestinationView:
    name, trouble = _names(request)[each.user_id], request.ask(notifications.trouble_with, each)
    return DestinationView(each.id, name, each.shown, each.topics, trouble)
