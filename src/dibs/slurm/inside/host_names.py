"""Chooses what `SLURM_JOB_NODELIST` calls each node. Scripts dial these names, so they must work.

A node keeps its name in dibs if that leads to it, and otherwise goes by its address.
"""

import os
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from dibs.model.loopback import is_loopback
from dibs.slurm.inside.link import in_background

# A name that no server knows can take far longer to fail.
_LOOK_UP_SECONDS = 2.0
_LOOPBACK = "127.0.0.1"


def look_up(names: Sequence[str]) -> dict[str, list[str]]:
    """Returns the addresses that each name has on this machine: none, if no answer comes soon."""
    found: dict[str, list[str]] = {name: [] for name in names}

    def ask(name: str) -> None:
        with suppress(OSError):
            answers = socket.getaddrinfo(os.fsencode(name), None, type=socket.SOCK_STREAM)
            found[name] = [str(answer[4][0]) for answer in answers]

    deadline = time.monotonic() + _LOOK_UP_SECONDS
    for thread in [in_background(ask, name) for name in found]:
        thread.join(max(0.0, deadline - time.monotonic()))
    return dict(found)


def own_addresses() -> list[str]:
    import psutil  # slow to load, and only a job on several nodes needs it

    entries = (entry for each in psutil.net_if_addrs().values() for entry in each)
    return [each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]


def name_of_only_node(name: str) -> str:
    """Returns the name of a job's only node, which need work nowhere but on that node."""
    for candidate in dict.fromkeys((name, socket.gethostname())):
        if any(map(_is_own, look_up([candidate])[candidate][:1])):
            return candidate
    return _LOOPBACK


def name_among_others(
    name: str, rank: int, address: str, own: Collection[str], answers: Sequence[Sequence[str]]
) -> str:
    """Returns the name of one of several nodes.

    The others reach it at `address`, it has the addresses `own`, and `answers` are those that
    other nodes found for its name.
    """
    if is_loopback(address):  # the nodes share one machine, which has many such addresses
        leads_there = all(any(map(is_loopback, found)) for found in answers)
        return name if leads_there else f"127.0.{rank // 250}.{rank % 250 + 1}"
    reachable = {address, *(each for each in own if not is_loopback(each))}
    return name if all(reachable.intersection(found) for found in answers) else address


def _is_own(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((address, 0))
        return True
    return False
