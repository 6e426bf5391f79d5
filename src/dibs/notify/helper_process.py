"""The helper process, which loads apprise once and forks for each request."""

import importlib
import os
import resource
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

from msgspec import json

from dibs.notify.messages import DEADLINE_SECONDS, CheckEntry, Result, Send, Verdict

NO_APPRISE = (
    "notifications need apprise, which the server cannot load; install the extra "
    "dibs-queue[notify] there"
)
_MOST_BYTES = 512 * 2**20  # an endpoint may answer without end

Finish = Callable[[Result], NoReturn]
Run = Callable[[Send | CheckEntry, Finish], NoReturn]


def serve() -> None:
    """Serves requests until the server ends. Standard input brings a socket for each request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server, run = socket.socket(fileno=0), None
    while fds := socket.recv_fds(server, 1, 1)[1]:
        run = run or _load_apprise()
        with socket.socket(fileno=fds[0]) as connection:
            if os.fork() == 0:
                server.close()
                _run_request(connection, run or _report_no_apprise)
    os.killpg(os.getpid(), signal.SIGKILL)


def _load_apprise() -> Run | None:
    importlib.invalidate_caches()  # it may have been installed since the last request
    try:
        from dibs.notify.apprise_send import run
    except ImportError:
        return None
    return run


def _report_no_apprise(_: Send | CheckEntry, finish: Finish) -> NoReturn:
    finish(Result(Verdict.TROUBLE, NO_APPRISE))


def _run_request(connection: socket.socket, run: Run) -> NoReturn:
    def finish(result: Result) -> NoReturn:
        try:
            connection.sendall(json.encode(result))
        finally:
            os._exit(0)

    try:
        signal.alarm(DEADLINE_SECONDS)
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        request = b"".join(iter(lambda: connection.recv(2**16), b""))
        run(json.decode(request, type=Send | CheckEntry), finish)
    except BaseException as error:  # its message may hold the URL
        finish(Result(Verdict.REFUSED, f"apprise failed with {type(error).__name__}"))


if __name__ == "__main__":
    serve()
