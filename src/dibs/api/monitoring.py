"""The routes for health probes and for Prometheus."""

import asyncio
from datetime import UTC, datetime

from litestar import Response
from msgspec import Struct, field

from dibs.api.call import Call
from dibs.api.routes import Routes

HEALTH_PATH, READY_PATH = PROBE_PATHS = "/healthz", "/readyz"

routes = Routes("monitoring")


class HealthView(Struct):
    """A probe's answer. `time` is the server's clock."""

    status: str = "ok"
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


@routes.get(HEALTH_PATH, "Whether the process answers, as a standby too", role=None)
async def health() -> HealthView:
    return HealthView()


@routes.get(READY_PATH, "Whether this is the active server, with its database", role=None)
async def ready(request: Call) -> HealthView:
    request.service.require_ready()
    return HealthView()


@routes.get("/metrics", "Metrics for Prometheus", media_type="text/plain")
async def metrics(request: Call) -> Response[bytes]:
    snapshot, accepted = request.service.metrics_snapshot(), request.headers.get("accept", "")

    def expose() -> tuple[bytes, str]:
        from dibs.api import prometheus  # imported late, to save memory if nobody scrapes

        return prometheus.expose(snapshot, accepted)

    body, media_type = await asyncio.to_thread(expose)
    return Response(body, headers={"content-type": media_type})
