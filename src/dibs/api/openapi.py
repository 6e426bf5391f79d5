"""Tells the OpenAPI document how callers sign in, and what errors really look like."""

from dataclasses import dataclass

from litestar.openapi import spec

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
class Operation(spec.Operation):
    def __post_init__(self) -> None:
        responses = dict(self.responses or {})
        responses.pop("400", None)  # Litestar's own shape, which dibs never sends
        responses["default"] = spec.OpenAPIResponse(
            description="An error: 400, 401, 403, 404, 413, 422, 429 or 503.",
            content={"application/json": spec.OpenAPIMediaType(schema=_PROBLEM)},
        )
        self.responses = responses
