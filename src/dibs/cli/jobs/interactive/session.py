"""Puts the user at a job's terminal, until the job ends or they detach."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TextIO

import click

from dibs.cli.jobs.interactive.keyboard import Detached, type_during, watching_for_detach
from dibs.cli.jobs.interactive.keys import DETACH_KEYS
from dibs.cli.jobs.logs_wait import Narrator, note_shown
from dibs.cli.output import say, saying_through
from dibs.cli.screen import Screen
from dibs.client.connection import Connection
from dibs.client.jobs import Job, await_start, look_at
from dibs.client.streams.attachment import Attachment
from dibs.client.streams.outgoing import OutgoingInput
from dibs.model.errors import DibsError, Forbidden
from dibs.model.units import format_duration

_WARNINGS_SECONDS = (300, 60)  # before the time limit
_LOOK_SECONDS = 10.0


class _JobScreen(Screen):
    """A screen that also says how the connection to its job stands."""

    def __init__(self, descriptor: int, job_id: str) -> None:
        super().__init__(descriptor)
        self._job_id = job_id
        self._trouble: str | None = None
        self._was_connected = False
        self.idle_timeout: float | None = None

    def connected(self, idle_timeout: float | None) -> None:
        if not self._was_connected:
            self.remark(f"attached to {self._job_id}; {DETACH_KEYS} detaches")
        elif self._trouble:
            self.remark("connected again")
        self._was_connected, self._trouble, self.idle_timeout = True, None, idle_timeout

    def disconnected(self, cause: str) -> None:
        if cause != self._trouble:
            self._trouble = cause
            self.remark(f"{cause}; the job goes on, and this reconnects ({DETACH_KEYS} detaches)")


def await_start_or_detach(connection: Connection, job_id: str, narrator: Narrator) -> Job:
    """Returns the job once it runs or has ended, and exits if the user detaches before that."""
    try:
        with watching_for_detach():
            return await_start(connection, job_id, narrator)
    except Detached:
        say(f"detached from {job_id}, which stays in the queue; `dibs attach {job_id}` returns")
        raise click.exceptions.Exit(0) from None


def attend(connection: Connection, job_id: str, out: TextIO, from_start: bool) -> None:
    """Waits for the job's start, and attaches. Returns at its end, and exits on a detach.

    While the job waits, Ctrl-C raises KeyboardInterrupt.
    """
    narrator, shown = Narrator(), 0  # the last attempt whose output has been shown
    from_start = from_start or look_at(connection, job_id, "running", 0)["status"] != "running"
    while True:
        job = await_start_or_detach(connection, job_id, narrator)
        if job["is_terminal"] and (job["attempt"] <= shown or not job["started_at"]):
            return
        out.flush()
        screen, attempt = _JobScreen(out.fileno(), job_id), job["attempt"]
        outgoing = OutgoingInput()
        attachment = Attachment(connection, job_id, attempt, outgoing, screen, from_start)
        try:
            with closing(screen), saying_through(screen.warn):
                if not job["is_terminal"]:
                    with _warning_of_time_limit(connection, job_id):
                        type_during(attachment.run, outgoing)
                has_rest = _show_the_rest(connection, job_id, attempt, attachment.offset, screen)
        except Forbidden:
            raise
        except (Detached, SystemExit, DibsError) as end:
            limit = screen.idle_timeout and format_duration(screen.idle_timeout)
            unless = f", unless it is idle for {limit}" if limit else ""
            say(f"detached from {job_id}, which goes on{unless}; `dibs attach {job_id}` returns")
            if isinstance(end, Detached):
                raise click.exceptions.Exit(0) from None
            raise
        # An attempt whose command never began leaves its number to the next.
        if has_rest or attachment.was_accepted or job["is_terminal"]:
            shown = attempt
        from_start = True


def _show_the_rest(
    connection: Connection, job_id: str, attempt: int, offset: int | None, screen: Screen
) -> bool:
    """Shows an ended attempt's log from the offset on. Returns whether there was any."""
    has_rest = False
    if offset is not None:
        query = {"attempt": attempt, "offset": offset}
        # The attempt may never have begun, or the server may have gone again.
        with suppress(DibsError), connection.stream(f"/api/v1/jobs/{job_id}/logs", query) as reply:
            for chunk in reply[1]:
                screen.replay(chunk)
                note_shown(chunk)
                has_rest = True
    return has_rest


@contextmanager
def _warning_of_time_limit(connection: Connection, job_id: str) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        pause, told = 1.0, set[tuple[float, float]]()
        while not done.wait(pause):
            pause = _LOOK_SECONDS
            with suppress(DibsError):
                job = connection.get_once(f"/api/v1/jobs/{job_id}/wait", _LOOK_SECONDS, timeout=0)
                if not (job["time_limit"] and job["status"] == "running") or job["stopping"]:
                    continue
                left = job["time_limit"] - job["attempt_seconds"]
                due = {(job["time_limit"], each) for each in _WARNINGS_SECONDS if left <= each}
                if due - told and left > 0 and not done.is_set():
                    told |= due
                    remedy = f"`dibs edit {job_id} --time-limit DURATION` extends it"
                    if job["image"]:  # a Pod's limit cannot be raised
                        remedy = "save your work"
                    soon = format_duration(round(left))
                    say(f"{job_id} reaches its time limit in {soon}; {remedy}")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
