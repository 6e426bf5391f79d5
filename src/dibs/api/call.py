"""What every handler needs from its request."""

import hashlib
from contextlib import suppress
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, cast

from litestar import Request

from dibs.api.joining import ServerInfo
from dibs.control.jobs import lookup
from dibs.control.policy.redaction import Redactor
from dibs.control.services.facade import Query, Service, UseCase
from dibs.control.services.people.authentication import Authenticator, Identity
from dibs.control.services.queries import Queries
from dibs.model.errors import Invalid, NotFound
from dibs.model.group import GroupRef
from dibs.model.job import JobRecord
from dibs.model.job_numbers import read_number
from dibs.model.people import User
from dibs.model.states import Status
from dibs.model.text import quote

_LONGEST_WAIT_SECONDS = 300

P = ParamSpec("P")
T = TypeVar("T")


class Call(Request[User, Identity, Any]):
    """A request, with the services at hand. `user` is the caller, and `auth` their identity."""

    async def do(self, use_case: UseCase[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.service.do(use_case, self.user, *args, **kwargs)

    def ask(self, use_case: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.service.ask(use_case, self.user, *args, **kwargs)

    def job(self, reference: str, to_change: bool = False, to_destroy: bool = False) -> JobRecord:
        return self.ask(lookup.resolve_job, reference, to_change or self._changes, to_destroy)

    def group(self, reference: str, to_destroy: bool = False) -> GroupRef:
        return self.ask(lookup.resolve_group, reference, self._changes, to_destroy)

    def job_or_group(
        self, reference: str, to_change: bool = False, to_destroy: bool = False
    ) -> JobRecord | GroupRef:
        return self.ask(lookup.resolve, reference, to_change or self._changes, to_destroy)

    def job_by_id(self, job_id: str) -> JobRecord:
        return self.queries.readable(self.user, self.id_for(job_id))

    def id_for(self, id_or_number: str) -> str:
        """Returns the id that is meant on a route that takes no names."""
        if numbered := read_number(id_or_number):
            with suppress(NotFound):
                return self.queries.job(id_or_number).id
            return self.job(numbered.exact).id
        return id_or_number

    def group_filter(self, reference: str | None) -> str | None:
        """Returns the id that a listing's `group` means, which is an id or a number."""
        numbered = read_number(reference or "")
        return self.group(numbered.exact).id if numbered else reference

    @property
    def _changes(self) -> bool:
        return self.method != "GET"

    @property
    def service(self) -> Service:
        return cast(Service, self.app.state["service"])

    @property
    def authenticator(self) -> Authenticator:
        return cast(Authenticator, self.app.state["authenticator"])

    @property
    def server_info(self) -> ServerInfo:
        return cast(ServerInfo, self.app.state["info"])

    @property
    def queries(self) -> Queries:
        return self.service.queries

    @cached_property
    def redactor(self) -> Redactor:
        return self.ask(Redactor)

    @property
    def idempotency_key(self) -> str | None:
        return self.headers.get("idempotency-key")

    async def repeat_key(self) -> str | None:
        """Returns what this request has in common with its repeats only, if it has a key."""
        if not self.idempotency_key:
            return None
        sender = f"{self.user.id} {self.scope['path']} {self.idempotency_key}\n".encode()
        return hashlib.sha256(sender + await self.body()).hexdigest()[:32]


def read_status(word: str) -> Status:
    try:
        return Status.PENDING if word == "queued" else Status(word)
    except ValueError:
        raise Invalid(f"there is no status {quote(word)}; use {', '.join(Status)}") from None


def check_timeout(seconds: float) -> None:
    if not 0 <= seconds <= _LONGEST_WAIT_SECONDS:
        raise Invalid(f"timeout must be from 0 to {_LONGEST_WAIT_SECONDS} seconds")
