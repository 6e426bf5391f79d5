"""The server's side of the process that runs apprise.

In a process of its own, a request can be guarded and cut off whatever it is doing, and apprise
takes memory only while there is something to send.
"""

import asyncio
import os
import re
import socket
import subprocess
import sys

from msgspec import DecodeError, json

from dibs.notify.messages import DEADLINE_SECONDS, CheckEntry, Result, Send, Verdict

_IDLE_SECONDS = 30
_START_SECONDS = 30
_HELPER_ARGUMENTS = ("-P", "-B", "-W", "ignore", "-m", "dibs.notify.helper_process")
_PASSED_VARIABLES = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
    r"|PYTHON(PATH|HOME|USERBASE)|LD_LIBRARY_PATH|HOME|TZ"
)


class HelperClient:
    def __init__(self) -> None:
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._in_flight = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    async def run(self, request: Send | CheckEntry) -> Result:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._in_flight += 1
        try:
            async with asyncio.timeout(DEADLINE_SECONDS + _START_SECONDS):
                return json.decode(await self._exchange(json.encode(request)), type=Result)
        except (TimeoutError, DecodeError):
            return Result(Verdict.TROUBLE, f"it was not done within {DEADLINE_SECONDS} s")
        except OSError as error:
            return Result(Verdict.TROUBLE, f"the sending process failed: {error.strerror}")
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)

    def close(self) -> None:
        if self._helper:
            (process, control), self._helper = self._helper, None
            control.close()
            asyncio.get_running_loop().run_in_executor(None, process.wait)

    async def _exchange(self, request: bytes) -> bytes:
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control(), [b"+"], [theirs.fileno()])
            ours.setblocking(False)
            await loop.sock_sendall(ours, request)
            ours.shutdown(socket.SHUT_WR)
            reply = b""
            while chunk := await loop.sock_recv(ours, 2**16):
                reply += chunk
            return reply

    def _control(self) -> socket.socket:
        if self._helper and self._helper[0].poll() is not None:
            self.close()
        if self._helper is None:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            env = {k: value for k, value in os.environ.items() if _PASSED_VARIABLES.fullmatch(k)}
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, *_HELPER_ARGUMENTS],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    # Else requests would lend the logins in the server's .netrc to anyone.
                    env=env | {"NETRC": f"{os.devnull}/none"},
                    start_new_session=True,
                )
            ours.setblocking(False)
            self._helper = process, ours
        return self._helper[1]
