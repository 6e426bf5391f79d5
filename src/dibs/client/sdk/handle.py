"""What a job and a group have in common."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from dibs.client.cloud_outputs import download_outputs, is_cloud_job
from dibs.client.connection import Connection
from dibs.client.groups import await_outcome
from dibs.client.sdk.references import Purpose, Refusals
from dibs.client.sdk.sending import tell
from dibs.model.errors import DibsError, Invalid, WrongState
from dibs.model.states import Status
from dibs.model.units import format_duration, parse_duration

View = Mapping[str, Any]


class JobFailed(DibsError):
    """From `wait(check=True)`: the job, or one of the group's, failed or was cancelled."""


class WaitTimeout(DibsError, TimeoutError):
    """From `wait(timeout)`: the job or the group had not ended in time, and goes on.

    From `exec(timeout)`: the command had not, and was ended; or its job had not started.
    """


def seconds_of(timeout: float | str | timedelta | None) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return float("inf") if timeout is None else parse_duration(timeout)


class Handle(ABC):
    _ROUTE: str

    def __init__(self, connection: Connection, own_id: str) -> None:
        self._connection, self._id, self._path = connection, own_id, f"{self._ROUTE}/{own_id}"
        self._refusals: Refusals = {}

    def __repr__(self) -> str:
        return f"<dibs.{type(self).__name__} {self._id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    @property
    def id(self) -> str:
        return self._id

    @property
    def number(self) -> int:
        return int(self._view()["number"])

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

    def fetch(
        self,
        *paths: str | os.PathLike[str],
        to: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Brings back what was written under a snapshot, or a cloud job's output files.

        Returns the files that now hold it. A file that differs here is left alone, unless
        `overwrite` is set, and raises `WrongState` once all others are fetched.
        """
        from dibs.client.snapshots.fetch import Fetcher

        found, names = dict(self._view()), [os.fspath(path) for path in paths]
        folder = None if to is None else os.fspath(to)
        if is_cloud_job(found):
            outputs = download_outputs(self._connection, found, names, folder or ".", overwrite)
            return list(map(Path, outputs))
        report = Fetcher(self._connection, names, folder, overwrite, tell).fetch(found)
        if problem := report.problem("overwrite=True"):
            raise WrongState(problem)
        return sorted(map(Path, (*report.written, *report.unchanged)))

    def wait(self, timeout: float | str | timedelta | None = None, *, check: bool = False) -> Self:
        """Blocks until it has ended, through evictions, retries and restarts of the server."""
        seconds = seconds_of(timeout)
        view = self._await_end(time.monotonic() + seconds)
        what = f"{type(self).__name__.lower()} {self._id}"
        if not (view and view["is_terminal"]):
            state = f"it is {view['status']}" if view else "the server is away"
            raise WaitTimeout(f"gave up on {what} after {format_duration(seconds)}: {state}")
        if check and view["status"] != Status.COMPLETED:
            raise JobFailed(f"{what} did not complete: {self._failure(view)}")
        return self

    def _found_with(self, refusals: Refusals) -> Self:
        self._refusals = refusals
        return self

    def _refuse_if_ambiguous(self, purpose: Purpose) -> None:
        """Refuses if the reference by which this was found was too unclear for that purpose."""
        if refusal := self._refusals.get(purpose):
            raise Invalid(refusal)

    @abstractmethod
    def _view(self) -> View: ...

    def _await_end(self, deadline: float) -> View | None:
        return await_outcome(self._connection, self._path, deadline)

    @abstractmethod
    def _failure(self, view: View) -> str: ...
