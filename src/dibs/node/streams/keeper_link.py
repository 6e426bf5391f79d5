"""The node's end of an attach or an exec, both of which the job's keeper serves on its socket."""

import asyncio
import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

from dibs.home import socket_address
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import Rejected, WrongState
from dibs.model.frames import Channel, Frame
from dibs.model.streams import Attach, Exec, Stream, size_in
from dibs.node.keeper.access import wire
from dibs.node.keeper.record import FIRST_WITH_SOCKET, Record
from dibs.node.runner import for_keeper
from dibs.node.streams.context import NodeContext
from dibs.node.streams.plumbing import PlainSocket, until_first_ends

_POLL_SECONDS = 0.01
# A record is missing both just before its job starts and after its end, so that gets less patience.
_RECORD_SECONDS, _START_SECONDS = 0.2, 10.0


async def serve_attach(node: NodeContext, ref: AttemptRef, request: Attach, stream: Stream) -> None:
    asked = {"source": request.source, "size": request.size, "offset": request.offset}
    await _relay(node, ref, asked, stream)


async def serve_exec(node: NodeContext, ref: AttemptRef, request: Exec, stream: Stream) -> None:
    asked = {
        "command": [for_keeper(word) for word in request.command],
        "env": {for_keeper(name): for_keeper(value) for name, value in request.env.items()},
        "shell": request.shell,
        "input": request.input,
        "size": request.size,
    }
    await _relay(node, ref, asked, stream)


async def _relay(
    node: NodeContext, ref: AttemptRef, asked: Mapping[str, object], stream: Stream
) -> None:
    path = f"{node.home.records_of(node.installation)}/{ref.handle}"
    keeper = PlainSocket(await _connect(path))

    async def send(kind: int, payload: bytes) -> None:
        with suppress(OSError):  # once the keeper reads no more, its last output is still to come
            await keeper.send(wire.framed(kind, payload))

    async def inward() -> None:
        await send(wire.CONTROL, json.dumps({**asked, "handle": ref.handle}).encode())
        while (frame := await stream.receive()) is not None:
            if frame.channel is Channel.RESIZE:
                frame = Frame(Channel.RESIZE, json.dumps(size_in(frame)).encode())
            await send(*frame)

    async def outward() -> None:
        received = bytearray()
        with suppress(ConnectionResetError):
            while piece := await keeper.receive():
                received += piece
                for kind, payload in wire.take_frames(received):
                    if kind == wire.REFUSAL:
                        raise Rejected(f"the job cannot be entered: {payload.decode()}")
                    await stream.send(Frame(Channel(kind), payload))

    with keeper.socket:
        await until_first_ends(inward(), outward())


async def _connect(record_path: str) -> socket.socket:
    """Connects to the record's keeper, which makes its socket only when it is asked to."""
    began = time.monotonic()
    while True:
        patience = _RECORD_SECONDS
        with suppress(FileNotFoundError), Record(record_path) as record:
            patience = _START_SECONDS
            if connection := _try_to_connect(record):
                return connection
        if (waited := time.monotonic() - began) > patience:
            raise WrongState("the job's command is not running on its node just now")
        await asyncio.sleep(max(_POLL_SECONDS, waited / 10))


def _try_to_connect(record: Record) -> socket.socket | None:
    if "ended_at" in (status := record.status()):
        raise WrongState("the job has ended")
    if not status or record.keeper_pid <= 0:
        return None
    if status.get("version", 0) < FIRST_WITH_SOCKET:
        raise Rejected(
            "the job was started by an earlier release of dibs, whose keeper cannot run a command "
            "beside it; jobs that start from now on can"
        )
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(wire.socket_path(record.path, record.keeper_pid)) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        record.request_socket()
        return None
    return connection
