"""Requests to a server: starting a personal one if need be, and repeating what is safe to."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from dibs import __version__
from dibs.client.endpoint import Endpoint, Untrusted, socket_behind
from dibs.client.http import Exchange
from dibs.home import TEAM_SOCKET, read_server_lock
from dibs.model.errors import (
    DatabaseAway,
    DibsError,
    Invalid,
    Malformed,
    NotFound,
    Standby,
    Unavailable,
    error_from_wire,
)

_REPLY_SECONDS = 120
_SILENCE_SECONDS, _PROBE_SECONDS = 0.8, 0.8
_REPEATS = 3
_SERVER = "/api/v1/server"
_FAILOVER_SECONDS = 45
_RECONNECT_SECONDS = 0.25
# A killed server is started again only after this, as its killer may be about to do that.
_REVIVE_AFTER_SECONDS = 10
_UNRESERVED = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~")

Query = Mapping[str, object]
T = TypeVar("T")


class ServerAway(Unavailable):
    """The server could not be reached, or hung up."""


_TRANSIENT = (ServerAway, Standby, DatabaseAway)


class Connection:
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        say: Callable[[str], None],
        may_start: bool,
        patient: bool = True,
        remarks_on_silence: bool = False,
    ) -> None:
        """A `patient` connection rides out a failover, or an outage of the database."""
        self._endpoints, self._say, self._may_start = list(endpoints), say, may_start
        self._patient, self._remarks_on_silence = patient, remarks_on_silence

    @property
    def endpoint(self) -> Endpoint:
        """The endpoint that answered last, or is to be tried next."""
        return self._endpoints[0]

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", path, query=query)

    def get_once(self, path: str, seconds: float, **query: object) -> Any:
        """Sends one GET with a short timeout, for callers that report an absent or hung server."""

        def ask() -> Any:
            with self._exchange("GET", path, query, {}, None, seconds) as reply:
                return self._decode(reply)

        return self._try_each(ask)

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        deadline: float = float("inf"),
        idempotency_key: str | None = None,
        reply_seconds: float | None = _REPLY_SECONDS,
    ) -> Any:
        """Returns a request's reply. A write has an idempotency key, so it is safe to repeat."""
        key = idempotency_key or new_idempotency_key()
        headers = {} if method == "GET" else {"Idempotency-Key": key}
        sent = threading.Event()
        try:
            ask = partial(self._ask, method, path, query, headers, body, reply_seconds, sent)
            return self._ride_out(ask, deadline)
        except KeyboardInterrupt:
            if sent.is_set():
                self._say("Ctrl-C does not take back the request, which the server may carry out")
            raise
        except ServerAway as error:
            if not sent.is_set():
                raise
            raise ServerAway(f"{error}; the request was sent, and may have taken effect") from None
        except (Invalid, Malformed, NotFound) as error:
            is_unknown = "there is no field" in str(error) or "there is no route" in str(error)
            if is_unknown and path != _SERVER and (advice := self.release_advice()):
                raise type(error)(f"{advice} ({error})") from None
            raise

    def release_advice(self) -> str | None:
        """Returns what to do about a server of another release; None if it is of this one."""
        if (version := self.get(_SERVER)["version"]) == __version__:
            return None
        return (
            f"the server is dibs {version} and this client is {__version__}, so run "
            "`dibs server restart` from the newer one, which leaves jobs running"
        )

    @contextmanager
    def stream(self, path: str, query: Query) -> Iterator[tuple[dict[str, str], Iterator[bytes]]]:
        """Sends a GET, and gives the reply's headers, and its body as it comes."""

        def chunks(reply: Exchange) -> Iterator[bytes]:
            with self._reporting():
                yield from reply.body()

        def begin() -> Exchange:
            with ExitStack() as unless_refused:
                exchange = self._exchange("GET", path, query, {}, None, None)
                if (reply := unless_refused.enter_context(exchange)).status != 200:
                    self._decode(reply)
                stack.push(unless_refused.pop_all())
                return reply

        with ExitStack() as stack:
            reply = self._ride_out(begin) if self.endpoint.has_peers else begin()
            yield reply.headers, chunks(reply)

    def with_socket(self, handshake: Callable[[socket.socket, Endpoint], T]) -> T:
        """Connects, and returns what `handshake` makes of the socket. It may be called again."""

        def connect() -> T:
            connection = self._connect().detach()
            with self._reporting():
                made = handshake(connection, self.endpoint)
            self._may_start = False
            return made

        return self._ride_out(connect)

    def await_return(self, deadline: float = float("inf"), quietly: bool = False) -> None:
        """Waits out a restart. A server that was stopped on purpose is left stopped."""
        if not quietly:
            self._say("the server is away; jobs go on, and this waits for it to return")
        home, since = self.endpoint.home, time.monotonic()
        while time.monotonic() < deadline:
            time.sleep(_RECONNECT_SECONDS)
            if home and time.monotonic() - since > _REVIVE_AFTER_SECONDS:
                held, note = read_server_lock(home.server_lock)
                self._may_start = not held and bool(note.get("background"))
            try:
                self._try_each(lambda: self._ask("GET", "/api/v1/server", None, {}, None))
                return
            except Unavailable:
                continue

    def _ride_out(self, request: Callable[[], T], deadline: float = float("inf")) -> T:
        repeats = 0
        while True:
            try:
                return self._try_each(request)
            except _TRANSIENT as error:
                repeats += 1
                deadline = min(deadline, time.monotonic() + _FAILOVER_SECONDS)
                may_pass = self.endpoint.has_peers or isinstance(error, DatabaseAway)
                waits = self._patient and may_pass and time.monotonic() < deadline
                if repeats > _REPEATS and not waits:
                    raise
                if repeats == _REPEATS + 1:
                    self._say(f"{error}; trying again")
            time.sleep(_RECONNECT_SECONDS)

    def _try_each(self, request: Callable[[], T]) -> T:
        """Moves on from each server that is away, is not the active one, or is not trusted."""
        troubles, may_pass = [], False
        for _ in range(len(self._endpoints)):
            try:
                return request()
            except (*_TRANSIENT, Untrusted) as error:
                if not self.endpoint.has_peers:
                    raise
                may_pass |= not isinstance(error, Untrusted)
                named = isinstance(error, ServerAway | Untrusted)
                troubles.append(str(error) if named else f"{self.endpoint.url}: {error}")
                first, *others = self._endpoints  # a new list, since threads may share this
                self._endpoints = [*others, first]
        if not may_pass:
            raise Untrusted("; ".join(troubles))
        raise ServerAway(f"no server is active: {'; '.join(troubles)}")

    def _ask(
        self,
        method: str,
        path: str,
        query: Query | None,
        headers: dict[str, str],
        body: object,
        seconds: float | None = _REPLY_SECONDS,
        sent: threading.Event | None = None,
    ) -> Any:
        with self._exchange(method, path, query, headers, body, seconds, sent) as reply:
            return self._decode(reply)

    @contextmanager
    def _exchange(
        self,
        method: str,
        path: str,
        query: Query | None,
        headers: dict[str, str],
        body: object,
        timeout: float | None,
        sent: threading.Event | None = None,
    ) -> Iterator[Exchange]:
        """Sends a request. `sent` is set once a write may have reached the server."""
        headers = {"Content-Type": "application/json", **headers}
        if self.endpoint.token:
            headers["Authorization"] = f"Bearer {self.endpoint.token}"
        content = b"" if body is None else json.dumps(body).encode()
        target = path + _query_string(query or {})
        with ExitStack() as stack:
            exchange = stack.enter_context(self._connect())
            if sent and method != "GET":
                sent.set()
            # A long poll is meant to be silent for as long as it says.
            with self._reporting(), self._remarking_on_silence((query or {}).get("timeout", 0)):
                exchange.send(method, target, headers, content, timeout)
                if own := self._own_socket(exchange):
                    exchange = stack.enter_context(Exchange(Endpoint(self.endpoint.url, own)))
                    exchange.send(method, target, headers, content, timeout)
            if method == "GET":
                # From here on a command only watches, and must not undo a `server stop`.
                self._may_start = False
            yield exchange

    def _own_socket(self, reply: Exchange) -> str | None:
        """Returns the socket to ask instead, if the caller's own server wants a token on TCP."""
        home = reply.headers.get("dibs-home")
        if reply.status != 401 or not home or self.endpoint.token or not reply.address:
            return None
        return socket_behind(reply.address, home)

    def _connect(self) -> Exchange:
        with self._reporting():
            try:
                if self.endpoint.socket_path:
                    return Exchange(self.endpoint)
                with self._remarking_on_silence(0):
                    return Exchange(self.endpoint)
            except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
                if not (self._may_start and self.endpoint.home):
                    raise
            from dibs.client.background import start_personal_server

            start_personal_server(self.endpoint.home, self._say)
            return Exchange(self.endpoint)

    @contextmanager
    def _remarking_on_silence(self, expected_seconds: object) -> Iterator[None]:
        """Says once what is being waited for, if the server answers neither this nor a probe."""
        if not self._remarks_on_silence:
            yield
            return
        endpoint, is_over, speaking = self.endpoint, threading.Event(), threading.Lock()

        def watch() -> None:
            if is_over.wait(float(str(expected_seconds)) + _SILENCE_SECONDS):
                return
            answered = threading.Event()
            threading.Thread(target=_probe, args=(endpoint, answered), daemon=True).start()
            if answered.wait(_PROBE_SECONDS):
                return
            with speaking:
                if not is_over.is_set():
                    self._remarks_on_silence = False
                    self._say(f"waiting for the server at {endpoint.url}, which does not answer")

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            with speaking:  # Python aborts if it exits while a daemon thread is printing
                is_over.set()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or str(error)
            if self.endpoint.socket_path == TEAM_SOCKET:
                cause += "; it is the lab's queue, which root starts with `dibs server start`"
            raise ServerAway(f"cannot reach the server at {self.endpoint.url}: {cause}") from None

    def _decode(self, reply: Exchange) -> Any:
        with self._reporting():
            content = b"".join(reply.body())
        try:
            answer = json.loads(content)
        except ValueError:
            answer = None
        if isinstance(answer, dict):
            if 200 <= reply.status < 300:
                return answer
            if "code" in answer and "detail" in answer:
                raise error_from_wire(answer["code"], str(answer["detail"]))
        kind = ServerAway if reply.status in (502, 503, 504) else DibsError
        raise kind(f"{self.endpoint.url} answered {reply.status}, and not as a dibs server does")


def _probe(endpoint: Endpoint, answered: threading.Event) -> None:
    """Sets the event if the server answers at all, so that it is only slow with a large request."""
    with suppress(OSError, DibsError), Exchange(endpoint) as exchange:
        exchange.send("GET", "/healthz", {}, b"", _PROBE_SECONDS)
        answered.set()


def new_idempotency_key() -> str:
    """Returns a unique key. It begins with the time, so the server's index grows at its end."""
    return f"{time.time_ns():x}{os.urandom(10).hex()}"


def percent_encode(text: str) -> str:
    raw = text.encode("utf-8", "replace")
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in raw)


def _query_string(query: Query) -> str:
    pairs = [
        f"{name}={percent_encode(str(item).lower() if isinstance(item, bool) else str(item))}"
        for name, value in query.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if item is not None
    ]
    return "?" + "&".join(pairs) if pairs else ""
