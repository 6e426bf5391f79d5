"""The node's end of a forward: one connection to a port that the job's own processes listen on."""

import asyncio
import errno
import os
import socket
import time
from contextlib import suppress
from ipaddress import ip_address

from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import Forbidden, NotListening
from dibs.model.frames import Channel, Frame, json_frame
from dibs.model.streams import Forward, Stream
from dibs.model.tcp_table import Address, TcpSocket, socket_at, sockets_on
from dibs.node.keeper import processes
from dibs.node.runner import Runner
from dibs.node.streams.context import NodeContext
from dibs.node.streams.plumbing import PlainSocket, until_first_ends

_CONNECT_SECONDS = 10.0
_LOOPBACK = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}
_NO_IPV6 = (errno.EADDRNOTAVAIL, errno.ENETUNREACH)


async def serve_forward(
    node: NodeContext, ref: AttemptRef, request: Forward, stream: Stream
) -> None:
    assert request.port is not None  # the server has filled it in
    port, found = JobPort(node.runner, ref.handle, request.port), json_frame({"port": request.port})
    if request.probe:
        await asyncio.to_thread(port.find_listener)
        await stream.send(found)
        return
    with await port.connect() as connection:
        await stream.send(found)
        await _carry(stream, PlainSocket(connection))


async def _carry(stream: Stream, job: PlainSocket) -> None:
    """Carries bytes both ways, until each way has ended, the client has gone, or the job resets."""
    input_ended = asyncio.Event()
    was_reset = False

    async def inward() -> None:
        nonlocal was_reset
        while (frame := await stream.receive()) is not None:
            try:
                if frame.channel is Channel.EOF:
                    input_ended.set()
                    job.socket.shutdown(socket.SHUT_WR)
                elif frame.channel is Channel.INPUT and not input_ended.is_set():
                    await job.send(frame.data)
            except OSError as error:  # a job that reads no more may still have an answer on its way
                # The kernel reports a reset only once, and a read then finds a plain end.
                was_reset |= isinstance(error, ConnectionResetError)
                input_ended.set()

    async def outward() -> None:
        with suppress(OSError):
            while data := await job.receive():
                await stream.send(Frame(Channel.OUTPUT, data))
            if not was_reset:
                await stream.send(Frame(Channel.EOF))
                await input_ended.wait()

    await until_first_ends(inward(), outward())


class JobPort:
    """A port of this machine, as far as one replica's processes listen on it.

    Threads only read /proc. None waits for the job, since the whole process shares a few.
    """

    def __init__(self, runner: Runner, handle: str, port: int) -> None:
        self._runner, self._handle, self._port = runner, handle, port

    async def connect(self) -> socket.socket:
        """Returns a connection that one of the job's listeners took, and on which nothing is sent.

        While a socket listens, no other account can bind an address that it covers. So if it is
        there both before and after the connection is made, the connection is to it.
        """
        listener, own = await asyncio.to_thread(self.find_listener)
        try:
            connection, is_covered = await self._dial(listener.local[0])
        except OSError as error:
            cause = os.strerror(error.errno or errno.ETIMEDOUT)
            raise NotListening(
                f"the job takes no connection on port {self._port}: {cause}"
            ) from None
        try:
            now = await asyncio.to_thread(self._listeners)
            if listener not in now or _rivals(listener, now, own):
                raise NotListening(f"the job has stopped listening on port {self._port}")
            if not is_covered:
                await self._require_accepted(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def find_listener(self) -> tuple[TcpSocket, set[str]]:
        """Returns the listener to connect to, and all that the job's processes have open."""
        if not (listeners := self._listeners()):
            raise NotListening(f"the job does not listen on port {self._port}")
        own = self._open_files()
        for listener in listeners:
            if _name_of(listener) in own and not _rivals(listener, listeners, own):
                return listener, own
        if listeners != self._listeners():
            raise NotListening(f"the job does not listen on port {self._port}")
        raise self._not_its_own()

    async def _dial(self, bound: Address) -> tuple[socket.socket, bool]:
        """Connects to a listener. Says too whether that surely covers the address dialled."""
        try:
            return await _connection_to(_target(bound), self._port), True
        except OSError as error:
            if not (bound.version == 6 and bound.is_unspecified and error.errno in _NO_IPV6):
                raise
        # This machine has no ::1. The tables do not say whether a listener on :: takes IPv4 too.
        return await _connection_to(_LOOPBACK[4], self._port), False

    async def _require_accepted(self, connection: socket.socket) -> None:
        """Waits until the connection is accepted, and refuses it unless the job did that."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        ends = (str(_LOOPBACK[4]), self._port), connection.getsockname()
        while (far := await asyncio.to_thread(socket_at, *ends)) and not far.inode:
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.01)
        if not (far and _name_of(far) in await asyncio.to_thread(self._open_files)):
            raise self._not_its_own()

    def _listeners(self) -> list[TcpSocket]:
        return [each for each in sockets_on(self._port) if each.listens]

    def _open_files(self) -> set[str]:
        if not (keeper := self._runner.live_keeper_of(self._handle)):
            return set()
        tree = processes.descendants([keeper], processes.all_processes())
        found = {name for each in tree for name in processes.descriptors(each.pid).values()}
        # A keeper is reused, so one whose job has ended meanwhile may have another's processes.
        return found if self._runner.live_keeper_of(self._handle) == keeper else set()

    def _not_its_own(self) -> Forbidden:
        return Forbidden(
            f"port {self._port} belongs to a process that is not the job's, and a forward reaches "
            "only the job's own"
        )


async def _connection_to(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
    except BaseException:
        connection.close()
        raise
    return connection


def _name_of(each: TcpSocket) -> str:
    return f"socket:[{each.inode}]"


def _target(bound: Address) -> Address:
    return _LOOPBACK[bound.version] if bound.is_unspecified else bound


def _rivals(listener: TcpSocket, listeners: list[TcpSocket], own: set[str]) -> list[TcpSocket]:
    """Returns the listeners of others that could take a connection that is meant for this one."""
    addresses = listener.local[0], _target(listener.local[0])
    return [each for each in listeners if each.local[0] in addresses and _name_of(each) not in own]
