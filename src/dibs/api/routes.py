"""Declaring routes: who may call each, and what the OpenAPI document says of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from litestar import Request, Response
from litestar.connection import ASGIConnection
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import spec

from dibs.api.errors import refuse_unknown
from dibs.control.permissions import require_role
from dibs.model.people import Level, User

_TEXT = spec.Schema(type=spec.OpenAPIType.STRING)
_PROBLEM = spec.Schema(
    type=spec.OpenAPIType.OBJECT,
    properties={"detail": _TEXT, "code": _TEXT},
    required=["detail", "code"],
)

COMPONENTS = spec.Components(
    security_schemes={
        "bearer": spec.SecurityScheme(type="http", scheme="bearer"),
        "apiKey": spec.SecurityScheme(type="apiKey", name="X-API-Key", security_scheme_in="header"),
    }
)


@dataclass
class _Operation(spec.Operation):
    """An operation of the OpenAPI document, with errors as dibs really sends them."""

    def __post_init__(self) -> None:
        responses = dict(self.responses or {})
        responses.pop("400", None)  # Litestar's own shape, which dibs never sends
        responses["default"] = spec.OpenAPIResponse(
            description="An error: 400, 401, 403, 404, 409, 413, 422, 429 or 503.",
            content={"application/json": spec.OpenAPIMediaType(schema=_PROBLEM)},
        )
        self.responses = responses


class Routes:
    """A module's routes. `get`, `post` and the like are the decorators that declare them."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self.handlers: list[HTTPRouteHandler] = []
        self.get = partial(self._declare, "GET")
        self.put = partial(self._declare, "PUT")
        self.patch = partial(self._declare, "PATCH")
        self.post = partial(self._declare, "POST")
        self.action = partial(self.post, status_code=200)  # a POST that creates nothing
        self.delete = partial(self._declare, "DELETE", status_code=200)

    def _declare(
        self,
        method: Any,
        path: str | list[str],
        summary: str | None,
        role: Level | None = Level.VIEWER,
        **options: Any,
    ) -> Callable[[Callable[..., Any]], HTTPRouteHandler]:
        """Returns a route's decorator. `role` is the least that may call; None needs no token."""
        handler = HTTPRouteHandler(path, http_method=method, summary=summary, **options)
        handler.tags, handler.operation_class = [self._tag], _Operation
        _guard(handler, role)
        self.handlers.append(handler)
        return handler

    def alias(
        self, path: str, handler: HTTPRouteHandler, role: Level = Level.VIEWER, summary: str = ""
    ) -> None:
        """Serves a handler at another path too, where success is always 200."""
        (method,) = handler.http_methods
        self._declare(method, path, summary or handler.summary, role, status_code=200)(handler.fn)


def options_handler(handlers: Sequence[HTTPRouteHandler]) -> HTTPRouteHandler:
    """Returns one handler of OPTIONS for all of their paths, which is to be registered first.

    Litestar would otherwise make one for each path, which takes a MiB and slows each start.
    """
    paths = list(dict.fromkeys(path for handler in handlers for path in handler.paths))

    @HTTPRouteHandler(paths, http_method="OPTIONS", status_code=204, include_in_schema=False)
    async def options(request: Request[Any, Any, Any]) -> Response[None]:
        template = request.scope["path_template"]
        methods = next(each.methods for each in request.app.routes if each.path_format == template)
        return Response(None, headers={"Allow": ", ".join(sorted(methods))})

    return options


def _guard(handler: HTTPRouteHandler, least_role: Level | None) -> None:
    """Adds the role's guard, which runs before the body is read, so a wrong role learns nothing."""
    handler.security = [{"bearer": []}, {"apiKey": []}] if least_role else None
    is_native = any(path.startswith("/api/v1/") for path in handler.paths)
    # Only native routes refuse unknown parameters: SimpleTuner's clients send some.
    handler.guards = [refuse_unknown] if is_native else []
    if least_role and least_role is not Level.VIEWER:

        async def guard(connection: ASGIConnection[Any, User, Any, Any], _: object) -> None:
            require_role(connection.user, least_role)

        handler.guards, handler.opt["least_role"] = [guard, *handler.guards], least_role
        handler.description = f"{handler.description or ''} From the role {least_role} up.".strip()
