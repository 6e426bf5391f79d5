"""Ports for servers that are told theirs beforehand, or that come back on the same one.

A port that the kernel picked may go to any other process in the moment that it is free. These lie
below the kernel's range and below that of gangs, and each process of the tests has its own block.
"""

import socket
from contextlib import suppress
from functools import cache
from itertools import cycle, islice

_PORTS, _BLOCK = range(10000, 20000), 250


def spare_port():
    _, ports = _own_block()
    for port in islice(ports, _BLOCK):
        # Without SO_REUSEADDR, so that a port which an earlier test left in TIME_WAIT is passed by.
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port
    raise OSError("every port of this process's block is taken")


@cache
def _own_block():
    """With the socket whose name claims it, for as long as the process lives."""
    claim = socket.socket(socket.AF_UNIX)
    for first in _PORTS[::_BLOCK]:
        with suppress(OSError):
            claim.bind(f"\0dibs-test-ports-{first}")
            return claim, cycle(range(first, first + _BLOCK))
    raise OSError("other processes of the tests have all blocks of ports")
