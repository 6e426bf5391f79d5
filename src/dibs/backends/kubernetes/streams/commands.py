"""Runs commands in a job's container: those of `dibs exec`, and dibs's own short scripts."""

import asyncio
import logging
import re
import shlex
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import NoReturn

from dibs.backends.kubernetes.api import SECONDS_TO_ANSWER, Api, KubeError
from dibs.backends.kubernetes.names import CONTAINER
from dibs.backends.kubernetes.streams import channels as kube
from dibs.backends.kubernetes.streams.channels import PodChannels, exit_code_in, open_channels
from dibs.model.errors import Invalid, TooLarge, Unavailable
from dibs.model.frames import Channel, Frame
from dibs.model.streams import Exec, Stream, StreamClosed, size_in
from dibs.model.text import quote, wire_to_bytes
from dibs.node.streams.plumbing import cancel_all

log = logging.getLogger(__name__)

_NOT_FOUND = re.compile(r"executable file .*not found|exec: .*no such file or directory")
_MOST_SCRIPT_BYTES = 4 * 2**20
_OF_TERMINAL = {"TERM", "COLORTERM"}  # which the client adds, and a command can do without
_LONGEST_PID, _SECONDS_TO_START = 16, 5.0
# The command is sent in a URL, and proxies in front of an API server take little more than this.
_MOST_COMMAND_BYTES = 16 * 1024
# Kubernetes lets a command run on when its connection ends. The runtime makes it lead a session.
_HANG_UP_SCRIPT = """
session=$1
signal() {
  for each in /proc/[0-9]*; do
    read -r stat <"$each/stat" && set -- "$1" ${stat##*) } || continue
    if [ "$5" = "$session" ]; then kill -s "$1" "${each#/proc/}"; fi
  done
}
signal HUP; signal TERM; sleep 1; signal KILL
"""


class NoProgram(KubeError):
    """The container has no program of the name that a command begins with."""


class PodCommand:
    """One command of `dibs exec`. A shell starts it if the image has one, and tells its pid."""

    def __init__(self, api: Api, pod: str, request: Exec) -> None:
        self._api, self._pod, self._request = api, pod, request
        self._pid: int | None = None
        self._started = asyncio.Event()
        _check(request)

    async def run(self, stream: Stream) -> dict[str, object]:
        """Runs it until it ends or is cancelled, and returns the result for its client."""
        try:
            return await self._run(_through_shell(self._request), stream, tells_pid=True)
        except NoProgram:
            if self._request.shell:
                return {"exit_code": 127, "error": "the job's image has no sh"}
        if names := sorted(self._request.env.keys() - _OF_TERMINAL):
            return {"exit_code": 127, "error": f"the job's image has no sh, to set {names[0]}"}
        try:
            return await self._run(self._request.command, stream, tells_pid=False)
        except NoProgram:
            return {"exit_code": 127, "error": f"command not found: {self._request.command[0]}"}

    async def _run(
        self, command: Sequence[str], stream: Stream, tells_pid: bool
    ) -> dict[str, object]:
        size, has_input = self._request.size, self._request.input
        wanted = ("stdin", "tty") if size else ("stdin", "stderr") if has_input else ("stderr",)
        async with _exec(self._api, self._pod, command, *wanted) as channels:
            if size:
                await channels.resize(*size)
            elif has_input:
                channels.require_end_of_input()
            if not tells_pid:
                self._started.set()
            sending = asyncio.create_task(self._send_input(stream, channels))
            receiving = asyncio.create_task(self._copy_output(channels, stream))
            try:
                done, _ = await asyncio.wait((sending, receiving), return_when="FIRST_COMPLETED")
                return receiving.result() if receiving in done else sending.result()
            except NoProgram:
                raise
            except BaseException:
                # Before the connection is closed, which the command would take for an end of file.
                await cancel_all(sending)
                await self._hang_up(receiving)
                raise
            finally:
                await cancel_all(sending, receiving)

    async def _send_input(self, stream: Stream, channels: PodChannels) -> NoReturn:
        await self._started.wait()  # or a terminal's echo could come before the pid
        is_terminal, is_open = bool(self._request.size), self._request.input
        while frame := await stream.receive():
            if frame.channel is Channel.RESIZE and is_terminal:
                await channels.resize(*size_in(frame))
            elif frame.channel is Channel.INPUT and (is_terminal or is_open):
                await channels.send(kube.STDIN, frame.data)
            elif frame.channel is Channel.EOF and is_open and not is_terminal:
                is_open = False
                await channels.end_input()
        raise StreamClosed

    async def _copy_output(self, channels: PodChannels, stream: Stream) -> dict[str, object]:
        first_line = b""

        async def take(channel: int, data: bytes) -> None:
            nonlocal first_line
            if channel == kube.STDOUT and not self._started.is_set():
                first_line, ended, data = (first_line + data).partition(b"\n")
                if ended or len(first_line) > _LONGEST_PID:
                    self._pid = int(first_line) if first_line.strip().isdigit() else None
                    self._started.set()
            if data:
                kind = Channel.OUTPUT if channel == kube.STDOUT else Channel.STDERR
                await stream.send(Frame(kind, data))

        try:
            return {"exit_code": await _until_exit(channels, take)}
        except KubeError as error:
            if self._pid:  # whatever the cause, its client must not take it for one that never ran
                raise Unavailable(str(error)) from None
            raise

    async def _hang_up(self, receiving: asyncio.Task[dict[str, object]]) -> None:
        if not (self._started.is_set() or receiving.done()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._started.wait(), _SECONDS_TO_START)
        if self._pid:
            try:
                await script_output(self._api, self._pod, _HANG_UP_SCRIPT, str(self._pid))
            except KubeError as error:
                log.info("a command may still run in the Pod %s: %s", self._pod, error)


async def script_output(api: Api, pod: str, script: str, *arguments: str) -> bytes:
    """Returns what a script of `sh` prints in the job's container, whatever it exits with."""
    output = bytearray()

    async def take(_: int, data: bytes) -> None:
        output.extend(data)
        if len(output) > _MOST_SCRIPT_BYTES:
            raise KubeError("a script in its container printed too much", 500)

    try:
        async with asyncio.timeout(SECONDS_TO_ANSWER):
            async with _exec(api, pod, ("sh", "-c", script, "sh", *arguments)) as channels:
                await _until_exit(channels, take)
    except TimeoutError:
        raise KubeError("its container does not answer") from None
    return bytes(output)


def _exec(
    api: Api, pod: str, command: Sequence[str], *wanted: str
) -> AbstractAsyncContextManager[PodChannels]:
    query = [("container", CONTAINER), *((name, "true") for name in ("stdout", *wanted))]
    return open_channels(api, pod, "exec", [*query, *(("command", word) for word in command)])


async def _until_exit(channels: PodChannels, take: Callable[[int, bytes], Awaitable[None]]) -> int:
    """Gives `take` each piece of output with its channel, and returns the exit code."""
    while message := await channels.receive():
        if message[0] != kube.STATUS:
            await take(*message)
        else:
            try:
                return exit_code_in(message[1])
            except KubeError as error:
                if _NOT_FOUND.search(str(error)):
                    raise NoProgram(str(error), 500) from None
                raise
    raise KubeError("the connection to its Pod was cut")


def _check(request: Exec) -> None:
    words = [*request.command, *(f"{name}={value}" for name, value in request.env.items())]
    try:
        size = sum(len(wire_to_bytes(word).decode().encode()) for word in words)
    except UnicodeError:
        raise Invalid("the command is not UTF-8, which is all that Kubernetes carries") from None
    if size > _MOST_COMMAND_BYTES:
        raise TooLarge(
            f"a command in a Pod takes at most {_MOST_COMMAND_BYTES:,} bytes; pipe a script to it"
        )
    for name in request.env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Invalid(f"a shell sets a command's variables in a Pod, and refuses {quote(name)}")


def _through_shell(request: Exec) -> list[str]:
    steps = ["echo $$"]
    if request.size:  # a resize may reach the terminal only after the command has looked
        steps.append("stty rows {} cols {} 2>/dev/null".format(*request.size))
    steps += [f"export {name}={shlex.quote(value)}" for name, value in request.env.items()]
    if request.shell:
        steps.append('shift; command -v bash >/dev/null && exec bash "$@"; set -- sh "$@"')
    return ["sh", "-c", "; ".join([*steps, 'exec "$@"']), "dibs", *request.command]
