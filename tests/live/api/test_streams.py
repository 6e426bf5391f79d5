"""Streams through a real server and a real worker, with a forward as the kind."""

import os
import sys
import threading

import pytest

from dibs.client.connection import Connection
from dibs.client.endpoint import parse_url
from dibs.client.streams.stream import open_stream
from dibs.model import errors
from dibs.model.frames import Channel
from tests.support.lab import eventually
from tests.support.workers import join

ECHO = """
import socket
s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1], flush=True)
while True:
    c = s.accept()[0]
    while d := c.recv(65536): c.sendall(d)
    c.close()
"""


@pytest.mark.parametrize("target", ["local", "worker"])
def test_smoke(lab, target):
    join(lab, "w", "--shared-fs")
    job = lab.submit(sys.executable, "-c", ECHO, target=target)
    port = int(eventually(lambda: lab.log(job)))
    connection = Connection([parse_url(lab.url, "it")], print, False)
    data = os.urandom(200_000)
    with open_stream(connection, {"kind": "forward", "port": port}, job) as stream:

        def send():
            for _ in range(100):
                stream.send(Channel.INPUT, data)
            stream.send(Channel.EOF)

        threading.Thread(target=send).start()
        assert b"".join(f.data for f in stream if f.channel is Channel.OUTPUT) == data * 100
    with pytest.raises(errors.NotFound):
        open_stream(connection, {"kind": "forward", "port": port}, "nope")
    with pytest.raises(errors.Forbidden):
        open_stream(
            connection, {"kind": "forward", "port": connection.endpoint.port}, job
        ).receive()
    with pytest.raises(errors.Unauthenticated, match="know"):
        open_stream(Connection([connection.endpoint._replace(token="x")], print, False), {}, job)
