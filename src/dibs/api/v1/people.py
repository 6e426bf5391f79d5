"""Users, teams, tokens and sessions."""

from datetime import datetime

from litestar import Response
from litestar.datastructures import Cookie
from litestar.params import FromPath, FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.joining import login_command
from dibs.api.routes import Routes
from dibs.api.views.jobs import moment, moment_if
from dibs.control.people import tokens
from dibs.control.people import users as people
from dibs.control.people.imports import ImportForm, ImportReport
from dibs.control.people.users import NewUser, TeamSummary, UserChange
from dibs.control.services.people.authentication import session_cookie_name
from dibs.model.people import OWNER_ID, PRIORITY_OF, Level, LostLink, Token, User
from dibs.model.units import unit_warnings

_USERS, _TEAMS, _TOKENS = "/api/v1/users", "/api/v1/teams", "/api/v1/tokens"
_SESSION = "/api/v1/session"

routes = Routes("people")


class UserView(Struct, kw_only=True):
    """A user. `owner` marks the Unix account that runs the server.

    `lost_link` has the Unix account from which the server unlinked them, and what became of it.
    """

    id: int
    name: str
    role: Level
    priority: int
    team: str | None
    unix_user: str | None
    lost_link: LostLink | None
    disabled: bool
    owner: bool
    created_at: datetime | None


class SessionOpened(UserView, kw_only=True):
    """A new session. Each request sends `csrf_token`, which is shown this once, as X-CSRF-Token."""

    csrf_token: str


class UserChanged(UserView, kw_only=True):
    warnings: list[str]


class UserAdded(UserChanged, kw_only=True):
    """A new user. `token` is shown this once; `login_command` is null if no other host connects."""

    token: str
    login_command: str | None


class Users(Struct):
    users: list[UserView]


class TeamQueue(Struct, forbid_unknown_fields=True):
    """A team's queue, for its members' jobs that name none."""

    queue: str | None = None


class NewTeam(Struct, forbid_unknown_fields=True):
    name: str
    queue: str | None = None


class TeamView(TeamSummary):
    """A team. Its jobs go to `effective_queue`: `queue`, or the queue of its name, or `default`."""


class Teams(Struct):
    teams: list[TeamView]


class NewToken(Struct, forbid_unknown_fields=True):
    """A request for a token. Only an admin may name a `user` other than the caller."""

    user: str | None = None
    name: str | None = None
    expires_in: int | float | str | None = None


class TokenView(Struct, kw_only=True):
    id: int
    user: str
    name: str | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class TokenMade(TokenView, kw_only=True):
    """A new token, shown this once. `login_command` is null if no other machine can use it."""

    token: str
    login_command: str | None
    warnings: list[str]


class Tokens(Struct):
    tokens: list[TokenView]


class Done(Struct):
    success: bool = True


@routes.get("/api/v1/me", "Who the server takes the caller for")
async def who_am_i(request: Call) -> UserView:
    return user_view(request.user)


@routes.post(_SESSION, "Trade a token for a browser's cookie")
async def open_session(request: Call) -> Response[SessionOpened]:
    session = await request.do(tokens.open_session, request.auth.token)
    opened = SessionOpened(**structs.asdict(user_view(request.user)), csrf_token=session.csrf_token)
    cookie = _cookie(request, session.csrf_token, session.cookie, tokens.SESSION_SECONDS)
    return Response(opened, cookies=[cookie, *_former_cookie(request)])


@routes.delete(_SESSION, "End the browser's session")
async def close_session(request: Call) -> Response[Done]:
    await request.do(tokens.close_session, request.auth.token)
    return Response(Done(), cookies=_former_cookie(request))


@routes.get(_USERS, "Every user", Level.LEAD)
async def list_users(request: Call) -> Users:
    return Users([user_view(user) for user in request.ask(people.list_users)])


@routes.post(_USERS, "Add a user; the first turns team mode on", Level.ADMIN)
async def add_user(request: Call, data: NewUser) -> UserAdded:
    key = await request.repeat_key()
    user, secret, warnings = await request.service.people.add(request.user, data, key)
    view, login = structs.asdict(user_view(user)), login_command(request.server_info)
    return UserAdded(**view, warnings=warnings, token=secret, login_command=login)


@routes.action("/api/v1/user-imports", "Add or change a CSV's users: all, or none", Level.ADMIN)
async def import_users(request: Call, data: ImportForm) -> ImportReport:
    return await request.service.people.import_users(request.user, data)


@routes.patch(_USERS + "/{name:str}", "Change, disable or enable a user", Level.ADMIN)
async def change_user(request: Call, name: FromPath[str], data: UserChange) -> UserChanged:
    user, warnings = await request.do(people.change_user, name, data)
    return UserChanged(**structs.asdict(user_view(user)), warnings=warnings)


@routes.get(_TEAMS, "Every team", Level.LEAD)
async def list_teams(request: Call) -> Teams:
    return Teams([_team(each) for each in request.ask(people.list_teams)])


@routes.post(_TEAMS, "Add a team", Level.ADMIN)
async def add_team(request: Call, data: NewTeam) -> TeamView:
    return _team(await request.do(people.add_team, data.name, data.queue))


@routes.put(_TEAMS + "/{name:str}", "Set a team's queue, adding the team if need be", Level.ADMIN)
async def set_team(request: Call, name: FromPath[str], data: TeamQueue) -> TeamView:
    return _team(await request.do(people.set_team, name, data.queue))


@routes.delete(_TEAMS + "/{name:str}", "Delete an empty team", Level.ADMIN)
async def delete_team(request: Call, name: FromPath[str]) -> Done:
    await request.do(people.delete_team, name)
    return Done()


@routes.get(_TOKENS, "The caller's tokens; for an admin, everyone's")
async def list_tokens(request: Call, user: FromQuery[str | None] = None) -> Tokens:
    return Tokens([_token(*each) for each in request.ask(tokens.list_tokens, user)])


@routes.post(_TOKENS, "Make a token")
async def create_token(request: Call, data: NewToken | None = None) -> TokenMade:
    form = data or NewToken()
    token, user, secret = await request.do(
        tokens.create, form.user, form.name, form.expires_in, await request.repeat_key()
    )
    login = login_command(request.server_info)
    warnings = unit_warnings("the token's life", form.expires_in)
    return TokenMade(
        **structs.asdict(_token(token, user)), token=secret, login_command=login, warnings=warnings
    )


@routes.delete(_TOKENS + "/{token_id:int}", "Revoke a token")
async def revoke_token(request: Call, token_id: FromPath[int]) -> TokenView:
    return _token(*await request.do(tokens.revoke, token_id))


def _former_cookie(call: Call) -> list[Cookie]:
    """Returns what removes the cookie of the session that the page has had until now, if any."""
    csrf_token = call.headers.get("x-csrf-token")
    return [_cookie(call, csrf_token, "", 0)] if csrf_token else []


def _cookie(call: Call, csrf_token: str, secret: str, seconds: int) -> Cookie:
    secure = "https" in (call.scope["scheme"], call.headers.get("x-forwarded-proto"))
    return Cookie(
        session_cookie_name(csrf_token),
        value=secret,
        max_age=seconds,
        httponly=True,
        secure=secure,
        samesite="strict",
    )


def user_view(user: User) -> UserView:
    return UserView(
        id=user.id,
        name=user.name,
        role=user.level,
        priority=PRIORITY_OF[user.level],
        team=user.team,
        unix_user=user.unix_user,
        lost_link=user.lost_link,
        disabled=user.disabled,
        owner=user.id == OWNER_ID,
        created_at=moment_if(user.created_at),
    )


def _team(team: TeamSummary) -> TeamView:
    return TeamView(*structs.astuple(team))


def _token(token: Token, user: User) -> TokenView:
    return TokenView(
        id=token.id,
        user=user.name,
        name=token.label,
        created_at=moment(token.created_at),
        expires_at=moment_if(token.expires_at),
        revoked_at=moment_if(token.revoked_at),
    )
