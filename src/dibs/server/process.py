"""What a server or a worker does to its own process as it starts."""

import os
import resource
import socket
from contextlib import suppress


def raise_file_limit() -> None:
    """Only once the keepers' parent runs, so that jobs get the limit as it was."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def tell_systemd_ready() -> None:
    """As sd_notify(3) does. An address that begins with @ is an abstract one."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", f"\0{address[1:]}" if address[0] == "@" else address)
