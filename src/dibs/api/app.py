"""Puts the routes together."""

from litestar import Litestar, get
from litestar.datastructures import State
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.types import ASGIApp

from dibs import __version__
from dibs.api import compat, v1
from dibs.api.call import Call
from dibs.api.door import Door
from dibs.api.errors import to_response
from dibs.api.openapi import Operation
from dibs.api.v1.service import ServerInfo
from dibs.control.access import Access
from dibs.control.service import Service


@get("/", include_in_schema=False)
async def index() -> dict[str, str]:
    return {"name": "dibs", "version": __version__, "openapi": "/api/v1/openapi.json"}


@get("/api/v1/openapi.json", summary="This document", tags=["service"])
async def openapi(request: Call) -> dict[str, object]:
    return request.app.openapi_schema.to_schema()


def create_app(service: Service, access: Access, info: ServerInfo) -> ASGIApp:
    handlers = [index, openapi, *v1.HANDLERS, *compat.HANDLERS]
    for handler in handlers:
        handler.operation_class = Operation
    app = Litestar(
        handlers,
        state=State({"service": service, "info": info}),
        request_class=Call,
        request_max_body_size=None,  # the door has seen to it
        exception_handlers={Exception: to_response},
        logging_config=None,
        debug=False,
        openapi_config=OpenAPIConfig(
            title="dibs",
            version=__version__,
            description="A job queue for people who share GPUs.",
            render_plugins=[JsonRenderPlugin()],
        ),
    )
    return Door(app, access)
