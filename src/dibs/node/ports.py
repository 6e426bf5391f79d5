"""Finds the ports in use on this machine, which a gang's rank 0 therefore cannot have."""

from contextlib import suppress

from dibs.model.workers import GANG_PORTS


def busy_ports() -> frozenset[int]:
    found: set[int] = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            next(rows)
            found.update(int(row.split()[1].rpartition(":")[2], 16) for row in rows)
    return frozenset(port for port in found if port in GANG_PORTS)
