"""Fetches what one frame of `top` shows."""

from collections.abc import Callable
from typing import Any, NamedTuple

View = dict[str, Any]

_MOST_JOBS = 300
_WAITING = ("pending", "blocked")


class TopData(NamedTuple):
    nodes: list[View]
    queues: list[View]
    running: list[View]  # those that the caller may see
    waiting: list[View]  # in order; a group's first job stands for all, with their `count`
    total_running: int
    total_pending: int
    idle_after: float

    @property
    def gpus(self) -> list[tuple[View, View]]:
        """Every GPU, as a pair of its node and itself."""
        return [(node, gpu) for node in self.nodes for gpu in node["devices"]]

    def is_idle(self, gpu: View) -> bool:
        idle = gpu["idle_seconds"]
        return bool(gpu["allocated"] and idle is not None and idle >= self.idle_after)

    def as_json(self) -> View:
        return {
            "total_running": self.total_running,
            "total_pending": self.total_pending,
            "gpus": [{"node": n["name"], **g, "idle": self.is_idle(g)} for n, g in self.gpus],
            "queues": self.queues,
            "running": self.running,
            "waiting": self.waiting,
        }


def fetch_data(get: Callable[..., Any], idle_after: float) -> TopData:
    page = get("/api/v1/queue-rows", limit=_MOST_JOBS)
    running = [job for job in page["jobs"] if job["status"] == "running"]
    waiting = [
        job | {"count": page["waiting_in_groups"].get(job["group_id"]) or 1}
        for job in page["jobs"]
        if job["status"] in _WAITING
    ]
    nodes, queues = get("/api/v1/nodes")["nodes"], get("/api/v1/queues")["queues"]
    counts = page["total_running"], page["total_pending"]
    return TopData(nodes, queues, running, waiting, *counts, idle_after)
