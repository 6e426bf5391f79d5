"""Identifies each request's caller, and checks the size of its body, before any route sees it."""

import os
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote

from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import json

from dibs.api import job_rights
from dibs.api.errors import Problem, headers_for, status_of
from dibs.api.monitoring import PROBE_PATHS
from dibs.api.stream_socket import serve_stream
from dibs.api.worker_socket import serve_worker
from dibs.control.services.facade import Service
from dibs.control.services.people.authentication import Authenticator, Credentials
from dibs.model.cloud import WEBHOOK_PATH
from dibs.model.errors import DibsError, Invalid, Malformed, TooLarge
from dibs.model.frames import STREAM_PATH
from dibs.model.size_limits import MAX_BATCH_BYTES, MAX_BODY_BYTES, check_json_nesting

# The server's protocol class puts a `Peer` under this key of the scope's state.
PEER = "dibs_peer"

_LARGE_BODY_PATHS = ("/api/v1/batches", "/api/v1/queues")
# These need no token. Replicate's webhook carries a signature instead.
_OPEN_TO_ALL = {("POST", WEBHOOK_PATH), *(("GET", path) for path in PROBE_PATHS)}
_ALWAYS_SENT = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, service: Service, authenticator: Authenticator, home: str
    ) -> None:
        self._app, self._service, self._authenticator = app, service, authenticator
        self._home_header = b"dibs-home", quote(os.fsencode(home)).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        credentials, method, cut_off = credentials_of(scope), scope.get("method"), False

        async def send_guarded(message: Any) -> None:
            """Sends a message. A stream can outlive its token, so each chunk is checked again."""
            nonlocal cut_off
            if cut_off:
                return
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_ALWAYS_SENT]
                # With this header the owner's client finds the socket, where it needs no token.
                if message["status"] == 401 and self._authenticator.is_personal:
                    message["headers"].append(self._home_header)
            elif message.get("more_body") and not self._authenticator.still_admits(
                credentials, scope["auth"]
            ):
                cut_off, message = True, {**message, "body": b"", "more_body": False}
            await send(message)

        self._service.catch_up()
        if method is None and scope["path"] == STREAM_PATH:
            return await self._open_stream(credentials, receive, send)
        if method is None:  # any other WebSocket
            return await serve_worker(
                self._service, self._authenticator, credentials, scope, receive, send
            )
        try:
            if (method, scope["path"]) not in _OPEN_TO_ALL:
                scope["auth"] = await self._authenticator.identify(credentials)
                scope["user"] = scope["auth"].user
            body = await _read_body(scope["path"], credentials.headers, receive)
            if "auth" in scope and (job := scope["auth"].job):
                job_rights.check_request(job, str(method), scope["path"], body or b"")
        except DibsError as error:
            return await refuse(error, send_guarded)
        if body is None:
            return None
        return await self._app(scope, replaying(body, receive), send_guarded)

    async def _open_stream(self, credentials: Credentials, receive: Receive, send: Any) -> None:
        """Serves a stream's WebSocket, or answers its handshake as a refused request would be.

        A page can add no header to a WebSocket, so it has only a session's cookie to offer, and
        that is never enough.
        """

        async def deny(message: Any) -> None:
            if message.get("status") == 401 and self._authenticator.is_personal:
                message["headers"].append(self._home_header)
            await send({**message, "type": f"websocket.{message['type']}"})

        try:
            identity = await self._authenticator.identify(credentials)
            if identity.job:
                job_rights.check_request(identity.job, "GET", STREAM_PATH, b"")
        except DibsError as error:
            return await refuse(error, deny)
        return await serve_stream(
            self._service, self._authenticator, credentials, identity, receive, send
        )


def replaying(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that first gives the body, which has already been read."""
    unread: list[Any] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Any:
        return unread.pop() if unread else await receive()

    return replay


def credentials_of(scope: Scope) -> Credentials:
    headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
    return Credentials(scope["state"][PEER], headers)


async def _read_body(path: str, headers: Mapping[str, str], receive: Receive) -> bytes | None:
    """Returns the whole body, or None if the client left before it had sent it all."""
    limit = MAX_BATCH_BYTES if path.rstrip("/") in _LARGE_BODY_PATHS else MAX_BODY_BYTES
    too_large = TooLarge(f"the request's body is larger than the limit of {limit // 2**20} MiB")
    if int(headers.get("content-length", 0)) > limit:
        raise too_large
    body, more = bytearray(), True
    while more:
        message = cast(dict[str, Any], await receive())
        if message["type"] != "http.request":
            return None
        body += message["body"]
        more = message.get("more_body", False)
        if len(body) > limit:
            raise too_large
    whole = bytes(body)
    try:
        check_json_nesting(whole, "the request's body")
    except Invalid as error:
        raise Malformed(str(error)) from None
    return whole


async def refuse(error: DibsError, send: Send) -> None:
    await send_json(status_of(error), Problem(str(error), error.code), send)


async def send_json(status: int, content: object, send: Send) -> None:
    body = json.encode(content)
    headers = {"content-type": "application/json", "content-length": str(len(body))}
    encoded = [(k.encode(), v.encode()) for k, v in (headers | headers_for(status)).items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body, "more_body": False})
