"""The routes for health probes and for Prometheus."""

import asyncio
from datetime import UTC, datetime

from litestar import Response, get
from msgspec import Struct, field

from dibs.api.call import Call, Routes
from dibs.model.people import Level

HEALTH_PATH, READY_PATH = PROBE_PATHS = "/healthz", "/readyz"
_TAGS = ["monitoring"]


class HealthView(Struct):
    """A probe's answer. `time` is the server's clock."""

    status: str = "ok"
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


@get(HEALTH_PATH, summary="Whether the process answers, as a standby too", tags=_TAGS)
async def health() -> HealthView:
    return HealthView()


@get(READY_PATH, summary="Whether this is the active server, with its database", tags=_TAGS)
async def ready(request: Call) -> HealthView:
    request.service.require_ready()
    return HealthView()


@get("/metrics", summary="Metrics for Prometheus", media_type="text/plain", tags=_TAGS)
async def metrics(request: Call) -> Response[bytes]:
    snapshot, accepted = request.service.metrics_snapshot(), request.headers.get("accept", "")

    def expose() -> tuple[bytes, str]:
        from dibs.api import prometheus  # imported late, to save memory if nobody scrapes

        return prometheus.expose(snapshot, accepted)

    body, media_type = await asyncio.to_thread(expose)
    return Response(body, headers={"content-type": media_type})


ROUTES: Routes = {None: [health, ready], Level.VIEWER: [metrics]}
