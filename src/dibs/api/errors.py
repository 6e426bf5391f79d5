"""Turns every failure into a reply of the form `{"detail": STRING, "code": STRING}`."""

import logging
import re
from typing import Any

from litestar import Request, Response
from litestar.connection import ASGIConnection
from litestar.exceptions import HTTPException, SerializationException, ValidationException
from litestar.handlers import BaseRouteHandler
from msgspec import Struct, json

from dibs.model import errors
from dibs.model.text import did_you_mean, printable, quote

log = logging.getLogger(__name__)

_NOT_FROM_THE_QUERY = {"request", "data"}
_STATUS_OF: dict[type[errors.DibsError], int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Outdated: 409,
    errors.TooLarge: 413,
    errors.Malformed: 422,
    errors.TooManyTries: 429,
    errors.Unavailable: 503,
    errors.DatabaseAway: 503,
    errors.NoRoom: 503,
    errors.Standby: 503,
}


class Problem(Struct):
    """What went wrong, for a person (`detail`) and for a program (`code`)."""

    detail: str
    code: str


def status_of(error: errors.DibsError) -> int:
    return _STATUS_OF.get(type(error), 400)


def headers_for(status: int) -> dict[str, str]:
    waits = {429: {"retry-after": "5"}, 503: {"retry-after": "1"}}
    return {401: {"www-authenticate": "Bearer"}, **waits}.get(status, {})


def to_response(request: Request[Any, Any, Any], error: Exception) -> Response[Problem]:
    cause = error.__cause__
    is_unreadable = isinstance(error, SerializationException | UnicodeError)
    if isinstance(error, ValidationException):
        error = errors.Malformed(_describe(request, error))
    elif is_unreadable or isinstance(cause, SerializationException):
        error = errors.Malformed(f"the body is not valid JSON: {cause or error}")
    if isinstance(error, errors.DibsError):
        status, problem = status_of(error), Problem(str(error), error.code)
    elif isinstance(error, HTTPException) and error.status_code < 500:
        status = error.status_code
        route = f"{request.scope.get('method')} {quote(request.scope['path'])}"
        known = errors.NotFound if status == 404 else errors.Invalid
        detail = f"there is no route {route}" if status in (404, 405) else error.detail
        problem = Problem(detail, known.code)
    else:
        log.error("%s failed", printable(request.scope["path"]), exc_info=error)
        status, problem = 500, Problem("a fault in dibs; the server's log has more", "error")
    return Response(problem, status_code=status, headers=headers_for(status))


def _fields_of_body(request: Request[Any, Any, Any]) -> set[str]:
    """Returns the names of the fields that the route's body may have, at any depth."""
    body = request.route_handler.parsed_fn_signature.parameters.get("data")
    _, schemas = json.schema_components([body.annotation] if body else [])
    return {name for schema in schemas.values() for name in schema.get("properties", ())}


def _describe(request: Request[Any, Any, Any], error: ValidationException) -> str:
    found = [_describe_one(request, item) for item in error.extra or [] if isinstance(item, dict)]
    return "; ".join(found) or re.sub(r" for path .*", "", error.detail)


def _describe_one(request: Request[Any, Any, Any], item: dict[str, Any]) -> str:
    message, key = str(item.get("message")), str(item.get("key", "data"))
    if message == "'data'":
        return "the body is missing; send a JSON object"
    if unknown := re.search(r"unknown field `(.*)`", message, re.DOTALL):
        hint = did_you_mean(unknown[1], _fields_of_body(request) - {unknown[1]})
        message = f"there is no field {quote(unknown[1])}{hint}"
    return f"{'the body' if key == 'data' else printable(key)}: {printable(message)}"


async def refuse_unknown(call: ASGIConnection[Any, Any, Any, Any], route: BaseRouteHandler) -> None:
    """Refuses a query parameter that a route does not read, where Litestar would ignore it.

    Otherwise a mistyped filter would match everything, and a misplaced `dry_run` be for real.
    """
    if not call.scope["query_string"]:
        return
    known = route.parsed_fn_signature.parameters.keys() - _NOT_FROM_THE_QUERY - {*call.path_params}
    for name in call.query_params:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it takes {', '.join(sorted(known)) or 'none'}"
            raise errors.Invalid(f"this route has no query parameter {quote(name)}{hint}")
