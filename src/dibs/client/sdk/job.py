"""A job, as a program holds it."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import timedelta
from subprocess import CompletedProcess
from typing import Any, Self, Unpack

from dibs.client.connection import Connection
from dibs.client.jobs import Follower, requeue
from dibs.client.sdk.handle import Handle, View
from dibs.client.sdk.options import SubmitOptions, Word, stated
from dibs.client.sdk.sending import send_retry
from dibs.model.errors import WrongState
from dibs.model.text import failure_cause, printable

LONGEST_LINE = 2**20

# A progress bar never writes a newline, so a carriage return ends a line too.
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")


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


class Job(Handle):
    """A job, as a `Client` gives it. Until it has ended, each property but `id` asks the server."""

    _ROUTE = "/api/v1/jobs"
    _ended: View | None = None

    @property
    def values(self) -> dict[str, str]:
        """The values that its sweep or array filled in."""
        return dict(self._view()["values"])

    @property
    def exit_code(self) -> int | None:
        """The command's exit code. None until it has exited, and if a signal ended it."""
        code: int | None = self._view()["exit_code"]
        return code

    @property
    def error(self) -> str | None:
        """Why the job failed or was cancelled."""
        error: str | None = self._view()["error_message"]
        return error

    @property
    def error_line(self) -> str | None:
        """The line of its output that says why it failed, or else `error`; None unless it did."""
        said: str | None = self._view().get("error_line")
        return said

    @property
    def result(self) -> dict[str, Any] | None:
        """The JSON object that it wrote to the file named in DIBS_RESULT, once it has ended."""
        result: dict[str, Any] | None = deepcopy(self._view().get("result"))
        return result

    @property
    def result_error(self) -> str | None:
        """What was wrong with the result that it wrote."""
        error: str | None = self._view().get("result_error")
        return error

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that its processes have held at once. None unless it was measured."""
        peak: int | None = self._view().get("peak_memory")
        return peak

    @property
    def cpu_seconds(self) -> float | None:
        """The CPU time of all its processes and attempts. None unless it was measured."""
        seconds: float | None = self._view().get("cpu_seconds")
        return seconds

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        attempt: int | None = None,
        rank: int = 0,
    ) -> Iterator[str]:
        """Yields the job's output by lines. Following waits for its start, and lasts to its end."""
        if not follow:
            query = {"tail": tail, "attempt": attempt, "rank": rank, "shown": tail is not None}
            with self._connection.stream(f"{self._path}/logs", query) as (_, chunks):
                yield from lines_of(chunks)
            return
        follower = Follower(self._connection, self._id, attempt, tail, rank)
        whole_job = attempt is None
        yield from lines_of(
            follower.to_the_end(lambda _: None) if whole_job else follower.one_attempt()
        )

    def exec(
        self,
        command: Sequence[Word],
        *,
        shell: bool = False,
        input: bytes | None = None,
        env: Mapping[str, Word] | None = None,
        rank: int = 0,
        timeout: float | str | timedelta | None = None,
    ) -> "CompletedProcess[bytes]":
        """Runs a command beside the running job, with its account, directory, variables and GPUs.

        It waits for a job that has yet to start. The result is as from `subprocess.run` with
        its output captured.
        """
        from dibs.client.sdk.side_command import run_and_capture

        self._refuse_if_ambiguous("to_change")
        return run_and_capture(
            self._connection, self._id, rank, command, shell, input, env, timeout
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
        """Cancels the job, unless it has ended. A running job gets its grace; `wait` awaits it."""
        self._refuse_if_ambiguous("to_destroy")
        try:
            self._note(self._connection.call("POST", f"{self._path}/cancel"))
        except WrongState:
            if not self.done:
                raise

    def requeue(self, *, force: bool = False) -> None:
        """Stops a running job, which goes back to its place. It counts as no failure and no loss.

        `force` gives up one whose node is away. If that still runs there, it then runs twice.
        """
        self._refuse_if_ambiguous("to_destroy")
        self._note(requeue(self._connection, self._id, None, force))

    def retry(
        self,
        *,
        snapshot: bool = False,
        idempotency_key: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> "Job":
        """Submits an ended job again, as a new job, with these options changed.

        A completed job gets this process's environment, since its own has been erased.
        """
        self._refuse_if_ambiguous("to_change")
        found, body = {"job_id": self._id}, stated(options)
        reply = send_retry(self._connection, found, body, snapshot, idempotency_key)
        return Job(self._connection, reply["job_id"])

    def _await_end(self, deadline: float) -> View | None:
        view = self._ended or super()._await_end(deadline)
        if view and not view.get("deleted"):
            self._note(view)
        return view

    def _failure(self, view: View) -> str:
        if view.get("deleted"):
            return f"it ended as {view['status']}, and has been deleted"
        return failure_cause(view["error_message"], view.get("error_line"))

    def _view(self) -> View:
        if self._ended:
            return self._ended
        view: View = self._connection.get("/api/v1/lookup", job=self._id)
        self._note(view)
        return view

    def _note(self, view: View) -> Self:
        if view["is_terminal"]:
            self._ended = view
        return self


def job_of(connection: Connection, view: View) -> Job:
    return Job(connection, view["job_id"])._note(view)


def lines_of(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yields a log's lines, with their endings. One over `LONGEST_LINE` comes in pieces."""
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        if whole := max(text.rfind("\n"), text.rfind("\r")) + 1:
            yield from _LINE.findall(rest + text[:whole])
            rest = ""
        rest += text[whole:]
        if len(rest) > LONGEST_LINE:
            yield rest
            rest = ""
    if rest:
        yield rest
