"""What a stand-in kubelet answers to exec, attach and portForward, as containerd does.

The API server turns the WebSocket of an exec or an attach into SPDY, and passes a port's on as is.
"""

import fcntl
import json
import os
import signal
import socket
import ssl
import struct
import subprocess
import termios
import threading
import zlib
from contextlib import suppress
from select import select

from websockets.frames import Frame, Opcode
from websockets.protocol import OPEN
from websockets.server import ServerProtocol
from websockets.utils import accept_key

_SYN_STREAM, _SYN_REPLY, _RST_STREAM, _PING, _GOAWAY = 1, 2, 3, 6, 7
_FIN = 1
_V4 = "v4.channel.k8s.io"


def in_thread(work, *args):
    (thread := threading.Thread(target=work, args=args, daemon=True)).start()
    return thread


class Container:
    """A process whose standard streams are pipes, or a terminal that has no size at first."""

    def __init__(self, command, stdin, tty, **options):
        self.tty = tty
        if not tty:
            stdin = subprocess.PIPE if stdin else subprocess.DEVNULL
            pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            self.process = process = subprocess.Popen(
                command, bufsize=0, start_new_session=True, **pipes, **options
            )
            self.input = process.stdin
            self.outputs = {"stdout": process.stdout, "stderr": process.stderr}
            return
        master, slave = os.openpty()
        self.input = open(master, "r+b", buffering=0)  # noqa: SIM115
        self.outputs = {"stdout": self.input}
        options["env"] = {"TERM": "xterm"} | options["env"]

        def take_terminal():
            os.login_tty(slave)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # which tests in the background ignore

        try:
            self.process = subprocess.Popen(command, preexec_fn=take_terminal, **options)
        finally:
            os.close(slave)

    def copy_output(self, take):
        """Starts a thread for each output, which calls `take` with its name and each piece."""

        def copy(name, file):
            with file:
                with suppress(OSError):  # a terminal ends with EIO
                    while piece := file.read(32768):
                        take(name, piece)
                take(name, b"")

        return [in_thread(copy, *output) for output in self.outputs.items()]

    def write(self, data):
        with suppress(OSError, ValueError):
            while data:
                data = data[self.input.write(data) :]

    def end_input(self):
        if not self.tty:
            self.input.close()

    def resize(self, text):
        size = json.loads(text)
        with suppress(OSError, ValueError):
            packed = struct.pack("HHHH", size["Height"], size["Width"], 0, 0)
            fcntl.ioctl(self.input, termios.TIOCSWINSZ, packed)


class _Wire:
    """A TLS connection that one thread reads while others write, which OpenSSL needs a lock for."""

    def __init__(self, connection):
        self._socket, self._lock, self._writing = connection, threading.Lock(), threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)

    def _try(self, call, argument):
        while True:
            try:
                with self._lock:
                    return call(argument)
            except ssl.SSLWantReadError:
                select([self._socket], [], [], 0.1)
            except ssl.SSLWantWriteError:
                select([], [self._socket], [], 0.1)

    def read(self, most=32768):
        with suppress(OSError, ValueError):
            return self._try(self._socket.recv, most)
        return b""

    def exactly(self, count):
        data = b""
        while len(data) < count:
            if not (piece := self.read(count - len(data))):
                raise EOFError
            data += piece
        return data

    def write(self, data):
        with self._writing, suppress(OSError, ValueError):
            while data:
                data = data[self._try(self._socket.send, data) :]

    def close(self):
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class RemoteCommand:
    """The SPDY streams of one exec or attach."""

    def __init__(self, handler, query):
        assert _V4 in handler.headers.get_all("X-Stream-Protocol-Version")
        self.wire = _upgrade(handler, "SPDY/3.1", {"X-Stream-Protocol-Version": _V4})
        self.stdin, self.has_output, self.tty = (key in query for key in ("input", "output", "tty"))
        # The API server opens them in this order, which spares reading their compressed headers.
        asked = {"error": True, "stdin": self.stdin, "stdout": self.has_output}
        asked |= {"stderr": "error" in query and not self.tty, "resize": self.tty}
        self._ids, deflate = {}, zlib.compressobj()
        self._frames = self._read_frames()
        for name in (name for name, wanted in asked.items() if wanted):
            _, _, body = next(frame for frame in self._frames if frame[0] == -_SYN_STREAM)
            self._ids[name] = int.from_bytes(body[:4])
            no_headers = deflate.compress(bytes(4)) + deflate.flush(zlib.Z_SYNC_FLUSH)
            self._control(_SYN_REPLY, body[:4] + no_headers)

    def send(self, name, data, flags=0):
        if name in self._ids:
            self.wire.write(struct.pack("!II", self._ids[name], flags << 24 | len(data)) + data)

    def feed(self, container):
        """Passes input and sizes on, until the input ends or the connection does."""
        for stream, flags, body in self._frames:
            if stream == self._ids.get("resize") and body:
                container.resize(body)
            elif stream == self._ids.get("stdin"):
                container.write(body)
                if flags & _FIN:
                    return

    def finish(self, code=0, failure=None):
        status = {"status": "Success"}
        if failure:
            status = {"status": "Failure", "message": f"Internal error occurred: {failure}"}
        elif code:
            details = {"causes": [{"reason": "ExitCode", "message": str(code)}]}
            status = {"status": "Failure", "reason": "NonZeroExitCode", "details": details}
        self.send("error", json.dumps(status).encode())
        for name in self._ids:
            self.send(name, b"", _FIN)

    def drain(self):
        for _ in self._frames:
            pass

    def _control(self, kind, body):
        self.wire.write(struct.pack("!HHI", 0x8003, kind, len(body)) + body)

    def _read_frames(self):
        """Yields each frame's stream, or its negated type if it has none, its flags and body."""
        with suppress(EOFError):
            while True:
                first, second = struct.unpack("!II", self.wire.exactly(8))
                body = self.wire.exactly(second & 0xFFFFFF)
                stream = -(first & 0xFFFF) if first >> 31 else first
                if stream in (-_RST_STREAM, -_GOAWAY):
                    return
                if stream == -_PING:
                    self._control(_PING, body)
                else:
                    yield stream, second >> 24, body


def run_command(remote, spawn):
    """Serves an exec. Its process goes on if the connection ends first."""
    try:
        container = spawn(remote.stdin, remote.tty)
    except OSError as error:
        cause = f'exec: "{error.filename}": executable file not found in $PATH: unknown'
        remote.finish(failure=f"error executing command in container: {cause}")
        return remote.drain()
    readers = container.copy_output(remote.send)

    def await_end():
        code = container.process.wait()
        for reader in readers:
            reader.join(2)
        remote.finish(code if code >= 0 else 128 - code)

    in_thread(await_end)
    remote.feed(container)
    if remote.stdin:
        container.end_input()
    return remote.drain()


def attach(remote, pod):
    """Serves an attach, which gets only the output that comes from now on."""
    pod.attached.append(remote)
    remote.feed(pod.running)
    if ends_input := remote.stdin and pod.container.get("stdinOnce") and not remote.tty:
        pod.running.end_input()  # whether the input has ended, or only its connection
    if not (ends_input and remote.has_output):
        remote.finish()
    remote.drain()
    pod.attached.remove(remote)


def forward_port(handler, port):
    """Serves one connection to a port. Neither way can be closed without the other."""
    offered = handler.headers["Sec-WebSocket-Protocol"].split(", ")
    if _V4 not in offered:
        return handler.send_error(403)
    accept = accept_key(handler.headers["Sec-WebSocket-Key"])
    headers = {"Sec-WebSocket-Accept": accept, "Sec-WebSocket-Protocol": _V4}
    wire, protocol = _upgrade(handler, "websocket", headers), ServerProtocol(state=OPEN)

    def send(channel, data):
        wire.write(Frame(Opcode.BINARY, bytes([channel]) + data).serialize(mask=False))

    def copy_back(connection):
        with suppress(OSError):
            while piece := connection.recv(32768):
                send(0, piece)
        wire.write(Frame(Opcode.CLOSE, b"").serialize(mask=False))
        wire.close()

    for channel in (0, 1):
        send(channel, port.to_bytes(2, "little"))
    try:
        connection = socket.create_connection(("127.0.0.1", port))
    except OSError:
        cause = f"dial tcp4 127.0.0.1:{port}: connect: connection refused"
        return send(1, f"error forwarding port {port} to pod: {cause}".encode())
    with connection, suppress(OSError):
        in_thread(copy_back, connection)
        while data := wire.read():
            protocol.receive_data(data)
            for frame in protocol.events_received():
                if frame.opcode is Opcode.BINARY and frame.data[:1] == b"\0":
                    connection.sendall(frame.data[1:])
                elif frame.opcode is Opcode.CLOSE:
                    connection.shutdown(socket.SHUT_RDWR)
        connection.shutdown(socket.SHUT_RDWR)
    return None


def _upgrade(handler, protocol, headers):
    lines = {"Connection": "Upgrade", "Upgrade": protocol, **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
    handler.wfile.write(f"HTTP/1.1 101 Switching Protocols\r\n{head}\r\n".encode())
    return _Wire(handler.connection)
