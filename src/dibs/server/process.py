"""What a server or a worker does to its own process as it starts, and when it is idle."""

import asyncio
import ctypes
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

_IDLE_SECONDS = 10


def raise_file_limit() -> None:
    """Raises the open-file limit. Call it once the spawner runs, so jobs keep the old limit."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def on_stop_signal(stop: Callable[[], object]) -> None:
    """Has the running loop call `stop` at a SIGINT or a SIGTERM."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # whatever started it may have blocked some
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)


async def return_memory_when_idle(version: Callable[[], int]) -> None:
    """Gives freed memory back to the system, each time that `version` has come to rest.

    glibc would otherwise keep whatever the largest request took. Other C libraries need no telling.
    """
    trim, trimmed_at = getattr(ctypes.CDLL(None), "malloc_trim", None), None
    while trim:
        before = version()
        await asyncio.sleep(_IDLE_SECONDS)
        if before == version() != trimmed_at:
            trimmed_at = before
            await asyncio.to_thread(trim, 0)


def tell_systemd_ready() -> None:
    """Sends READY=1 as sd_notify(3) does. An address that begins with @ is an abstract one."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", f"\0{address[1:]}" if address[0] == "@" else address)
