"""The way into one replica's Pod, for every kind of stream."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import nullcontext, suppress

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.objects import Pod
from dibs.backends.kubernetes.streams.channels import NO_CONTAINER, explain
from dibs.backends.kubernetes.streams.commands import PodCommand
from dibs.backends.kubernetes.streams.console import PodConsole
from dibs.backends.kubernetes.streams.ports import PodPorts
from dibs.model.backend_messages import Ending
from dibs.model.errors import DibsError, Invalid, NotListening, Rejected, Unavailable, WrongState
from dibs.model.frames import json_frame
from dibs.model.streams import Attach, Exec, Forward, Stream, StreamRequest

_SECONDS_TO_START = 20.0
# A container's end kills its commands at once, and the kubelet reports it this much later.
_SECONDS_TO_REPORT = 3.0
_KILLED = 128 + signal.SIGKILL
_ENDED = "the job has ended"


class PodEntrance:
    def __init__(self, api: Api, log_path: str, give_up: Callable[[Ending, str], None]) -> None:
        self._api, self._log_path, self._give_up = api, log_path, give_up
        self._pod: Pod | None = None
        self._console: PodConsole | None = None
        self._ports = PodPorts(api)
        self._has_ended = False
        self._news = asyncio.Event()
        self.is_adopted = False

    def see(self, pod: Pod, has_ended: bool) -> None:
        if self._pod is None and names.INPUT in pod.metadata.annotations and not self._has_ended:
            self._console = PodConsole(
                self._api, pod, self._log_path, self.is_adopted, self._give_up
            )
        self._pod = pod
        self._has_ended |= has_ended
        if self._console and self._is_running():
            self._console.note_running()
        self._news.set()

    async def close(self) -> None:
        """Lets go of a Pod that has ended, once its clients have been given the last output."""
        self._has_ended = True
        self._news.set()
        if self._console:
            await self._console.finish()

    def release(self) -> None:
        if self._console:
            self._console.release()

    async def serve(self, request: StreamRequest, stream: Stream) -> None:
        try:
            match request:
                case Attach():
                    await self._attach(request, stream)
                case Exec():
                    await self._exec(request, stream)
                case Forward():
                    await self._forward(request, stream)
                case _:
                    raise Invalid("the job runs in a Pod, whose files dibs does not carry")
        except KubeError as error:
            raise _for_user(error) from None

    async def _attach(self, request: Attach, stream: Stream) -> None:
        await self._until(lambda: self._pod is not None)
        # A quick job's first client still gets its output, and one that comes back does not.
        if self._console is None or (self._has_ended and request.offset != 0):
            raise WrongState(_ENDED)
        await self._console.attach(request, stream)

    async def _exec(self, request: Exec, stream: Stream) -> None:
        await self._until(self._is_running, _SECONDS_TO_START)
        if self._has_ended:
            raise WrongState(_ENDED)
        if not (self._pod and self._is_running()):
            raise WrongState("the job's Pod has not started yet; its node may be pulling its image")
        with self._console.in_use() if self._console else nullcontext():
            result = await PodCommand(self._api, self._pod.metadata.name, request).run(stream)
        if result["exit_code"] == _KILLED:
            await self._until(lambda: False, _SECONDS_TO_REPORT)
            result = {"signal": signal.SIGKILL, "error": _ENDED} if self._has_ended else result
        await stream.send(json_frame(result))

    async def _forward(self, request: Forward, stream: Stream) -> None:
        assert request.port is not None  # the server has filled it in
        if self._has_ended:
            raise WrongState(_ENDED)
        if not (self._pod and self._is_running()):
            raise NotListening("the job's Pod has not started yet")
        await self._ports.forward(self._pod, request.port, request.probe, stream)

    def _is_running(self) -> bool:
        return bool(self._pod and self._pod.state_of(names.CONTAINER).running)

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Waits until the condition holds, the Pod has ended, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (condition() or self._has_ended):
                    self._news.clear()
                    await self._news.wait()


def _for_user(error: KubeError) -> DibsError:
    if error.status == 404 or NO_CONTAINER.search(str(error)):
        return WrongState(_ENDED)
    kind = Rejected if error.status in (400, 403) else Unavailable
    return kind(f"cannot reach into the job's Pod: {explain(error)}")
