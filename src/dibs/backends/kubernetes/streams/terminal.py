"""A Pod's terminal: the server's one attach to it, and the clients that share that.

The server stays attached for as long as the job runs, since the kubelet's log has no line that is
still unfinished, such as a prompt. A slow client holds up nothing; a new one gets the screen.
"""

import asyncio
import time
from contextlib import suppress

from dibs.backends.kubernetes.api import Api, KubeError, Params, pauses
from dibs.backends.kubernetes.names import CONTAINER
from dibs.backends.kubernetes.streams import channels as kube
from dibs.backends.kubernetes.streams.channels import (
    NO_CONTAINER,
    PodChannels,
    exit_code_in,
    explain,
    open_channels,
)
from dibs.model.frames import Channel, Frame, json_frame
from dibs.model.streams import Attach, Stream, size_in
from dibs.node.keeper.access.scrollback import Scrollback
from dibs.node.keeper.access.wire import REDRAW_SECONDS
from dibs.node.streams.plumbing import cancel_all, until_first_ends

_ATTACH = [("container", CONTAINER), ("stdin", "true"), ("stdout", "true"), ("tty", "true")]
_RECENT: Params = {"container": CONTAINER, "tailLines": 200, "limitBytes": 2**20}
_PIECE_BYTES = 128 * 1024
_LAST_OUTPUT_SECONDS = 2.0
_STEADY_SECONDS = 10.0  # after a connection that lasted this long, the next is made at once


class PodTerminal:
    def __init__(self, api: Api, pod: str, size: tuple[int, int], is_adopted: bool) -> None:
        self._api, self._pod, self._size, self._is_adopted = api, pod, size, is_adopted
        self._screen = Scrollback(0)
        self._channels: PodChannels | None = None
        self._changed = asyncio.Event()
        self._has_screen = not is_adopted
        self._has_ended = self._has_complained = False

    @property
    def output_bytes(self) -> int:
        return self._screen.end

    def say(self, message: str) -> None:
        self._show(f"dibs: {message}\r\n".encode())

    async def run(self) -> None:
        """Stays attached until it is cancelled. Raises KubeError if the command could not start."""
        if self._is_adopted:
            await self._restore_screen()
        waits, has_started = pauses(), self._is_adopted
        while True:
            began = time.monotonic()
            try:
                async with open_channels(self._api, self._pod, "attach", _ATTACH) as channels:
                    must_redraw, has_started = has_started, True
                    await self._follow(channels, must_redraw)
            except KubeError as error:
                if error.status == 403 and not has_started:
                    raise
                self._complain(error)
            waits = pauses() if time.monotonic() - began > _STEADY_SECONDS else waits
            await asyncio.sleep(next(waits))

    async def finish(self) -> None:
        """Waits a moment for the last output of a job that has ended, and lets its clients go."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_OUTPUT_SECONDS):
                while self._channels:
                    await self._changed.wait()
        self._has_ended = True
        self._notify()

    async def serve(self, request: Attach, idle_timeout: float | None, stream: Stream) -> None:
        await stream.send(json_frame({"input_offset": None, "idle_timeout": idle_timeout}))
        await until_first_ends(
            self._take_input(stream, request.size), self._send_output(stream, request.offset == 0)
        )

    async def _follow(self, channels: PodChannels, must_redraw: bool) -> None:
        self._channels = channels
        self._notify()
        # The first size lets the command start. A redraw does too, and brings back a prompt.
        sizing = asyncio.create_task(self._redraw() if must_redraw else self._resize(self._size))
        try:
            while (message := await channels.receive()) and message[0] != kube.STATUS:
                self._has_complained = False
                self._show(message[1])
                await asyncio.sleep(0)  # a flood would never let the clients in
        finally:
            self._channels = None
            self._notify()
            await cancel_all(sizing)
        if message is None:
            raise KubeError("the connection was cut")
        exit_code_in(message[1])

    async def _restore_screen(self) -> None:
        """Shows the end of the kubelet's log, with the carriage returns that it leaves out."""
        with suppress(KubeError):
            path = self._api.path("pods", self._pod, "log")
            self._show((await self._api.call("GET", path, None, _RECENT)).replace(b"\n", b"\r\n"))
        self._has_screen = True
        self._notify()

    def _complain(self, error: KubeError) -> None:
        if not (self._has_complained or error.status == 404 or NO_CONTAINER.search(str(error))):
            self._has_complained = True
            self._show(b"\r\n")
            self.say(f"cannot reach the job's Pod, and keeps trying: {explain(error)}")

    async def _take_input(self, stream: Stream, size: tuple[int, int] | None) -> None:
        if size:
            await self._resize(size)
        if self._screen.modes_at(self._screen.end).is_full_screen:
            await self._redraw()
        while frame := await stream.receive():
            if frame.channel is Channel.RESIZE:
                await self._resize(size := size_in(frame))
            elif frame.channel is Channel.INPUT:
                if size and size != self._size:  # the size is that of whoever types
                    await self._resize(size)
                while not self._channels:
                    await self._changed.wait()
                await self._channels.send(kube.STDIN, frame.data)

    async def _send_output(self, stream: Stream, from_the_start: bool) -> None:
        while not (self._has_screen or self._has_ended):
            await self._changed.wait()
        screen = self._screen
        offset = 0 if from_the_start and not self._is_adopted else -1
        while offset < screen.end or not self._has_ended:
            if offset < screen.start:
                offset = screen.start_of_screen()
                modes = screen.modes_at(offset).to_set().decode()
                replay = {"replay_bytes": screen.end - offset, "modes": modes}
                # The log is the kubelet's, whose offsets are not those of the terminal's output.
                await stream.send(json_frame({"output_offset": None, **replay}))
            elif piece := screen.read(offset, _PIECE_BYTES):
                offset += len(piece)
                await stream.send(Frame(Channel.OUTPUT, piece))
            else:
                await self._changed.wait()

    async def _resize(self, size: tuple[int, int]) -> None:
        self._size = size
        if self._channels:
            await self._channels.resize(*size)

    async def _redraw(self) -> None:
        if channels := self._channels:
            rows, columns = self._size
            await channels.resize(rows, columns - 1 or 2)
            try:
                await asyncio.sleep(REDRAW_SECONDS)
            finally:
                if self._channels:
                    await self._channels.resize(*self._size)

    def _show(self, output: bytes) -> None:
        self._screen.add(output)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
