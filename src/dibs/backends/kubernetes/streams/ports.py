"""A Pod's end of a forward: one connection to a port that the job's own processes listen on."""

import asyncio
import re
from contextlib import suppress

from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.objects import Pod
from dibs.backends.kubernetes.streams.channels import PodChannels, explain, open_channels
from dibs.backends.kubernetes.streams.commands import NoProgram, script_output
from dibs.model.errors import Forbidden, NotListening
from dibs.model.frames import Channel, Frame, json_frame
from dibs.model.streams import Stream
from dibs.node.streams.plumbing import cancel_all

_DATA, _TROUBLE = 0, 1
# Kubernetes reports a connection that was refused, and says nothing of one that was made.
_SECONDS_TO_REFUSE = 0.5
# It cannot close one way alone, so a client that has sent all gets what comes without such a pause.
_SILENCE_AFTER_INPUT_SECONDS = 2.0
# Lists the port's sockets, and what is open in each process that has this container's mounts.
_SOCKETS = """
for table in /proc/net/tcp /proc/net/tcp6; do
  while read -r _ at _ state _ _ _ _ _ inode _; do
    case $state$at in 0A*:$1) echo "listener $inode $at" ;; esac
  done <$table
done
for each in /proc/[0-9]*; do
  if [ "$each/ns/mnt" -ef /proc/self/ns/mnt ]; then ls -l "$each/fd"; fi
done
"""
# Any address, 127.0.0.1 and ::1, as the kernel's tables have them.
_COVERS_LOCALHOST = re.compile(rb"0+|(0{16}FFFF0000)?0100007F|0{24}01000000")


class PodPorts:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._listening: set[int] = set()  # the ports that were when they were last tried

    async def forward(self, pod: Pod, port: int, probe: bool, stream: Stream) -> None:
        found = json_frame({"port": port})
        if probe or pod.shares_network or port not in self._listening:
            self._listening.discard(port)
            if await self._find_listener(pod, port):
                self._listening.add(port)
        if probe and port in self._listening:
            return await stream.send(found)
        query = [("ports", port)]
        async with open_channels(self._api, pod.metadata.name, "portforward", query) as channels:
            for _ in (_DATA, _TROUBLE):  # each begins with the port's number
                if await channels.receive() is None:
                    raise KubeError("the Pod's node hung up")
            first = None
            if port not in self._listening:
                with suppress(TimeoutError):
                    first = await asyncio.wait_for(self._read(channels, port), _SECONDS_TO_REFUSE)
                self._listening.add(port)
            await stream.send(found)
            return None if probe else await self._carry(channels, port, first, stream)

    async def _carry(
        self, channels: PodChannels, port: int, first: bytes | None, stream: Stream
    ) -> None:
        async def inward() -> None:
            while (frame := await stream.receive()) and frame.channel is not Channel.EOF:
                if frame.channel is Channel.INPUT:
                    await channels.send(_DATA, frame.data)
            await channels.close_when_silent(_SILENCE_AFTER_INPUT_SECONDS)

        sending = asyncio.create_task(inward())
        try:
            data = first or await self._read(channels, port)
            while data:
                await stream.send(Frame(Channel.OUTPUT, data))
                data = await self._read(channels, port)
            if channels.was_closed_by_pod:  # otherwise the client learns that it may lack some
                await stream.send(Frame(Channel.EOF))
        finally:
            await cancel_all(sending)

    async def _read(self, channels: PodChannels, port: int) -> bytes:
        """Returns the job's next bytes, or none at the end."""
        if (message := await channels.receive()) is None:
            return b""
        channel, data = message
        if channel == _DATA:
            return data
        if b"refused" in data:
            self._listening.discard(port)
            raise _not_listening(port)
        raise KubeError(data.decode(errors="replace"), 500)

    async def _find_listener(self, pod: Pod, port: int) -> bool:
        """Raises unless the job listens on the port. Returns False if only connecting can tell.

        A port of a sidecar, or of the node, is refused. The job could make the answer up, and would
        gain only what it can connect to by itself.
        """
        try:
            found = await script_output(self._api, pod.metadata.name, _SOCKETS, f"{port:04X}")
        except KubeError as error:
            if not (isinstance(error, NoProgram) or error.status == 403):
                raise
            if not pod.shares_network:
                return False
            cause = "its image has no sh" if isinstance(error, NoProgram) else explain(error)
            raise Forbidden(
                f"the job's Pod shares its network, and dibs cannot tell whether port {port} is "
                f"the job's own: {cause}"
            ) from None
        listeners = dict(re.findall(rb"^listener (\d+) (\w+):", found, re.MULTILINE))
        if not any(map(_COVERS_LOCALHOST.fullmatch, listeners.values())):
            raise _not_listening(port)
        own = re.findall(rb"-> socket:\[(\d+)\]$", found, re.MULTILINE)
        if pod.shares_network and listeners.keys() - own:
            raise Forbidden(
                f"port {port} belongs to a process that is not the job's, and a forward reaches "
                "only the job's own"
            )
        return True


def _not_listening(port: int) -> NotListening:
    return NotListening(f"the job does not listen on port {port} of its Pod's localhost")
