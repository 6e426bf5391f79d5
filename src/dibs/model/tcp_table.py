"""Reads the kernel's tables of TCP sockets, which say who listens on a port and who connects."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
_LISTEN = "0A"

Address = IPv4Address | IPv6Address


class TcpSocket(NamedTuple):
    local: tuple[Address, int]
    remote: tuple[Address, int]
    listens: bool
    uid: int
    inode: int  # 0 while no process has it: before it is accepted, and after it is closed


def sockets_on(port: int) -> Iterator[TcpSocket]:
    """Yields the sockets of this network namespace that have that local port."""
    wanted = f":{port:04X}"
    for table in TABLES:
        with suppress(FileNotFoundError), open(table) as rows:  # IPv6 may be turned off
            for row in rows:
                if wanted in row and (cells := row.split())[1].endswith(wanted):
                    ends = _endpoint(cells[1]), _endpoint(cells[2])
                    yield TcpSocket(*ends, cells[3] == _LISTEN, int(cells[7]), int(cells[9]))


def socket_at(local: tuple[str, int], remote: tuple[str, int]) -> TcpSocket | None:
    """Returns the socket of a connection between those two addresses, at the `local` end."""
    ends = [(_plain(ip_address(host)), port) for host, port in (local, remote)]
    return next((each for each in sockets_on(local[1]) if [each.local, each.remote] == ends), None)


def _endpoint(cell: str) -> tuple[Address, int]:
    """Parses an address and a port. The address is written as 32-bit words of the host's order."""
    digits, _, port = cell.partition(":")
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return _plain(ip_address(packed)), int(port, 16)


def _plain(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
