"""Refuses a query parameter that a route does not read, where Litestar would ignore it."""

from typing import Any

from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler

from dibs.model.errors import Invalid
from dibs.model.text import did_you_mean, quote

_NOT_FROM_THE_QUERY = {"request", "data"}


async def refuse_unknown(call: ASGIConnection[Any, Any, Any, Any], route: BaseRouteHandler) -> None:
    """A mistyped filter would match everything, and a misplaced `dry_run` would be for real."""
    if not call.scope["query_string"]:
        return
    known = route.parsed_fn_signature.parameters.keys() - _NOT_FROM_THE_QUERY - {*call.path_params}
    for name in call.query_params:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it takes {', '.join(sorted(known)) or 'none'}"
            raise Invalid(f"this route has no query parameter {quote(name)}{hint}")
