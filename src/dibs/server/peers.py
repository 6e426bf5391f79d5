"""Asks the kernel which Unix account is at the other end of a connection."""

import ipaddress
import socket
import struct
from contextlib import suppress
from typing import Any

from dibs.control.access import Peer

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI")
_ENDS = struct.Struct("!HH16s16s")
_ANY_INTERFACE_AND_COOKIE = struct.pack("=I", 0) + b"\xff" * 8
_REPLY = struct.Struct("=BB2x48x12xII")  # family, state, ..., uid, inode
_TCP_LISTEN = 10

Address = tuple[str, int]


def identify_peer(connection: Any) -> Peer:
    if connection.family == socket.AF_UNIX:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return Peer(struct.unpack("=iII", credentials)[1], over_tcp=False)
    uid = address = None
    with suppress(OSError):
        ends = connection.family, connection.getpeername()[:2], connection.getsockname()[:2]
        if not ipaddress.ip_address(address := ends[1][0]).is_loopback:
            return Peer(None, True, address)
        with suppress(OSError):
            uid = owner_by_netlink(*ends)
        if uid is None:
            uid = owner_by_proc(*ends)
    return Peer(uid, True, address)


def owner_by_netlink(family: int, client: Address, server: Address) -> int | None:
    addresses = (socket.inet_pton(family, host) for host, _ in (client, server))
    request = (
        _REQUEST.pack(family, socket.IPPROTO_TCP, 0xFFFFFFFF)
        + _ENDS.pack(client[1], server[1], *addresses)
        + _ANY_INTERFACE_AND_COOKIE
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    _, state, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    return _owner(state, uid, inode)


def owner_by_proc(family: int, client: Address, server: Address) -> int | None:
    """Slower, for kernels that are built without socket diagnostics."""
    tables = [("tcp6", b"")]
    if family == socket.AF_INET:
        tables = [("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")]
    for table, prefix in tables:
        wanted = [_as_in_proc(prefix + socket.inet_pton(family, h), p) for h, p in (client, server)]
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[1:3] == wanted:
                    return _owner(int(fields[3], 16), int(fields[7]), int(fields[9]))
    return None


def _owner(state: int, uid: int, inode: int) -> int | None:
    # A socket that its owner has closed has no inode, and the kernel reports it as root's.
    return uid if inode and state != _TCP_LISTEN else None


def _as_in_proc(address: bytes, port: int) -> str:
    words = struct.unpack(f"={len(address) // 4}I", address)
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
