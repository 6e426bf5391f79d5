"""What every handler needs from its request."""

from typing import Any, cast

from litestar import Request

from dibs.control.queries import Queries
from dibs.control.service import Service
from dibs.model.errors import Invalid
from dibs.model.people import Caller
from dibs.model.states import Status
from dibs.model.text import quote


class Call(Request[Caller, None, Any]):
    """`user` is whoever the door let in."""

    @property
    def service(self) -> Service:
        return cast(Service, self.app.state["service"])

    @property
    def queries(self) -> Queries:
        return self.service.queries

    @property
    def idempotency_key(self) -> str | None:
        return self.headers.get("idempotency-key")


def read_status(word: str) -> Status:
    try:
        return Status.PENDING if word == "queued" else Status(word)
    except ValueError:
        raise Invalid(f"there is no status {quote(word)}; use {', '.join(Status)}") from None
