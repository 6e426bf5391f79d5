"""Serves the WebSocket on which a client opens a stream."""

from contextlib import suppress
from functools import partial
from typing import Any

from dibs.control.services.facade import Service
from dibs.control.services.people.authentication import Authenticator, Credentials, Identity
from dibs.model.streams import StreamClosed


async def serve_stream(
    service: Service,
    authenticator: Authenticator,
    credentials: Credentials,
    identity: Identity,
    receive: Any,
    send: Any,
) -> None:
    async def receive_message() -> bytes | None:
        message = await receive()
        if message["type"] != "websocket.receive":
            return None
        return message.get("bytes") or (message.get("text") or "").encode()

    async def send_message(message: bytes) -> None:
        try:
            await send({"type": "websocket.send", "bytes": message})
        except RuntimeError:  # what uvicorn and uvloop raise for a socket that is closing
            raise StreamClosed from None

    await receive()
    with suppress(OSError, RuntimeError):  # the client has hung up
        await send({"type": "websocket.accept"})
        is_admitted = partial(authenticator.still_admits, credentials, identity)
        await service.streams.serve(identity.user, is_admitted, receive_message, send_message)
        await send({"type": "websocket.close"})
