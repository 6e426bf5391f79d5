"""Builds the ASGI app from every module's routes."""

from litestar import Litestar
from litestar.datastructures import State
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.types import ASGIApp

from dibs import __version__
from dibs.api import compat, dashboard, monitoring, v1
from dibs.api.auth_middleware import AuthMiddleware
from dibs.api.call import Call
from dibs.api.errors import to_response
from dibs.api.fast_submit import FastSubmit
from dibs.api.joining import ServerInfo
from dibs.api.routes import COMPONENTS, Routes, options_handler
from dibs.control.services.facade import Service
from dibs.control.services.people.authentication import Authenticator

routes = Routes("service")


@routes.get("/api/v1/openapi.json", "This document")
async def openapi(request: Call) -> dict[str, object]:
    return request.app.openapi_schema.to_schema()


def create_app(service: Service, authenticator: Authenticator, info: ServerInfo) -> ASGIApp:
    declared = (routes, monitoring.routes, *v1.ROUTES, *dashboard.ROUTES, *compat.ROUTES)
    handlers = [handler for each in declared for handler in each.handlers]
    app = Litestar(
        [options_handler(handlers), *handlers],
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
