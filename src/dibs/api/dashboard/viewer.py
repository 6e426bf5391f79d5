"""The dashboard's viewer, its sign-in tickets, and the stream that announces changes."""

import time
from collections.abc import AsyncIterator

from litestar.response import Stream
from litestar.routes import HTTPRoute
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.dashboard.common import PREFIX, TAG
from dibs.api.routes import Routes
from dibs.api.v1.people import UserView, user_view
from dibs.control.people import tokens
from dibs.control.people.team_queues import queue_of_user
from dibs.control.permissions import visibility_scope
from dibs.control.services.dashboard import allowed_actions, cluster, offers
from dibs.control.services.people.authentication import TICKET_SECONDS
from dibs.model.resources import Target

_HEARTBEAT_SECONDS = 5.0

routes = Routes(TAG)


class Viewer(Struct, kw_only=True):
    """The caller. `routes` are the leads' and admins' routes that the caller's role opens."""

    me: UserView
    by_session: bool
    team_mode: bool
    routes: list[str]
    may_submit: bool
    sees_all_jobs: bool
    to_approve: int
    queues: list[str]
    queue_colours: dict[str, int]
    open_queues: list[str]  # those that would take a job of theirs
    own_queue: str  # where a job of theirs goes if it names none
    targets: list[Target]
    may_change_queues: bool
    settings_to_change: dict[str, bool]  # each with whether it can be reset
    out_of_reach: list[str]  # the users for whom they may make no token
    token_id: int | None  # of the token that their session rests on


class LoginTicket(Struct):
    ticket: str
    expires_in: int = TICKET_SECONDS


@routes.get(PREFIX + "/viewer", "The caller, and what to offer them")
async def viewer(request: Call) -> Viewer:
    routes = [
        f"{method} {route.path_format}"
        for route in request.app.routes
        if isinstance(route, HTTPRoute)
        for handler in route.route_handlers
        if (least := handler.opt.get("least_role")) and request.user.level.reaches(least)
        for method in handler.http_methods
    ]
    return Viewer(
        me=user_view(request.user),
        by_session=bool(request.auth.token and request.auth.token.session_of),
        team_mode=request.ask(cluster.is_team),
        routes=routes,
        may_submit=request.ask(allowed_actions.may_submit),
        sees_all_jobs=visibility_scope(request.user, request.queries.settings) is None,
        to_approve=request.ask(allowed_actions.count_to_approve),
        queues=request.ask(cluster.leaf_queues),
        queue_colours=request.ask(cluster.queue_colours),
        open_queues=request.ask(offers.open_queues),
        own_queue=request.ask(queue_of_user),
        targets=request.ask(offers.targets),
        may_change_queues=request.ask(offers.may_change_queues),
        settings_to_change=request.ask(offers.settings_to_change),
        out_of_reach=request.ask(offers.out_of_reach),
        token_id=request.ask(tokens.id_behind, request.auth.token),
    )


@routes.post(PREFIX + "/tickets", "Make a ticket that signs a browser in")
async def make_ticket(request: Call) -> LoginTicket:
    token = await request.do(tokens.token_for_browser, request.auth.token)
    return LoginTicket(request.authenticator.tickets.issue(token))


@routes.get(
    PREFIX + "/changes",
    "Server-sent events: the server's time, at once and after each change",
    media_type="text/event-stream",
)
async def changes(request: Call) -> Stream:
    async def events() -> AsyncIterator[str]:
        async for _ in request.service.dashboard.changes(_HEARTBEAT_SECONDS):
            yield f"data: {time.time():.3f}\n\n"

    return Stream(events(), headers={"x-accel-buffering": "no"})
