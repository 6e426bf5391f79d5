"""A job, as a program holds it."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, Unpack

from dibs.client.connection import Connection
from dibs.client.jobs import Follower, wait_for_end
from dibs.client.sdk.lines import lines_of
from dibs.client.sdk.options import SubmitOptions, stated
from dibs.model.errors import DibsError, Invalid, Malformed, TooLarge, WrongState
from dibs.model.states import Status
from dibs.model.text import printable
from dibs.model.units import format_duration, parse_duration

log = logging.getLogger("dibs")


class JobFailed(DibsError):
    """From `wait(check=True)`: the job failed, or was cancelled."""


class WaitTimeout(DibsError, TimeoutError):
    """The job had not ended in time. It goes on."""


@dataclass(frozen=True, kw_only=True)
class Why:
    """What holds a job back. `reason` is None unless the job waits."""

    reason: str | None
    message: str
    remedy: str | None
    position: int | None
    blockers: tuple[str, ...]  # ids of jobs
    estimated_wait_seconds: float | None

    def __str__(self) -> str:
        return printable(self.message)


class Job:
    """A `Client` makes these. Until the job has ended, each property but `id` asks the server."""

    def __init__(self, connection: Connection, job_id: str) -> None:
        self._connection, self._id, self._path = connection, job_id, f"/api/v1/jobs/{job_id}"
        self._ended: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<dibs.Job {self._id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str | None:
        name: str | None = self._view()["name"]
        return name

    @property
    def status(self) -> Status:
        return Status(self._view()["status"])

    @property
    def done(self) -> bool:
        return bool(self._view()["is_terminal"])

    @property
    def exit_code(self) -> int | None:
        """None until the command has exited, and if a signal ended it."""
        code: int | None = self._view()["exit_code"]
        return code

    @property
    def error(self) -> str | None:
        """Why it failed or was cancelled."""
        error: str | None = self._view()["error_message"]
        return error

    def wait(self, timeout: float | str | timedelta | None = None, *, check: bool = False) -> Self:
        """Blocks until it has ended, through evictions, retries and restarts of the server."""
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        seconds = float("inf") if timeout is None else parse_duration(timeout)
        if not self._ended:
            view = wait_for_end(self._connection, self._id, time.monotonic() + seconds)
            if not (view and self._note(view)._ended):
                state = f"it is {view['status']}" if view else "the server is away"
                waited = format_duration(seconds)
                raise WaitTimeout(f"gave up on job {self._id} after {waited}: {state}")
        if check and self.status is not Status.COMPLETED:
            raise JobFailed(f"job {self._id} did not complete: {self.error}")
        return self

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        attempt: int | None = None,
        rank: int = 0,
    ) -> Iterator[str]:
        """Its output, line by line. Following waits for it to start, and goes on to its end."""
        if not follow:
            query = {"tail": tail, "attempt": attempt, "rank": rank}
            with self._connection.stream(f"{self._path}/logs", query) as (_, chunks):
                yield from lines_of(chunks)
            return
        follower = Follower(self._connection, self._id, attempt, tail, rank)
        whole_job = attempt is None
        yield from lines_of(
            follower.to_the_end(lambda _: None) if whole_job else follower.one_attempt()
        )

    def why(self) -> Why:
        answer = self._connection.get(f"{self._path}/why")
        return Why(
            reason=answer["reason"],
            message=answer["message"],
            remedy=answer["remedy"],
            position=answer["position"] or None,
            blockers=tuple(answer["blockers"]),
            estimated_wait_seconds=answer["estimated_wait_seconds"],
        )

    def cancel(self) -> None:
        """Does nothing if it has ended. A running job gets its grace, which `wait` waits out."""
        try:
            self._note(self._connection.call("POST", f"{self._path}/cancel"))
        except WrongState:
            if not self.done:
                raise

    def retry(
        self, *, idempotency_key: str | None = None, **options: Unpack[SubmitOptions]
    ) -> "Job":
        """Submits a failed or cancelled job again, as a new job, with these options changed."""
        return send(self._connection, f"{self._path}/retry", stated(options), idempotency_key)

    def _view(self) -> Mapping[str, Any]:
        if self._ended:
            return self._ended
        view: Mapping[str, Any] = self._connection.get("/api/v1/lookup", job=self._id)
        self._note(view)
        return view

    def _note(self, view: Mapping[str, Any]) -> Self:
        if view["is_terminal"]:
            self._ended = view
        return self


def job_of(connection: Connection, view: Mapping[str, Any]) -> Job:
    return Job(connection, view["job_id"])._note(view)


def send(connection: Connection, path: str, body: dict[str, Any], key: str | None) -> Job:
    """One request, so that nothing can fail once the job is in."""
    if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]{1,253}", key)):
        raise Invalid("idempotency_key must be 1 to 253 ASCII characters, without spaces")
    try:
        reply = connection.call("POST", path, body, idempotency_key=key)
    except (Malformed, TooLarge) as error:  # to a caller, who wrote no request, these are one kind
        raise Invalid(str(error)) from None
    for warning in reply["warnings"]:
        tell(warning)
    return Job(connection, reply["job_id"])


def tell(notice: str) -> None:
    log.warning("%s", printable(notice))
