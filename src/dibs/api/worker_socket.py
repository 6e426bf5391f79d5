"""Serves the WebSocket that workers dial. A worker's token opens no other route."""

from contextlib import suppress
from typing import Any

from msgspec import msgpack

from dibs.control.services.facade import Service
from dibs.control.services.people.authentication import Authenticator, Credentials
from dibs.model import worker_protocol
from dibs.model.errors import DibsError, TooManyTries, Unavailable


async def serve_worker(
    service: Service,
    authenticator: Authenticator,
    credentials: Credentials,
    scope: Any,
    receive: Any,
    send: Any,
) -> None:
    async def receive_frame() -> bytes | None:
        message = await receive()
        return (message.get("bytes") or b"") if message["type"] == "websocket.receive" else None

    async def send_frame(frame: bytes) -> None:
        await send({"type": "websocket.send", "bytes": frame})

    await receive()
    with suppress(OSError, RuntimeError):  # the worker has hung up
        if scope["path"] == worker_protocol.PATH:
            await send({"type": "websocket.accept"})
            try:
                worker_id = await authenticator.identify_worker(credentials)
            except DibsError as error:
                final = not isinstance(error, Unavailable | TooManyTries)
                await send_frame(msgpack.encode(worker_protocol.Refused(str(error), final)))
            else:
                address = scope["server"][0] if credentials.peer.over_tcp else None
                await service.serve_worker(worker_id, address, receive_frame, send_frame)
        await send({"type": "websocket.close"})
