"""Sends what is piped into this command to a job, or to a command beside one."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import click

from dibs.cli.jobs.logs_wait import remark
from dibs.client.connection import Connection
from dibs.client.jobs import await_start
from dibs.client.streams.attachment import Attachment
from dibs.client.streams.outgoing import PIECE_BYTES, OutgoingInput
from dibs.client.streams.standard_streams import read_input
from dibs.model.errors import DibsError

# Ctrl-C also kills the program that writes the input, and this one must hear of it first.
_BEFORE_END_SECONDS = 0.05


def read_into(outgoing: OutgoingInput, fail: Callable[[DibsError], None]) -> None:
    """Starts a thread that reads standard input, no faster than it is taken."""

    def read() -> None:
        try:
            while piece := read_input(PIECE_BYTES):
                outgoing.add(piece)
        except OSError as error:
            return fail(DibsError(f"cannot read standard input: {error.strerror}"))
        time.sleep(_BEFORE_END_SECONDS)
        return outgoing.end()

    threading.Thread(target=read, daemon=True).start()


@contextmanager
def failing_from_threads() -> Iterator[Callable[[DibsError], None]]:
    """Gives a function with which any thread has an error raised in the block."""
    errors: list[DibsError] = []
    is_over = False

    def fail(error: DibsError) -> None:
        errors.append(error)
        if not is_over:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def raise_first(*_: object) -> None:
        if errors and not is_over:
            raise errors[0]

    signal.signal(signal.SIGUSR1, raise_first)
    try:
        yield fail
    finally:
        is_over = True


@contextmanager
def feeding(connection: Connection, job_id: str, is_own: bool) -> Iterator[None]:
    """Gives the job this command's input, from its start and for as long as the block runs.

    If the block is left before the input's end, the job is cancelled, since nobody could give it
    the rest. Unless it `is_own`, that is so only if it has begun to take this input.
    """
    outgoing = OutgoingInput()
    attachment = Attachment(connection, job_id, 1, outgoing)

    def feed() -> None:
        try:
            # A job goes back to waiting if its GPUs are taken just before its command starts.
            while not (
                attachment.input_has_ended or await_start(connection, job_id)["is_terminal"]
            ):
                attachment.run()
        except DibsError as error:
            fail(error)

    def leave(number: int, _: object) -> None:
        outgoing.drop()
        sys.exit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL:  # and not ignored, as under nohup
                stack.callback(signal.signal, number, signal.signal(number, leave))
        try:
            with failing_from_threads() as fail:
                read_into(outgoing, fail)
                threading.Thread(target=feed, daemon=True).start()
                yield
        except BaseException as error:
            outgoing.drop()
            is_stranded = (is_own or attachment.was_accepted) and not attachment.input_has_ended
            # Whoever submitted the job cancels it on Ctrl-C, and then follows its stop.
            if is_stranded and not (is_own and isinstance(error, KeyboardInterrupt)):
                with suppress(DibsError):
                    connection.call("POST", f"/api/v1/jobs/{job_id}/cancel")
                    remark(f"{job_id} is cancelled, since it has not had all of its input")
                if isinstance(error, BrokenPipeError):
                    raise click.exceptions.Exit(0) from None
            raise
