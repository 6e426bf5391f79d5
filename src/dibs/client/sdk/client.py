"""`Client`, with which a program submits and finds jobs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack

from dibs.client.connection import Connection
from dibs.client.endpoint import find_endpoints
from dibs.client.groups import is_group, unwrap
from dibs.client.hydra_folders import kept_apart
from dibs.client.jobs import list_jobs
from dibs.client.sdk.group import Group
from dibs.client.sdk.job import Job, job_of
from dibs.client.sdk.options import SubmitOptions, Word, axes, submission, width
from dibs.client.sdk.references import look_up
from dibs.client.sdk.sending import send_new, tell
from dibs.model.errors import Invalid, NotFound
from dibs.model.job_numbers import Numbered
from dibs.model.text import quote


class Client:
    """A way to a server, found as the command line finds it. It may start a personal one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_cert: Word | None = None,
        fingerprint: str | None = None,
    ) -> None:
        trusted = os.path.abspath(ca_cert) if ca_cert else None
        self._endpoints = find_endpoints(url, token, trusted, fingerprint)
        self._latest = Connection(self._endpoints, tell, may_start=False)

    def __repr__(self) -> str:
        return f"<dibs.Client {self._latest.endpoint.url}>"

    def submit(
        self,
        command: Sequence[Word],
        *,
        shell: bool = False,
        snapshot: bool = False,
        idempotency_key: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Queues a command, with this process's directory and environment."""
        connection, body = self._connect(), submission(command, shell, options)
        return Job(connection, send_new(connection, body, snapshot, idempotency_key)["job_id"])

    def sweep(
        self,
        command: Sequence[Word],
        values: Mapping[str, Iterable[object]] | None = None,
        *,
        array: Sequence[int] | str | None = None,
        max_parallel: int | None = None,
        shell: bool = False,
        snapshot: bool = False,
        idempotency_key: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Group:
        """Queues a job for each combination, with `{name}` and `{index}` filled in."""
        body = submission(command, shell, options) | axes(values, array) | width(max_parallel)
        body = kept_apart(body, tell)
        reply = send_new(connection := self._connect(), body, snapshot, idempotency_key)
        return Group(connection, reply["group_id"])

    def group(self, reference: str | int) -> Group:
        """Finds a sweep or an array by its id, its name, a unique start of its id or its number."""
        connection = self._connect()
        entry, refusals = look_up(connection, "/api/v1/find", {"name": _as_text(reference)})
        if not is_group(found := unwrap(entry)):
            raise NotFound(f"{quote(reference)} is a job, not a sweep or an array")
        return Group(connection, found["group_id"])._found_with(refusals)

    def job(self, reference: str | int) -> Job:
        """Finds a job by its id, its name, a unique start of its id, or its number."""
        connection = self._connect()
        view, refusals = look_up(connection, "/api/v1/lookup", {"job": _as_text(reference)})
        return job_of(connection, view)._found_with(refusals)

    def jobs(
        self,
        *,
        status: str | Sequence[str] = (),
        queue: str | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        """Lists the caller's own jobs, newest first."""
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise Invalid(f"limit must be a whole number from 1 up, not {quote(limit)}")
        statuses = [status] if isinstance(status, str) else list(status)
        connection = self._connect()
        views = list_jobs(connection, limit, status=statuses, queue=queue, mine=True)
        return [job_of(connection, view) for view in views]

    def _connect(self) -> Connection:
        """Returns a new connection, so that each call, like each command, may start a server."""
        answered = self._latest.endpoint
        in_order = sorted(self._endpoints, key=lambda endpoint: endpoint != answered)
        self._latest = connection = Connection(in_order, tell, may_start=True)
        return connection


def _as_text(reference: str | int) -> str:
    return Numbered(reference).exact if isinstance(reference, int) else str(reference)
