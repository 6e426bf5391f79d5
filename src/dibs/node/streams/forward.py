"""The node's end of a forward: one connection to a port that the job's own processes listen on."""

import asyncio
import errno
import socket
import time
from contextlib import suppress
from ipaddress import ip_address

from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import DibsError, Forbidden, NotListening
from dibs.model.frames import MAX_FRAME_BYTES, Channel, Frame, json_frame
from dibs.model.streams import Forward, Stream
from dibs.model.tcp_table import Address, TcpSocket, socket_at, sockets_on
from dibs.node.keeper import processes
from dibs.node.runner import Runner
from dibs.node.streams.context import NodeContext
from dibs.node.streams.plumbing import cancel_all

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
    connection = await asyncio.to_thread(port.connect)
    reader, writer = await asyncio.open_connection(sock=connection, limit=MAX_FRAME_BYTES)
    try:
        await stream.send(found)
        await _carry(stream, reader, writer)
    finally:
        writer.transport.abort()


async def _carry(
    stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Carries bytes both ways, until each way has ended, the client has gone, or the job resets."""
    input_ended = asyncio.Event()

    async def inward() -> None:
        while (frame := await stream.receive()) is not None:
            # A job that reads no more may still have an answer on its way.
            with suppress(OSError):
                if writer.is_closing():
                    input_ended.set()
                elif frame.channel is Channel.EOF:
                    input_ended.set()
                    writer.write_eof()
                elif frame.channel is Channel.INPUT and not input_ended.is_set():
                    writer.write(frame.data)
                    await writer.drain()

    async def outward() -> None:
        try:
            while data := await reader.read(MAX_FRAME_BYTES):
                await stream.send(Frame(Channel.OUTPUT, data))
        except ConnectionResetError:
            return
        await stream.send(Frame(Channel.EOF))
        await input_ended.wait()

    tasks = asyncio.create_task(inward()), asyncio.create_task(outward())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        with suppress(OSError):
            done.pop().result()
            writer.close()
            await writer.wait_closed()  # until the job has taken what is buffered
    finally:
        await cancel_all(*tasks)


class JobPort:
    """A port of this machine, as far as one replica's processes listen on it. Its calls block."""

    def __init__(self, runner: Runner, handle: str, port: int) -> None:
        self._runner, self._handle, self._port = runner, handle, port

    def connect(self) -> socket.socket:
        """Returns a connection that one of the job's listeners took, and on which nothing is sent.

        While a socket listens, no other account can bind an address that it covers. So if it is
        there both before and after the connection is made, the connection is to it.
        """
        listener, own = self.find_listener()
        address = listener.local[0]
        try:
            connection, is_covered = self._dial(address)
        except OSError as error:
            raise NotListening(
                f"the job takes no connection on port {self._port}: {error.strerror or error}"
            ) from None
        try:
            now = self._listeners()
            if listener not in now or _rivals(listener, now, own):
                raise NotListening(f"the job has stopped listening on port {self._port}")
            if not is_covered:
                self._require_accepted(connection)
        except DibsError:
            connection.close()
            raise
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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

    def _dial(self, bound: Address) -> tuple[socket.socket, bool]:
        """Connects to a listener. Says too whether that surely covers the address dialled."""
        try:
            return socket.create_connection(
                (str(_target(bound)), self._port), _CONNECT_SECONDS
            ), True
        except OSError as error:
            if not (bound.version == 6 and bound.is_unspecified and error.errno in _NO_IPV6):
                raise
        # This machine has no ::1. The tables do not say whether a listener on :: takes IPv4 too.
        return socket.create_connection((str(_LOOPBACK[4]), self._port), _CONNECT_SECONDS), False

    def _require_accepted(self, connection: socket.socket) -> None:
        """Waits until the connection is accepted, and refuses it unless the job did that."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        ends = (str(_LOOPBACK[4]), self._port), connection.getsockname()
        while (far := socket_at(*ends)) and not far.inode and time.monotonic() < deadline:
            time.sleep(0.01)
        if not (far and _name_of(far) in self._open_files()):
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


def _name_of(each: TcpSocket) -> str:
    return f"socket:[{each.inode}]"


def _target(bound: Address) -> Address:
    return _LOOPBACK[bound.version] if bound.is_unspecified else bound


def _rivals(listener: TcpSocket, listeners: list[TcpSocket], own: set[str]) -> list[TcpSocket]:
    """Returns the listeners of others that could take a connection that is meant for this one."""
    addresses = listener.local[0], _target(listener.local[0])
    return [each for each in listeners if each.local[0] in addresses and _name_of(each) not in own]
