"""Checks that the server that commands would use is there, ready, and knows the caller."""

import shlex
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from dibs import __version__
from dibs.client.connection import Connection, ServerAway
from dibs.client.endpoint import Endpoint, Untrusted, find_endpoints
from dibs.client.logind import logout_warning
from dibs.doctor.check import Finding, fail, ok, warn
from dibs.home import Home, read_server_lock
from dibs.model.errors import DatabaseAway, DibsError, Standby, Unauthenticated, Unavailable
from dibs.model.text import listing

PATIENCE_SECONDS = 10.0

_NAMED_BY = "correct DIBS_URL or DIBS_TOKEN, or run `dibs login URL`"
_REMEDY_FOR: dict[type[DibsError], str] = {
    ServerAway: f"start the server there, and check the network and its --host; or {_NAMED_BY}",
    Standby: "name every server of this database in DIBS_URL, with commas between them",
    DatabaseAway: "bring PostgreSQL back; the server then recovers by itself",
    Unavailable: "run `dibs doctor` as the server's account; a full disk is the usual cause",
    Untrusted: "get the fingerprint from an admin, and run `dibs login URL --fingerprint ...`",
    Unauthenticated: "get a token from an admin, and run `dibs login URL`",
}


class ServerCheck:
    def __init__(self) -> None:
        self.clock_ahead: float | None = None  # seconds by which this machine leads the server

    def run(self) -> list[Finding]:
        try:
            endpoints = find_endpoints()
        except DibsError as error:
            return [fail(str(error), _NAMED_BY)]
        active: list[Finding] = []
        troubles: list[tuple[Endpoint, DibsError]] = []
        for endpoint in endpoints:
            try:
                active += list(self._examine(endpoint))
            except DibsError as error:
                troubles.append((endpoint, error))
        # A server that asks for a token is active, so a standby beside it is no fault.
        if any(isinstance(error, Unauthenticated) for _, error in troubles):
            troubles = [each for each in troubles if not isinstance(each[1], Standby)]
        return active + [_judge(*trouble, others_serve=bool(active)) for trouble in troubles]

    def _examine(self, endpoint: Endpoint) -> Iterator[Finding]:
        connection = Connection([endpoint._replace(has_peers=False)], print, may_start=False)

        def ask(path: str) -> Any:
            return connection.get_once(path, PATIENCE_SECONDS)

        asked = time.time()
        try:
            theirs = datetime.fromisoformat(ask("/healthz")["time"]).timestamp()
        except (KeyError, TypeError, ValueError):  # many programs have that route
            raise DibsError(f"{endpoint.url} answers, but not as a dibs server does") from None
        # The server read its clock during the request, so only a gap beyond that is certain.
        self.clock_ahead = min(max(theirs, asked), time.time()) - theirs
        ask("/readyz")
        info, me = ask("/api/v1/server"), ask("/api/v1/me")
        yield ok(f"{endpoint.url} is ready, and knows you as {me['name']} ({me['role']})")
        if info["version"] != __version__:
            yield warn(
                f"the server runs dibs {info['version']}, and this is {__version__}",
                "install the newer on both, and run `dibs server restart`; jobs run on",
            )
        yield from _of_nodes(ask("/api/v1/nodes")["nodes"])


def _of_nodes(nodes: list[dict[str, Any]]) -> Iterator[Finding]:
    if offline := [n["name"] for n in nodes if n["status"] == "offline" and n["place"] != "local"]:
        yield warn(f"offline: {listing(offline)}", "`dibs node list` says more; start each again")
    faulty = [
        (n["name"], d["index"], d["fault"]) for n in nodes for d in n["devices"] if d["fault"]
    ]
    if faulty:
        described = [f"{name} GPU {index} ({fault})" for name, index, fault in faulty]
        name, index, _ = faulty[0]
        yield warn(
            f"faulty, and not handed out: {listing(described)}",
            "run `dibs doctor` there, and see `dmesg`; once a rested card or one with an Xid is "
            f"mended, `dibs node resume {shlex.quote(name)} --gpu {index}` gives it back",
        )


def _judge(endpoint: Endpoint, error: DibsError, others_serve: bool) -> Finding:
    if endpoint.home and isinstance(error, ServerAway):
        return _of_personal_server(endpoint.home, error)
    if others_serve and isinstance(error, Standby):
        return ok(f"{endpoint.url} is a standby")
    found = str(error) if endpoint.url in str(error) else f"{endpoint.url}: {error}"
    return (warn if others_serve else fail)(found, _REMEDY_FOR.get(type(error), _NAMED_BY))


def _of_personal_server(home: Home, error: ServerAway) -> Finding:
    try:
        held, note = read_server_lock(home.server_lock)
    except DibsError as refusal:
        return fail(str(refusal), "use the account that it belongs to, or another DIBS_HOME")
    if held:
        return fail(
            f"the server (pid {note.get('pid')}) runs, but does not answer ({error})",
            f"unless it is just starting, `kill -9 {note.get('pid', 'PID')}` and "
            "`dibs server start`; jobs run on",
        )
    if note:
        return warn(
            "the server was killed, so no waiting job starts",
            f"`dibs status` starts it as it was; {home.server_log} may say what happened",
        )
    if danger := logout_warning():
        return warn(f"none runs, and if one is started from here, {danger}", "use a systemd unit")
    return ok("none runs; the first command that needs one starts it")
