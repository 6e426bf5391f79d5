"""Chooses the ports that jobs are given: a gang's meeting point, and each replica's own."""

import zlib
from collections.abc import Iterator

from dibs.control.state.view import StateView
from dibs.model.job import Attempt, JobRecord, Replica
from dibs.model.node import Place
from dibs.model.workers import JOB_PORTS


def master_port(state: StateView, job: JobRecord, attempt: Attempt) -> int:
    """Returns the port on which rank 0 is to wait for the others."""
    start = int(job.id, 16) + attempt.number
    return _free_port(state, attempt.parts[0], _held_by_jobs(state, attempt), start)


def give_job_ports(state: StateView, attempt: Attempt) -> None:
    """Gives each replica of a job with `port` one of its own."""
    held = _held_by_jobs(state, attempt)
    for replica in attempt.parts:
        # A node withdraws a launch whose port it finds taken, and the next has another handle.
        start = zlib.crc32(replica.handle.encode())
        replica.job_port = _free_port(state, replica, held, start)
        held.setdefault(replica.job_port, set()).add(replica.node)


def _held_by_jobs(state: StateView, new: Attempt) -> dict[int, set[str]]:
    """Returns the ports that running replicas and those of `new` were given, with their nodes."""
    held: dict[int, set[str]] = {}
    running = (job.running_attempt for job in state.running_jobs())
    for attempt in filter(None, (new, *running)):
        for replica in attempt.parts:
            for port in filter(None, (replica.port, replica.job_port)):
                held.setdefault(port, set()).add(replica.node)
    return held


def _free_port(state: StateView, replica: Replica, held: dict[int, set[str]], start: int) -> int:
    """Returns a port that is free on the replica's node, as far as the server has heard.

    One that no job has on any node is preferred, since several workers may share one machine.
    """
    busy: frozenset[int] = frozenset()
    if replica.place is Place.LOCAL:
        busy = state.backends.local.busy_ports()
    elif worker := state.fleet.worker_named(replica.node):
        busy = state.backends.workers.presence(worker.id).busy_ports

    def candidates() -> Iterator[int]:
        ports = (JOB_PORTS[(start + n) % len(JOB_PORTS)] for n in range(len(JOB_PORTS)))
        return (port for port in ports if port not in busy)

    unused = (port for port in candidates() if port not in held)
    unused_here = (port for port in candidates() if replica.node not in held.get(port, ()))
    return next(unused, None) or next(unused_here, JOB_PORTS[0])
