"""A TCP relay to a port on loopback, such as PostgreSQL's, which fails as a network would."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port, at=("127.0.0.1", 0)):
        self._target = port
        self._listener = socket.create_server(at)
        self.port = self._listener.getsockname()[1]
        self._cut, self._cut_at = None, None
        self.carried = 0  # bytes, both ways
        self.flowing = threading.Event()  # cleared, it takes what is sent and passes nothing on
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def url_for(self, url):
        return url.replace(f":{self._target}/", f":{self.port}/") + "?sslmode=disable"

    def cut_next_commit(self, made, after=b"INSERT INTO events"):
        """Breaks the connection at the COMMIT that follows `after`, before its answer."""
        self._cut = after, made

    def cut_after(self, size):
        """Breaks the connection that is carrying data once that many more bytes have passed."""
        self._cut_at = self.carried + size

    def close(self):
        """Refuses new connections."""
        self.flowing.set()
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client):
        address, doomed = ("127.0.0.1", self._target), None
        with suppress(OSError), client, socket.create_connection(address) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                self.flowing.wait()
                if not (data := source.recv(2**16)):
                    return
                self.carried += len(data)
                if self._cut_at and self.carried > self._cut_at:
                    self._cut_at = None
                    return
                if source is client and self._cut and self._cut[0] in data:
                    doomed, self._cut = self._cut, None
                if source is client and doomed and b"COMMIT" in data:
                    if doomed[1]:
                        server.sendall(data)
                        server.recv(2**16)
                    return
                (server if source is client else client).sendall(data)
