"""A sweep or an array, as a program holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, Unpack

from dibs.client.groups import members
from dibs.client.sdk.handle import Handle, View
from dibs.client.sdk.job import Job, job_of
from dibs.client.sdk.options import SubmitOptions, stated, width
from dibs.client.sdk.sending import send_retry
from dibs.model.states import Status


@dataclass(frozen=True)
class FailureCause:
    """What some of a group's jobs failed of. `jobs` and `retry` take its `id` as their `cause`."""

    id: str
    error_line: str
    count: int


class Group(Handle):
    """A sweep or an array. Each property but `id` asks the server, since a retry can revive it."""

    _ROUTE = "/api/v1/groups"

    @property
    def counts(self) -> dict[Status, int]:
        counts = self._view()["counts"]
        return {status: counts.get(status, 0) for status in Status}

    @property
    def causes(self) -> list[FailureCause]:
        """Why its jobs failed: the 20 commonest causes, the commonest first."""
        found = self._view()["causes"]
        return [FailureCause(c["cause"], c["error_line"], c["count"]) for c in found]

    def jobs(
        self,
        *,
        status: str | Sequence[str] = (),
        sort: str | None = None,
        cause: str | None = None,
    ) -> list[Job]:
        """Lists its jobs: oldest first, or by values or results, as in `sort="-accuracy"`.

        A retry stands in place of the job that it retries.
        """
        views = members(self._connection, self._id, None, status=status, sort=sort, cause=cause)
        return [job_of(self._connection, view) for view in views]

    def cancel(self) -> None:
        """Cancels all its jobs that have not ended, in one transaction."""
        self._refuse_if_ambiguous("to_destroy")
        self._connection.call("POST", "/api/v1/cancel", {"jobs": [self._id]})

    def retry(
        self,
        *,
        failed: bool = False,
        cause: str | None = None,
        max_parallel: int | None = None,
        snapshot: bool = False,
        idempotency_key: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Self:
        """Submits its failed and cancelled jobs again, with these options changed."""
        self._refuse_if_ambiguous("to_change")
        body = stated(options) | width(max_parallel)
        which = {"failed": bool(failed), "cause": cause}
        send_retry(self._connection, dict(self._view()), body, snapshot, idempotency_key, which)
        return self

    def _view(self) -> View:
        view: View = self._connection.get(self._path)
        return view

    def _failure(self, view: View) -> str:
        counts = view["counts"].items()
        return ", ".join(f"{count} {status}" for status, count in sorted(counts) if count)
