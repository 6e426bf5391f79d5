"""Lets a URL that names the caller's own personal server work without a token, by its socket."""

import os
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urlsplit

from dibs.home import Home, read_server_lock
from dibs.model.errors import Invalid


def socket_behind(address: tuple[str, int], claimed_home: str) -> str | None:
    """Returns the socket of this account's server that listens on `address`, if there is one.

    `claimed_home` comes from whoever answered there, so only this account's own files are believed.
    A forwarded port thus never leads to a server on this machine that has the same home.
    """
    with suppress(OSError, ValueError, Invalid):
        home = Home(os.fsdecode(unquote_to_bytes(claimed_home)))
        folder = os.stat(home.path)
        if folder.st_uid == os.geteuid() and not folder.st_mode & 0o077:
            held, note = read_server_lock(home.server_lock)
            listening = urlsplit(note.get("url", ""))
            if held and (listening.hostname, listening.port) == address:
                return home.socket
    return None
