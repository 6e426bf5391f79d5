"""Builds the ASGI app from every module's routes."""

from typing import Any

from litestar import Litestar, get
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.types import ASGIApp

from dibs import __version__
from dibs.api import compat, dashboard, monitoring, v1
from dibs.api.auth_middleware import AuthMiddleware
from dibs.api.call import Call, Routes
from dibs.api.errors import refuse_unknown, to_response
from dibs.api.fast_submit import FastSubmit
from dibs.api.joining import ServerInfo
from dibs.api.openapi import COMPONENTS, Operation
from dibs.control.permissions import require_role
from dibs.control.services.authentication import Authenticator
from dibs.control.services.facade import Service
from dibs.model.people import Level, User


@get("/api/v1/openapi.json", summary="This document", tags=["service"])
async def openapi(request: Call) -> dict[str, object]:
    return request.app.openapi_schema.to_schema()


def _guarded(handler: HTTPRouteHandler, least_role: Level | None) -> HTTPRouteHandler:
    """Adds the role's guard, which runs before the body is read, so a wrong role learns nothing."""
    handler.operation_class = Operation
    handler.security = [{"bearer": []}, {"apiKey": []}] if least_role else None
    is_native = any(path.startswith("/api/v1/") for path in handler.paths)
    # Only native routes refuse unknown parameters: SimpleTuner's clients send some.
    handler.guards = [refuse_unknown] if is_native else []
    if least_role and least_role is not Level.VIEWER:

        async def guard(connection: ASGIConnection[Any, User, Any, Any], _: object) -> None:
            require_role(connection.user, least_role)

        handler.guards, handler.opt["least_role"] = [guard, *handler.guards], least_role
        handler.description = f"{handler.description or ''} From the role {least_role} up.".strip()
    return handler


def create_app(service: Service, authenticator: Authenticator, info: ServerInfo) -> ASGIApp:
    handlers = []
    own: Routes = {Level.VIEWER: [openapi]}
    for routes in (own, monitoring.ROUTES, *v1.ROUTES, *dashboard.ROUTES, *compat.ROUTES):
        for least_role, some in routes.items():
            handlers += [_guarded(handler, least_role) for handler in some]
    app = Litestar(
        handlers,
        state=State({"service": service, "authenticator": authenticator, "info": info}),
        request_class=Call,
        request_max_body_size=None,  # `AuthMiddleware` enforces the limits
        exception_handlers={Exception: to_response},
        logging_config=None,
        debug=False,
        openapi_config=OpenAPIConfig(
            title="dibs",
            version=__version__,
            description="A job queue for people who share GPUs.",
            components=COMPONENTS,
            render_plugins=[JsonRenderPlugin()],
        ),
    )
    return AuthMiddleware(FastSubmit(app), service, authenticator, info.home)
