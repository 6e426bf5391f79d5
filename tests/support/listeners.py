"""Jobs that listen on a port, and a client's streams to them."""

import os
import sys
from itertools import takewhile

from dibs.client.connection import Connection
from dibs.client.endpoint import parse_url
from dibs.client.streams.stream import open_stream
from dibs.model.frames import Channel
from tests.support.lab import eventually

# Listens at each address that it is given. What a client sends first chooses what it then does.
SERVER = """
import os, socket, sys, threading, time
def serve(c):
    first = c.recv(65536)
    if first == b"flood":
        while True: c.sendall(bytes(2**16))
    elif first == b"stall": time.sleep(600)
    elif first == b"where": c.sendall(c.getsockname()[0].encode())
    elif first == b"exit": os._exit(0)
    else:
        while first: c.sendall(first); first = c.recv(65536)
        c.sendall(b".")
    c.close()
def accept(s):
    while True: threading.Thread(target=serve, args=(s.accept()[0],)).start()
threading.excepthook = lambda _: None
for address in sys.argv[2:]:
    family = socket.AF_INET if "." in address else socket.AF_INET6
    at = address.replace("both", "::"), int(sys.argv[1])
    s = socket.create_server(at, family=family, dualstack_ipv6=address == "both")
    threading.Thread(target=accept, args=(s,)).start()
print("see http://0.0.0.0:%s/page?token=secret" % sys.argv[1], flush=True)
time.sleep(600)
"""
# Debian's Python, where there is one, since another account may be unable to run the tests' own.
PYTHON = "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else sys.executable


def listening_job(lab, *addresses, port="{port}", **options):
    """Submits `SERVER`, and returns the job's id once it listens."""
    command = [PYTHON, "-Sc", SERVER, port, *(addresses or ["127.0.0.1"])]
    job = lab.submit(*command, port=port == "{port}", **options)
    for rank in range(options.get("nodes", 1)):
        eventually(lambda rank=rank: b"see" in lab.log(job, rank=rank), "the job to listen")
    return job


def connection_of(person):
    """Returns a connection over TCP, as the holder of `person`'s token if it has one."""
    endpoint = parse_url(person.url, "the URL")._replace(token=getattr(person, "token", None))
    return Connection([endpoint], print, may_start=False)


def forward_stream(person, job, first=None, rank=0, **request):
    """Opens one connection to a job."""
    stream = open_stream(connection_of(person), {"kind": "forward", **request}, job, rank)
    try:
        assert stream.receive().json()["port"]
    except BaseException:
        stream.close()
        raise
    if first:
        stream.send(Channel.INPUT, first)
    return stream


def output_of(stream):
    """Returns all that the job sends, up to the end of its bytes."""
    with stream:
        return b"".join(f.data for f in takewhile(lambda f: f.channel is Channel.OUTPUT, stream))


def echoes(stream):
    stream.send(Channel.INPUT, b"ping")
    return stream.receive() == (Channel.OUTPUT, b"ping")
