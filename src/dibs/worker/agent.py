"""The agent: keeps one machine connected to its server, and carries out the server's messages."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any

from msgspec import DecodeError, msgpack
from msgspec.structs import replace
from websockets.asyncio.client import ClientConnection, connect, unix_connect
from websockets.exceptions import InvalidMessage, InvalidStatus, WebSocketException

from dibs.backends.local import LocalBackend
from dibs.backends.multiplexer import Multiplexer, SendQueue, keep_send_queue_short
from dibs.client.endpoint import Endpoint, Untrusted
from dibs.client.tls import check_pin, tls_context, untrusted
from dibs.model import worker_protocol as wire
from dibs.model.backend_messages import AttemptEnded, FilesErased, GpuFinding, NodeChanged, Report
from dibs.model.errors import DibsError, Unavailable
from dibs.model.runners import ServerAddress
from dibs.model.text import printable
from dibs.model.units import format_duration
from dibs.model.workers import Facts
from dibs.node.keeper import lease
from dibs.node.runner import lease_path
from dibs.worker.attempts import Attempts

log = logging.getLogger(__name__)

_encode, _decode = msgpack.Encoder().encode, msgpack.Decoder(wire.ToWorker).decode
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 3.0
_LONGEST_ANSWER_SECONDS = 15.0
_CLOCK_SLACK_SECONDS = 1.0
_CLOSE_SECONDS = 0.2


class Agent:
    def __init__(
        self,
        make_backend: Callable[[Callable[[Report], None]], LocalBackend],
        records: str,
        workdir: str,
        facts: Facts,
        address: str | None,
    ) -> None:
        self._facts, self._address, self._lease_path = facts, address, lease_path(records)
        self._outbox: SendQueue | None = None  # None until welcomed
        self._said_ready = False
        self._heartbeat, self._timeout = 30.0, 120.0
        self._beat_now, self._heard = asyncio.Event(), asyncio.Event()
        self._backend = make_backend(self._take_report)
        self._attempts = Attempts(self._backend, records, workdir)

    async def run(self, servers: Sequence[Endpoint], token: str) -> None:
        """Connects and reconnects until it is dismissed. Raises if it is refused for good."""
        sending = asyncio.create_task(self._attempts.keep_sending())
        pause, logged = _FIRST_PAUSE_SECONDS, dict[str, str]()
        self._backend.server_for = lambda _account: _address_for_jobs(servers)
        for server in cycle(servers):
            try:
                async with await dial(server, token, self._patience) as connection:
                    dismissal = await self._run_connection(connection)
                break
            except (ServerUnavailable, OSError, WebSocketException) as error:
                if self._outbox is not None:
                    pause, logged = _FIRST_PAUSE_SECONDS, {}
                cause = printable(str(error) or "it does not answer")
                if logged.get(server.url) != cause:
                    logged[server.url] = cause
                    log.warning("%s: %s; jobs run on, and this keeps trying", server.url, cause)
            finally:
                self._outbox = None
                self._attempts.disconnect()
            await asyncio.sleep(pause * random.uniform(0.5, 1) / len(servers))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS, self._timeout / 8)
        log.info("leaving: %s", printable(dismissal))
        self._attempts.reconcile((), None)
        while self._attempts.handles():
            await asyncio.sleep(0.05)
        sending.cancel()

    @property
    def _patience(self) -> float:
        """Seconds to wait for an answer: few enough to reconnect before the lease runs out."""
        return min(self._timeout / 4, _LONGEST_ANSWER_SECONDS)

    async def _run_connection(self, connection: ClientConnection) -> str:
        """Greets the server and serves it. Returns the reason for a dismissal, or raises."""
        backend = self._backend
        address = self._address or _own_address(connection)
        facts = replace(self._facts, address=address, dialled=_dialled_address(connection))
        asked_at = lease.now()
        ports = tuple(backend.busy_ports())
        hello = wire.Hello(facts, backend.node, self._attempts.handles(), ports)
        with suppress(WebSocketException):  # a refusal may have come first
            await connection.send(_encode(hello))
        first = await asyncio.wait_for(_receive(connection), max(self._patience, 1.0))
        if isinstance(first, wire.Dismissed):
            return first.reason
        if not isinstance(first, wire.Welcome):
            raise ServerUnavailable("it answered out of turn")
        log.info("joined as %s", printable(first.name))
        streams = Multiplexer(outbox := SendQueue())
        # Attempts that the server gave up are stopped before a new lease could let them run on.
        self._attempts.reconcile(first.attempts, outbox.put, first.left_alone)
        self._renew(asked_at, first.heartbeat, first.timeout)
        self._compare_clocks(asked_at, first.server_time)
        # Set only after reconciling, or an end found there would report readiness too soon.
        self._outbox, self._said_ready = outbox, False
        self._describe()
        work = (
            self._receive_messages(connection, streams),
            self._send_messages(connection, outbox),
            self._send_heartbeats(outbox),
        )
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            # Even if the connection has closed, the server's last messages must be read.
            await asyncio.wait(tasks[:1], timeout=0.1)
            return (tasks[0] if tasks[0].done() else done.pop()).result()
        except OSError:
            connection.transport.abort()
            raise
        finally:
            streams.end_all(Unavailable("the connection to the server was lost"))
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _receive_messages(self, connection: ClientConnection, streams: Multiplexer) -> str:
        while True:
            message = await _receive(connection)
            self._heard.set()
            match message:
                case wire.Start(launch):
                    self._attempts.start(launch)
                case wire.Retime(handle, seconds):
                    self._attempts.retime(handle, seconds)
                case wire.Stop(handle):
                    self._attempts.stop(handle)
                case wire.Stored() as stored:
                    self._attempts.stored(stored)
                case wire.Release(handle):
                    self._attempts.release(handle)
                case wire.StreamOpen(number, handle, request):
                    streams.accept(number, partial(self._attempts.serve_stream, handle, request))
                case wire.StreamData() | wire.StreamCredit() | wire.StreamEnd():
                    streams.take(message)
                case wire.Heard(None):
                    self._beat_now.set()
                case wire.Heard(float(sent_at), heartbeat, timeout, server_time, log_limits):
                    self._renew(sent_at, heartbeat, timeout)
                    self._compare_clocks(sent_at, server_time)
                    self._attempts.remove_kept_logs(log_limits)
                case wire.Dismissed(reason):
                    return reason

    async def _send_messages(self, connection: ClientConnection, outbox: SendQueue) -> str:
        await outbox.deliver(connection.send)
        raise ServerUnavailable("the connection was closed")

    async def _send_heartbeats(self, outbox: SendQueue) -> str:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._beat_now.wait(), self._heartbeat)
            self._beat_now.clear()
            self._heard.clear()
            use, ports = dict(self._backend.gpu_use), tuple(self._backend.busy_ports())
            used = self._attempts.resource_use()
            outbox.put(wire.Heartbeat(lease.now(), self._timeout, use, ports, used))
            await asyncio.wait_for(self._heard.wait(), self._patience)

    def _renew(self, granted_at: float, heartbeat: float, timeout: float) -> None:
        if (heartbeat, timeout) != (self._heartbeat, self._timeout):
            self._beat_now.set()  # so that the server learns which lease is held
        self._heartbeat, self._timeout = heartbeat, timeout
        try:
            lease.renew(self._lease_path, granted_at, timeout)
        except OSError as error:
            log.error("cannot renew the lease, so fenced jobs will stop: %s", error)

    def _compare_clocks(self, asked_at: float, server_time: float | None) -> None:
        """Notes how far this clock is off, since usage and budgets go by the server's time."""
        if server_time is None:
            return
        behind, margin = server_time - time.time(), lease.now() - asked_at + _CLOCK_SLACK_SECONDS
        if abs(behind - self._attempts.clock_behind) > margin:
            self._attempts.clock_behind = behind
            by = format_duration(round(abs(behind)))
            log.warning("this machine's clock is %s off the server's, whose times count", by)

    def _take_report(self, report: Report) -> None:
        if isinstance(report, AttemptEnded):
            self._attempts.ended(report)
        elif isinstance(report, FilesErased):
            self._attempts.erased(report.job_ids)
        elif isinstance(report, GpuFinding) and self._outbox is not None:
            self._outbox.put(wire.Found(report))
        if isinstance(report, NodeChanged) or not self._said_ready:
            self._describe()

    def _describe(self) -> None:
        if self._outbox is not None and not self._attempts.has_running_stale:
            self._said_ready = True
            self._outbox.put(wire.Described(self._backend.node))


async def _receive(connection: ClientConnection) -> wire.ToWorker:
    try:
        message: wire.ToWorker = _decode(await connection.recv(decode=False))
    except DecodeError as error:
        raise DibsError(
            f"cannot read what the server sent ({error}); install its release of dibs"
        ) from None
    if isinstance(message, wire.Refused):
        raise (DibsError if message.final else ServerUnavailable)(message.reason)
    return message


class ServerUnavailable(Exception):
    """The server cannot take the worker just now."""


class _DirectConnect(connect):
    """Follows no redirect, which would take the token to a server that nobody named."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


def _pinned_to(server: Endpoint) -> type[ClientConnection]:
    class PinnedConnection(ClientConnection):
        """Checks the pin before the opening request, which holds the token, is sent."""

        async def handshake(self, *args: Any, **kwargs: Any) -> None:
            check_pin(server, self.transport.get_extra_info("ssl_object"))
            await super().handshake(*args, **kwargs)

    return PinnedConnection


async def dial(server: Endpoint, token: str, patience: float) -> ClientConnection:
    scheme = "wss" if server.tls else "ws"
    url = f"{scheme}://{server.host}:{server.port}{server.prefix}{wire.PATH}"
    options: dict[str, Any] = {
        "additional_headers": {wire.TOKEN_HEADER: token, wire.PROTOCOL_HEADER: str(wire.PROTOCOL)},
        "open_timeout": max(patience, 1.0),
        "close_timeout": _CLOSE_SECONDS,
        "max_size": None,  # a launch refused as too large would be sent again for ever
        "ping_interval": None,
        "compression": None,
        "proxy": None,
    }
    try:
        if server.socket_path:
            return await unix_connect(server.socket_path, url, **options)
        if server.tls:
            options |= {"ssl": tls_context(server), "create_connection": _pinned_to(server)}
        connection = await _DirectConnect(url, **options)
        keep_send_queue_short(connection.transport.get_extra_info("socket"))
        return connection
    except Untrusted as error:
        raise ServerUnavailable(str(error)) from None
    except ssl.SSLCertVerificationError as error:
        raise ServerUnavailable(str(untrusted(server, error))) from None
    except ssl.SSLError as error:
        raise ServerUnavailable(
            f"TLS failed ({error.reason}); if it serves none, write http://"
        ) from None
    except InvalidMessage:
        hint = "" if server.tls else "; if it serves TLS, write https://"
        raise ServerUnavailable(f"it gave no HTTP answer{hint}") from None
    except InvalidStatus as error:
        status = error.response.status_code
        if status == 503:
            raise ServerUnavailable("it is a standby, or cannot serve just now") from None
        raise ServerUnavailable(
            f"it answered {status}; the URL must be the root of dibs, and any proxy must pass "
            "WebSockets on"
        ) from None


def _address_for_jobs(servers: Sequence[Endpoint]) -> ServerAddress:
    return {
        "url": ",".join(server.url for server in servers),
        "fingerprints": list(servers[0].fingerprints),
        "ca_cert": servers[0].ca_cert,
        "plain_http": servers[0].plain_http,
    }


def _dialled_address(connection: ClientConnection) -> str | None:
    address = connection.remote_address
    return str(address[0]) if isinstance(address, tuple) else None


def _own_address(connection: ClientConnection) -> str:
    """Returns the connection's local address, the best guess at one that other nodes can reach."""
    address = connection.local_address
    return str(address[0]) if isinstance(address, tuple) else "127.0.0.1"
