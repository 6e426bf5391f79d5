"""Runs a command beside a running job, for `dibs exec` and the SDK."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dibs.client.connection import Connection
from dibs.client.streams.outgoing import OutgoingInput
from dibs.client.streams.stream import ClientStream, open_stream
from dibs.model.errors import Unavailable, WrongState
from dibs.model.frames import Channel

# A job counts as running a moment before its command does, and longer if its GPUs are slow to open.
_START_SECONDS, _PAUSE_SECONDS = 20.0, 0.5
_CUT_OFF = "the connection to the command was lost, which ends it"


class CommandEnd(NamedTuple):
    exit_code: int | None
    signal: int | None
    error: str | None  # why it could not start, or was ended


def run_beside(
    connection: Connection,
    job: str,
    rank: int,
    request: Mapping[str, object],
    outgoing: OutgoingInput | None,
    write: Callable[[Channel, bytes], None],
    deadline: float = math.inf,
) -> CommandEnd:
    """Runs the command of an exec request, and hands its output to `write`.

    It raises TimeoutError at the deadline. However this returns, the command does not run on.
    """
    size = outgoing and outgoing.size
    request = {**request, "kind": "exec", "input": outgoing is not None, "size": size}
    patience = min(deadline, time.monotonic() + _START_SECONDS)
    while True:
        with open_stream(connection, request, job, rank) as stream:
            try:
                return _await_end(stream, outgoing, write, deadline)
            except WrongState:  # the node says so only before it has started anything
                if time.monotonic() >= patience or (outgoing and not outgoing.is_whole):
                    raise
            except Unavailable as error:
                raise Unavailable(f"{_CUT_OFF}: {error}") from None
            finally:
                if outgoing:
                    outgoing.stop_sending()
        time.sleep(_PAUSE_SECONDS)


def _await_end(
    stream: ClientStream,
    outgoing: OutgoingInput | None,
    write: Callable[[Channel, bytes], None],
    deadline: float,
) -> CommandEnd:
    if outgoing:
        outgoing.send_on(stream, None)
    while (left := deadline - time.monotonic()) > 0:
        if (frame := stream.receive(left if left < math.inf else None)) is None:
            raise Unavailable("its job has ended, or its keeper has gone")
        if frame.channel in (Channel.OUTPUT, Channel.STDERR):
            write(frame.channel, frame.data)
        elif frame.channel is Channel.CONTROL and _is_end(news := frame.json()):
            return CommandEnd(news.get("exit_code"), news.get("signal"), news.get("error"))
    raise TimeoutError


def _is_end(news: Mapping[str, object]) -> bool:
    return "exit_code" in news or "signal" in news
