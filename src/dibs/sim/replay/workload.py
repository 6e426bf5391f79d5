"""What is replayed: jobs, and a cluster to run them on."""

from msgspec import Struct

from dibs.model.node import Node
from dibs.model.queue import Queue
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler


class PastJob(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    queue: str
    submitted: float
    duration: float
    request: Request
    replicas: int | None = None  # None where only the GPUs in all are known
    priority: int = 0
    preemptible: bool = True
    time_limit: float | None = None
    user_id: int = 0


class ReplaySite(Struct, frozen=True):
    settings: Settings
    nodes: list[Node]
    queues: dict[str, Queue]

    @property
    def gpus(self) -> int:
        return sum(len(node.devices) for node in self.nodes)

    def scheduler(self) -> Scheduler:
        rules: list[messages.Change] = [
            messages.SetSettings(self.settings),
            messages.SetQueues(self.queues),
        ]
        return Scheduler.rebuilt_from([*rules, *map(messages.SetNode, self.nodes)])


class Workload(Struct, frozen=True):
    site: ReplaySite
    jobs: list[PastJob]
