"""Checks apprise's connections and file access, for the one request that this process runs.

A URL can steer apprise in many ways (`?smtp=`, `?port=`, a second `@`, a service's own discovery),
so the URL is not what is judged: each connection is, as it is about to be made. A breach ends the
process there and then, where no `except` in a plugin can overrule it.
"""

import mimetypes
import os
import socket
import sys
import zoneinfo
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import urlparse

import apprise
import certifi
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from requests.utils import select_proxy

from dibs.model.notifications import ANY_HOST
from dibs.notify.allowlist import SMTP, ConnectionTarget, covers, is_public, plain_host
from dibs.notify.messages import Result, Send, Verdict

LOCAL_FILES = "a destination may not use the server's files"

_RUNS_PROGRAMS = ("subprocess.", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.system")
_CHANGES_FILES = ("os.mkdir", "os.remove", "os.rename", "os.link", "os.symlink", "os.truncate")
_LIBRARY_DATA = (
    *(os.path.dirname(os.path.realpath(m.__file__ or "")) + "/" for m in (apprise, certifi)),
    *(os.path.realpath(folder) + "/" for folder in zoneinfo.TZPATH),
)
# With these, a server that hosts several sites could be led to another than the allowed one.
_STEERING_HEADERS = {"host", "x-forwarded-host", "x-original-url", "x-rewrite-url"}

mimetypes.init()  # it reads files, so before any guard is up


class Guard:
    def __init__(self, request: Send, finish: Callable[[Result], NoReturn]) -> None:
        self._request, self._finish = request, finish
        self.service = ""
        self.schemes: Collection[str] = ()
        self.status: int | None = None  # of the last HTTP reply
        self._target: ConnectionTarget | None = None
        self._may_connect = self._must_be_public = False

    def install(self) -> None:
        send = HTTPAdapter.send

        def guarded(adapter: HTTPAdapter, request: PreparedRequest, **options: Any) -> Response:
            self._before_request(request, options.get("proxies") or {})
            response = send(adapter, request, **options)
            self.status, self._may_connect = response.status_code, False
            if response.is_redirect:
                self.end(Verdict.UNUSABLE, "it answered with a redirect, which is never followed")
            return response

        HTTPAdapter.send = guarded  # type: ignore[method-assign, assignment]
        sys.addaudithook(self._on_audit_event)

    def end(self, verdict: Verdict, cause: str | None = None) -> NoReturn:
        shown = f"{self.service} ({self._target})" if self._target else None
        self._finish(Result(verdict, cause, shown))

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if not _is_for_an_import() and not _is_library_data(arguments[0], arguments[2]):
                self.end(Verdict.FORBIDDEN, LOCAL_FILES)
        elif event == "smtplib.connect":
            self._check_target(ConnectionTarget(SMTP, plain_host(arguments[1]), arguments[2]))
        elif event in ("socket.connect", "socket.sendto"):
            self._before_connecting(*arguments)
        elif event.startswith(_RUNS_PROGRAMS + _CHANGES_FILES):
            self.end(Verdict.FORBIDDEN, "a destination may not run programs or change files")

    def _before_request(self, request: PreparedRequest, proxies: dict[str, str]) -> None:
        url = urlparse(request.url or "")
        steers = _STEERING_HEADERS.intersection(name.lower() for name in request.headers)
        if steers and self._request.allowed is not None:
            self.end(Verdict.FORBIDDEN, f"a destination may not set the header {min(steers)}")
        host, path = plain_host(url.hostname or ""), request.path_url.partition("?")[0]
        self._check_target(ConnectionTarget(url.scheme, host, url.port, path))
        if select_proxy(request.url or "", proxies):
            self._must_be_public = False  # the connection is to the server's own proxy

    def _check_target(self, target: ConnectionTarget) -> None:
        self._target, allowed = target, self._request.allowed
        if allowed is not None:
            hosts = {each.host for each in allowed if covers(each, self.schemes, target)}
            if not hosts:
                self.end(
                    Verdict.FORBIDDEN,
                    f"no admin has allowed {self.service} to {target}; `dibs notify allowed` "
                    "shows what is allowed",
                )
            self._must_be_public = hosts == {ANY_HOST}
        if self._must_be_public:
            with suppress(OSError, UnicodeError):
                for *_, address in socket.getaddrinfo(target.host, None):
                    self._require_public(str(address[0]))
        if self._request.body is None:
            self.end(Verdict.DONE)
        self._may_connect = True

    def _before_connecting(self, connection: socket.socket, address: Any) -> None:
        if not self._may_connect or connection.family not in (socket.AF_INET, socket.AF_INET6):
            self.end(Verdict.FORBIDDEN, "a destination must be reached by HTTP or SMTP")
        if self._must_be_public:  # again, since a name may resolve otherwise the second time
            self._require_public(address[0])

    def _require_public(self, address: str) -> None:
        if not is_public(address):
            cause = f"{self._target} is not a public address, so an admin must allow it by name"
            self.end(Verdict.FORBIDDEN, cause)


def _is_for_an_import() -> bool:
    return sys._getframe(2).f_code.co_filename.startswith("<frozen importlib")


def _is_library_data(path: str | bytes | int, flags: int) -> bool:
    if isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR):
        return False
    return os.path.realpath(os.fsdecode(path)).startswith(_LIBRARY_DATA)
