"""One look at the server."""

from collections.abc import Callable
from typing import Any, NamedTuple

View = dict[str, Any]

_MOST_JOBS = 300  # that run, and as many that wait


class Snapshot(NamedTuple):
    nodes: list[View]
    queues: list[View]
    jobs: list[View]  # running, then waiting in their order; those that the caller may see
    running: int
    pending: int
    idle_after: float

    @property
    def gpus(self) -> list[tuple[View, View]]:
        """Each after its node."""
        return [(node, gpu) for node in self.nodes for gpu in node["devices"]]

    def is_idle(self, gpu: View) -> bool:
        idle = gpu["idle_seconds"]
        return bool(gpu["allocated"] and idle is not None and idle >= self.idle_after)

    def as_json(self) -> View:
        return {
            "running": self.running,
            "pending": self.pending,
            "gpus": [{"node": n["name"], **g, "idle": self.is_idle(g)} for n, g in self.gpus],
            "queues": self.queues,
            "jobs": self.jobs,
        }


def take_snapshot(get: Callable[..., Any], idle_after: float) -> Snapshot:
    line = get("/api/queue", limit=2 * _MOST_JOBS)
    jobs = line["entries"]
    if (
        len(jobs) > _MOST_JOBS and jobs[_MOST_JOBS]["status"] == "running"
    ):  # they crowd out the rest
        waiting = get("/api/queue", status="pending", limit=_MOST_JOBS)["entries"]
        jobs = jobs[:_MOST_JOBS] + waiting
    nodes, queues = get("/api/v1/nodes")["nodes"], get("/api/v1/queues")["queues"]
    return Snapshot(nodes, queues, jobs, line["total_running"], line["total_pending"], idle_after)
