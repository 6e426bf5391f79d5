"""Runs a command beside a job for `Job.exec`, and gathers its output."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from subprocess import CompletedProcess

from dibs.client.connection import Connection
from dibs.client.jobs import look_at
from dibs.client.sdk.handle import WaitTimeout, seconds_of
from dibs.client.sdk.options import Word, stated, words_of
from dibs.client.streams.outgoing import OutgoingInput
from dibs.client.streams.side_command import run_beside
from dibs.model.errors import Invalid
from dibs.model.frames import Channel
from dibs.model.text import quote
from dibs.model.units import format_duration

_POLL_SECONDS = 30.0


def run_and_capture(
    connection: Connection,
    job_id: str,
    rank: int,
    command: Sequence[Word],
    shell: bool,
    given: bytes | None,
    env: Mapping[str, Word] | None,
    timeout: float | str | timedelta | None,
) -> CompletedProcess[bytes]:
    words, seconds, outgoing = words_of(command, shell), seconds_of(timeout), None
    variables = stated({"env": env}).get("env", {})
    if not isinstance(variables, dict):
        raise Invalid(f"env must be a mapping, like {{'A': '1'}}, not {quote(env)}")
    for what, values in (("command's words", words), ("values of env", variables.values())):
        for value in values:
            if not isinstance(value, str):
                raise Invalid(f"the {what} must be strings or paths, and {quote(value)} is neither")
    request = {"command": ["sh", "-c", *words] if shell else words, "shell": shell}
    if given is not None:
        if not isinstance(given, bytes | bytearray):
            raise Invalid(f"input must be bytes, not {type(given).__name__}")
        outgoing = OutgoingInput()
        outgoing.add(given)
        outgoing.end()
    output = {Channel.OUTPUT: bytearray(), Channel.STDERR: bytearray()}

    def keep(channel: Channel, data: bytes) -> None:
        output[channel] += data

    request, deadline = request | {"env": variables}, time.monotonic() + seconds
    _await_start(connection, job_id, deadline)
    try:
        end = run_beside(connection, job_id, rank, request, outgoing, keep, deadline)
    except TimeoutError:
        limit = format_duration(seconds)
        raise WaitTimeout(f"ended the command beside job {job_id} after {limit}") from None
    if end.error:
        keep(Channel.STDERR, f"dibs: {end.error}\n".encode(errors="replace"))
    code = -end.signal if end.signal else end.exit_code or 0
    return CompletedProcess(command, code, *map(bytes, output.values()))


def _await_start(connection: Connection, job_id: str, deadline: float) -> None:
    job = connection.get("/api/v1/lookup", job=job_id)
    while job["status"] in ("pending", "blocked"):
        if (left := deadline - time.monotonic()) <= 0:
            raise WaitTimeout(f"job {job_id} has not started in time, so the command was not run")
        job = look_at(connection, job_id, "running", min(left, _POLL_SECONDS))
