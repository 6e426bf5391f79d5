"""A Pod's piped input, which one connection of the server carries from its first byte to its end.

Kubernetes gives the job its end of file when that connection ends, for whatever cause. So a mark
lies beside the log while it is open, and an attempt whose input was cut never counts as whole.
"""

import asyncio
import math
import time
from contextlib import suppress
from pathlib import Path

from dibs.backends.kubernetes.api import Api, KubeError, pauses
from dibs.backends.kubernetes.names import CONTAINER
from dibs.backends.kubernetes.streams import channels as kube
from dibs.backends.kubernetes.streams.channels import (
    NO_CONTAINER,
    PodChannels,
    exit_code_in,
    open_channels,
)
from dibs.backends.kubernetes.streams.commands import script_output
from dibs.model.errors import Rejected, WrongState
from dibs.model.frames import Channel, Frame, json_frame
from dibs.model.streams import Attach, Stream
from dibs.node.keeper.access.wire import ACKNOWLEDGED_BYTES
from dibs.node.streams.plumbing import PipeEnd, cancel_all

# Without any output, the runtime answers as soon as it has passed on the end of the input.
_ATTACH = [("container", CONTAINER), ("stdin", "true")]
_RESET_SECONDS = 2.0
OPEN, WHOLE = "open", "whole"  # what a mark can say


class InputCut(Exception):
    """The job was given an end of file before its input had ended."""


class InputMark:
    """Tells a later server how far a replica's input had got."""

    def __init__(self, log_path: str) -> None:
        self._path = Path(f"{log_path}.input")

    def read(self) -> str | None:
        with suppress(FileNotFoundError):
            return WHOLE if self._path.read_text() == WHOLE else OPEN
        return None

    def write(self, state: str) -> None:
        with suppress(OSError):  # a full disk is not the job's fault, and an empty mark is open
            self._path.write_text(state)

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


class PodInput:
    def __init__(self, api: Api, pod: str, mark: InputMark) -> None:
        self._api, self._pod, self._mark = api, pod, mark
        self._progress = mark.read()
        self.was_cut = self._progress == OPEN  # by the end of an earlier server
        self.has_ended = self._progress is not None
        self._is_running, self._is_settled = asyncio.Event(), asyncio.Event()
        self._is_settled.set()
        self._waiting = PipeEnd()  # frames that the Pod has yet to be sent
        self._source: str | None = None
        self._client: asyncio.Task[None] | None = None
        self._taken = 0  # bytes of the source's

    async def run(self) -> None:
        """Passes the input on once it begins. Raises InputCut, or KubeError if it never can."""
        self._is_running.set()
        if self.has_ended or not (first := await self._waiting.peer.receive()):
            return
        for pause in pauses():
            try:
                async with open_channels(self._api, self._pod, "attach", _ATTACH) as channels:
                    channels.require_end_of_input()
                    await self._carry(first, channels)
                break
            except KubeError as error:
                if error.status in (400, 403):
                    raise
            await asyncio.sleep(pause)
        self._mark.write(WHOLE)
        while await self._waiting.peer.receive():  # the job has closed its input
            pass

    async def serve(self, request: Attach, idle_timeout: float | None, stream: Stream) -> None:
        if self.was_cut:
            raise WrongState("its input was cut short, so the job is being stopped")
        if request.source != self._source and (self._client or self._taken or self.has_ended):
            raise Rejected(
                "the job cannot be entered: its input comes from another command, and cannot be "
                "added to"
            )
        self._source = request.source
        while earlier := self._client:  # its link was cut, and the server has yet to notice
            await cancel_all(earlier)
            self._client = None if self._client is earlier else self._client
        self._client = client = asyncio.create_task(self._take_input(idle_timeout, stream))
        try:
            await asyncio.wait((client,))
            if not client.cancelled():
                client.result()
        finally:
            await cancel_all(client)
            self._client = None if self._client is client else self._client

    async def finish(self) -> None:
        """Lets the client of an ended job go, once it is known whether its input was cut."""
        await self._is_settled.wait()
        if self._client:
            await cancel_all(self._client)

    async def _take_input(self, idle_timeout: float | None, stream: Stream) -> None:
        await stream.send(json_frame({"input_offset": self._taken, "idle_timeout": idle_timeout}))
        acknowledged = self._taken
        # Until it is marked, a later server would wait for the input that this one has taken.
        await self._is_running.wait()
        while frame := await stream.receive():
            if self._progress is None and frame.channel in (Channel.INPUT, Channel.EOF):
                self._mark.write(OPEN)
                self._progress = OPEN
            if frame.channel is Channel.INPUT and not self.has_ended:
                await self._waiting.send(frame)
                self._taken += len(frame.data)
                if self._taken - acknowledged >= ACKNOWLEDGED_BYTES:
                    acknowledged = self._taken
                    await stream.send(json_frame({"input_taken": acknowledged}))
            elif frame.channel is Channel.EOF:
                await self._waiting.send(frame)
                self.has_ended = True
                await stream.send(json_frame({"input_ended": True}))

    async def _carry(self, first: Frame, channels: PodChannels) -> None:
        sent_at = math.inf  # while a send waits for room

        async def send_all() -> None:
            nonlocal sent_at
            frame: Frame | None = first
            while frame and frame.channel is Channel.INPUT:
                sent_at = math.inf
                await channels.send(kube.STDIN, frame.data)
                sent_at = time.monotonic()
                frame = await self._waiting.peer.receive()
            await channels.end_input()

        sending = asyncio.create_task(send_all())
        try:
            while (message := await channels.receive()) and message[0] != kube.STATUS:
                pass
            self._is_settled.clear()
            was_sending = time.monotonic() - sent_at < _RESET_SECONDS
            await self._check_end(message and message[1], sending.done(), was_sending)
        except KubeError as error:
            if not NO_CONTAINER.search(str(error)):
                raise InputCut(f"the connection to its Pod was lost: {error}") from None
        finally:
            sending.cancel()
            self._is_settled.set()

    async def _check_end(self, status: bytes | None, was_all_sent: bool, was_sending: bool) -> None:
        """Raises unless the connection ended because the input had, or the job wanted no more."""
        if status is None:
            # A job's own end resets a connection that is still sending. The exec then says so.
            if was_sending:
                await script_output(self._api, self._pod, ":")
            raise InputCut("the connection to its Pod was lost")
        exit_code_in(status)
        if not was_all_sent:
            # The API server reports success also when it is the kubelet that has hung up.
            path = self._api.path("pods", self._pod, "log")
            await self._api.call("GET", path, None, {"container": CONTAINER, "limitBytes": 1})
