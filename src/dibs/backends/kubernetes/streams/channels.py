"""Kubernetes' channel protocol, by which it carries exec, attach and forwarded ports.

Each message of a WebSocket begins with a byte that says which channel the rest belongs to.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlencode

import httpx2
import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.typing import Subprotocol

from dibs.backends.kubernetes.api import SECONDS_TO_ANSWER, Api, KubeError, check_reply
from dibs.node.streams.plumbing import read_no_tls_ahead

STDIN, STDOUT, STDERR, STATUS, RESIZE = range(5)
_CLOSE = 255
# Only the fifth version can end one channel, and so the input. Kubernetes has it since 1.30.
_V5, _V4 = Subprotocol("v5.channel.k8s.io"), Subprotocol("v4.channel.k8s.io")
_HEARTBEAT_SECONDS = 30.0
_MOST_WAITING_MESSAGES = 8  # of 32 KiB at most; beyond that, the sender has to wait

# What the kubelet and the runtimes say of a container that has ended.
NO_CONTAINER = re.compile(
    r"container (\S+ )?not (found|created|running)|CONTAINER_EXITED|failed to load task"
    r"|completed pod|stopped (state|container)|sandbox .* is (closed|not running)"
)

Query = Sequence[tuple[str, str | int]]


class _Cause(msgspec.Struct):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct):
    causes: tuple[_Cause, ...] = ()


class _Outcome(msgspec.Struct):
    status: str = ""
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class PodChannels:
    """One open connection to a Pod."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._silent_since: float | None = None  # None unless `receive` is waiting

    @property
    def was_closed_by_pod(self) -> bool:
        """Whether the far end has closed it in good order, and first."""
        protocol = self._socket.protocol
        return protocol.close_rcvd is not None and protocol.close_rcvd_then_sent is not False

    async def send(self, channel: int, data: bytes) -> None:
        """Sends once there is room. That the connection has ended is for `receive` to tell."""
        with suppress(ConnectionClosed):
            await self._socket.send(bytes([channel]) + data)

    async def resize(self, rows: int, columns: int) -> None:
        await self.send(RESIZE, msgspec.json.encode({"Height": rows, "Width": columns}))

    def require_end_of_input(self) -> None:
        if self._socket.subprotocol != _V5:
            raise KubeError("piped input needs Kubernetes 1.30 or newer, to give it an end", 400)

    async def end_input(self) -> None:
        await self.send(_CLOSE, bytes([STDIN]))

    async def receive(self) -> tuple[int, bytes] | None:
        """Returns the next channel and its bytes, or None at the end."""
        self._silent_since = time.monotonic()
        try:
            while len(message := await self._socket.recv(decode=False)) < 2:
                pass  # the API server greets with an empty message on one channel or another
        except ConnectionClosed:
            return None
        self._silent_since = None
        return message[0], message[1:]

    async def close_when_silent(self, seconds: float) -> None:
        """Closes behind all that was sent, once `receive` has had to wait that long from now on."""
        await asyncio.sleep(seconds)
        while not self._silent_since or time.monotonic() - self._silent_since < seconds:
            await asyncio.sleep(seconds / 4)
        await self._socket.close()

    async def keep_alive(self) -> None:
        """Sends empty messages, since Kubernetes ends a silent connection in spite of pings."""
        with suppress(ConnectionClosed):
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                await self._socket.send(b"")


def exit_code_in(status: bytes) -> int:
    """Returns the exit code that the status channel gave. Raises KubeError for its own failure."""
    try:
        outcome = msgspec.json.decode(status, type=_Outcome)
    except msgspec.DecodeError:
        raise KubeError(status.decode(errors="replace"), 500) from None
    if outcome.status == "Success":
        return 0
    for cause in outcome.details.causes:
        if cause.reason == "ExitCode" and cause.message.isdecimal():
            return int(cause.message)
    raise KubeError(outcome.message.replace("Internal error occurred: ", ""), 500)


def explain(error: KubeError) -> str:
    """Returns the cause of a connection's failure, with the remedy for a right that is lacking."""
    if error.status == 403:
        return f"{error}; an admin can grant that by applying deploy/rbac.yaml again"
    return str(error)


@asynccontextmanager
async def open_channels(api: Api, pod: str, part: str, query: Query) -> AsyncIterator[PodChannels]:
    """Connects to a Pod's `exec`, `attach` or `portforward`. Raises KubeError if it cannot."""
    api.require_active()
    url = f"{api.server.rstrip('/')}{api.path('pods', pod, part)}?{urlencode(query)}"
    # Ports have no fifth version, and the runtime refuses an offer that begins with it.
    versions = [_V4] if part == "portforward" else [_V5, _V4]
    with api.translating():
        socket = await _signed_handshake(api, url, versions)
    read_no_tls_ahead(socket.transport)
    channels = PodChannels(socket)
    heartbeat = asyncio.create_task(channels.keep_alive())
    try:
        yield channels
    finally:
        heartbeat.cancel()
        # A closing handshake would wait behind whatever the Pod has not read.
        socket.transport.abort()


async def _signed_handshake(api: Api, url: str, versions: list[Subprotocol]) -> ClientConnection:
    """Connects with lightkube's credentials, which it renews when it is shown a refusal."""
    signing = (api.auth or httpx2.Auth()).async_auth_flow(httpx2.Request("GET", url))
    try:
        request = await anext(signing)
        while True:
            answer = await _handshake(api, request, versions)
            if isinstance(answer, ClientConnection):
                return answer
            try:
                request = await signing.asend(answer)
            except StopAsyncIteration:
                check_reply(answer)
                raise KubeError(f"{api.server} did not open a WebSocket", 502) from None
    finally:
        await signing.aclose()


async def _handshake(
    api: Api, request: httpx2.Request, versions: list[Subprotocol]
) -> ClientConnection | httpx2.Response:
    bearer = request.headers.get("Authorization")
    try:
        return await connect(
            "ws" + str(request.url).removeprefix("http"),
            ssl=api.tls if request.url.scheme == "https" else None,
            subprotocols=versions,
            additional_headers={"Authorization": bearer} if bearer else None,
            compression=None,
            open_timeout=SECONDS_TO_ANSWER,
            ping_interval=None,  # no pong comes while the Pod leaves its input unread
            close_timeout=None,
            max_queue=_MOST_WAITING_MESSAGES,
        )
    except InvalidStatus as refusal:
        return httpx2.Response(refusal.response.status_code, content=bytes(refusal.response.body))
    except WebSocketException as error:
        raise KubeError(f"no answer from {api.server}: {error}") from None
