"""The job that `salloc`, or `srun` outside any job, makes for itself and attends to its end."""

import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dibs.client.connection import Connection
from dibs.client.jobs import Follower, Job, await_start, look_at, wait_for_end
from dibs.client.origin import commit_of
from dibs.client.streams import standard_streams
from dibs.client.streams.attachment import Attachment
from dibs.client.streams.outgoing import PIECE_BYTES, OutgoingInput
from dibs.client.surroundings import check_cwd
from dibs.model.errors import DibsError, Invalid, NotFound, Rejected
from dibs.model.text import printable
from dibs.slurm import console
from dibs.slurm.inside import from_outside, step_options, terminal
from dibs.slurm.inside.link import in_background, write_fully
from dibs.slurm.request import JobRequest

_LOOK_SECONDS = 30.0
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def with_input(body: dict[str, Any], has_terminal: bool) -> dict[str, Any]:
    """Returns the submission of a job that gets this command's terminal, or else its input."""
    if has_terminal:
        return standard_streams.with_terminal(body | {"interactive": True})
    return body | {"interactive": True} if terminal.has_input() else body


class AttendedJob:
    """A job that is cancelled if the command that made it is interrupted, or told to end."""

    def __init__(self, connection: Connection, request: JobRequest) -> None:
        self._connection, self._request = connection, request
        self._job_id, self.number = "", 0
        self._ended_by: int | None = None  # a signal
        self._outgoing = OutgoingInput()
        self._body: dict[str, Any] = {}

    def submit(self, body: dict[str, Any]) -> dict[str, Any]:
        """Submits the job, and returns the server's reply."""
        self._body = body
        for number in _ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                signal.signal(number, self._on_signal)
        try:
            check_cwd(self._connection, body)
            reply: dict[str, Any] = self._connection.call(
                "POST", "/api/v1/jobs", body | commit_of(body)
            )
        except (Invalid, NotFound, Rejected) as refusal:
            raise Invalid(f"Unable to allocate resources: {refusal}") from None
        self._job_id, self.number = reply["job_id"], reply["number"]
        if self._ended_by and self._job_id:
            self._cancel()
        self.remark(*reply["warnings"])
        return reply

    def await_start(self, reply: dict[str, Any]) -> Job:
        """Returns the job once it has started, or raises if it never will."""
        most = step_options.most_wait(self._request)
        deadline = math.inf if most is None else time.monotonic() + most
        if reply["waiting"]:
            self.remark(f"job {self.number} queued and waiting for resources")
        job = look_at(self._connection, self._job_id, "running", 0)
        while job["status"] in ("pending", "blocked"):
            if (left := deadline - time.monotonic()) <= 0:
                self._cancel()
                raise Invalid("Unable to allocate resources: Requested nodes are busy")
            job = look_at(self._connection, self._job_id, "running", min(left, _LOOK_SECONDS))
        if not job["started_at"]:
            raise Invalid(f"Job allocation {self.number} has been revoked: {job['error_message']}")
        if reply["waiting"]:
            self.remark(f"job {self.number} has been allocated resources")
        return job

    def attend(self) -> int:
        """Passes on the job's input and output until it ends, and returns its exit code."""
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda sent, _: in_background(self._pass_on, sent))
        if self._body.get("interactive"):
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        if self._body.get("terminal"):
            self._at_terminal()
        else:
            self._through_pipes()
        job = wait_for_end(self._connection, self._job_id, math.inf)
        assert job is not None
        code: int = 128 + job["signal"] if job["signal"] else job["exit_code"] or 0
        if job["status"] == "completed":
            return 0
        if not self._has_failed_by_itself():  # an exit code speaks for itself
            console.say(f"job {self.number} has ended: {job.get('error_message') or job['status']}")
        return code or 1

    def remark(self, *messages: str) -> None:
        if not self._request.has("quiet"):
            console.say(*messages)

    def _has_failed_by_itself(self) -> bool:
        with suppress(DibsError):
            attempts = self._connection.get(f"/api/v1/jobs/{self._job_id}")["attempts"]
            return [attempt["outcome"] for attempt in attempts[-1:]] == ["failed"]
        return False

    def _through_pipes(self) -> None:
        if self._body.get("interactive"):
            in_background(self._read_input)
            in_background(self._feed)
        log, follower = terminal.MarkedLog(), Follower(self._connection, self._job_id, attempt=1)
        try:
            for chunk in follower.to_the_end(lambda _: None):
                for stream, piece in log.split(chunk):
                    write_fully(stream, piece)
            for stream, piece in log.split(b""):
                write_fully(stream, piece)
        except OSError:  # nobody wants the rest, as after `srun ... | head`
            self._cancel()
            raise

    def _feed(self) -> None:
        attachment = Attachment(self._connection, self._job_id, 1, self._outgoing)
        try:
            while not attachment.input_has_ended and self._runs():
                attachment.run()
        except DibsError as error:
            console.error(f"the job cannot be given its input: {error}")
            self._cancel()

    def _at_terminal(self) -> None:
        outgoing, screen = self._outgoing, _PlainScreen()
        outgoing.resize(standard_streams.terminal_size())
        attachment = Attachment(self._connection, self._job_id, 1, outgoing, screen, True)
        with terminal.raw_terminal(), self._following_size():
            in_background(self._read_input)
            while self._runs():
                attachment.run()
            if attachment.offset is not None:
                query = {"attempt": 1, "offset": attachment.offset}
                path = f"/api/v1/jobs/{self._job_id}/logs"
                with suppress(DibsError), self._connection.stream(path, query) as (_, chunks):
                    for chunk in chunks:
                        screen.show(chunk)

    @contextmanager
    def _following_size(self) -> Iterator[None]:
        def resize() -> None:
            self._outgoing.resize(standard_streams.terminal_size())

        # In a thread, since the signal may interrupt this one while it holds the input's lock.
        former = signal.signal(signal.SIGWINCH, lambda *_: in_background(resize))
        try:
            yield
        finally:
            signal.signal(signal.SIGWINCH, former)

    def _runs(self) -> bool:
        # A job goes back to waiting if its GPUs are taken just before its command starts.
        return not await_start(self._connection, self._job_id)["is_terminal"]

    def _read_input(self) -> None:
        while piece := terminal.read_typed(standard_streams.STDIN, PIECE_BYTES):
            self._outgoing.add(piece)
        if not self._body.get("terminal"):
            self._outgoing.end()

    def _on_signal(self, number: int, _: object) -> None:
        if self._ended_by:  # the second leaves without waiting for the job to stop
            sys.exit(128 + number)
        self._ended_by = number
        self._outgoing.drop()
        if self._job_id:
            self._cancel()

    def _pass_on(self, number: int) -> None:
        name, is_salloc = signal.Signals(number).name, self._request.command == "salloc"
        try:
            from_outside.signal_job(self._connection, self._job_id, name, is_salloc, not is_salloc)
        except DibsError as error:
            console.error(f"cannot pass {name} on: {error}")

    def _cancel(self) -> None:
        with suppress(DibsError):  # it may have ended
            self._connection.call("POST", f"/api/v1/jobs/{self._job_id}/cancel")


class _PlainScreen:
    """Shows a job's terminal on this one, byte for byte."""

    def __init__(self) -> None:
        self._trouble: str | None = None

    def connected(self, idle_timeout: float | None) -> None:
        self._trouble = None

    def disconnected(self, cause: str) -> None:
        if cause != self._trouble:
            self._trouble = cause
            self.show(os.fsencode(f"\r\n{printable(cause)}; the job goes on, and this waits\r\n"))

    def start_over(self, modes: bytes, skipped: int) -> None:
        self.show(modes)

    def replay(self, output: bytes) -> None:
        self.show(output)

    def show(self, output: bytes) -> None:
        with suppress(OSError):  # a terminal that has gone sends SIGHUP, which ends the job
            write_fully(1, output)
