"""Who is calling. Whoever gets in can run code, so this errs toward refusing."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from dibs.control.loop import ControlLoop
from dibs.home import account_name
from dibs.model.errors import Forbidden, Unauthenticated
from dibs.model.people import OWNER_ID, Caller, Level
from dibs.model.text import quote

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?")
_FORWARDING_HEADER = re.compile(r"forwarded|via|x-forwarded.*|x-real-ip|.*(client|connecting)-ip")


class Peer(Struct, frozen=True):
    """The other end of a connection, as the kernel knows it."""

    uid: int | None
    over_tcp: bool


class Knock(Struct, frozen=True):
    peer: Peer
    headers: Mapping[str, str]  # names in lower case


class Access:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._owner_uid = os.geteuid()
        self._owner = Caller(OWNER_ID, account_name(), Level.ADMIN)

    def identify(self, knock: Knock) -> Caller:
        if knock.peer.uid != self._owner_uid:
            raise Unauthenticated(
                f"this is a personal dibs server, open only to the Unix account {self._owner.name}"
            )
        _refuse_borrowed_trust(knock)
        if knock.peer.over_tcp and self._loop.state.settings.require_token:
            raise Unauthenticated("require_token is on, so use the server's Unix socket")
        return self._owner


def _refuse_borrowed_trust(knock: Knock) -> None:
    """The owner's browser and the owner's proxies connect as the owner, on others' behalf."""
    headers = knock.headers
    host = headers.get("host", "").lower()
    # No browser can reach the Unix socket, and clients name it as they please.
    if knock.peer.over_tcp and not _LOOPBACK_HOST.fullmatch(host):
        raise Forbidden(f"a personal server refuses the Host {quote(host)}; use 127.0.0.1")
    if (origin := headers.get("origin")) is not None and origin.lower() != f"http://{host}":
        raise Forbidden(f"a personal server refuses requests from the Origin {quote(origin)}")
    if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Forbidden("a personal server refuses requests that another web page made")
    if name := next(filter(_FORWARDING_HEADER.fullmatch, headers), None):
        raise Forbidden(f"a personal server refuses forwarded requests (the header {quote(name)})")
