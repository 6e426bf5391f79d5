"""Tells one machine from another, since a host's name alone may be `ubuntu` on both."""

import hashlib
import os


def read_boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip().replace("-", "")[:12]


def machine_id(boot: str, host: str) -> str:
    """Returns an id that lasts until a reboot. A container has its own, since its GPUs differ."""
    return hashlib.sha256(f"{boot} {host}".encode(errors="replace")).hexdigest()[:16]


def this_machine_id() -> str | None:
    """Returns this machine's id, or None on a system that cannot be a node."""
    system = os.uname()
    return machine_id(read_boot_id(), system.nodename) if system.sysname == "Linux" else None
