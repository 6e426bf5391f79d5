"""One node, and the room that is left on it."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from dibs.model.node import Device, Node
from dibs.model.resources import Request, Target
from dibs.scheduler.changes import Placement, Ticket


class Machine:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.holders: dict[str, str] = {}  # GPU UUID -> job id
        self.used: Counter[str] = Counter()
        self.jobs: dict[str, Request] = {}
        self.gpu_jobs: dict[str, None] = {}  # dicts, since sets have no stable order
        self.plain_jobs: dict[str, None] = {}

    def take(self, ticket: Ticket, placement: Placement) -> None:
        self.jobs[ticket.id] = ticket.request
        self.holders.update(dict.fromkeys(placement.gpus, ticket.id))
        self.used.update(dict(ticket.request.resources))
        if ticket.request.gpus:
            self.gpu_jobs[ticket.id] = None
        elif ticket.request.is_plain:
            self.plain_jobs[ticket.id] = None

    def give_back(self, job_id: str, placement: Placement) -> None:
        self.used.subtract(dict(self.jobs.pop(job_id).resources))
        for uuid in placement.gpus:
            del self.holders[uuid]
        self.gpu_jobs.pop(job_id, None)
        self.plain_jobs.pop(job_id, None)

    def accepts(self, request: Request) -> bool:
        """Whether the job may run here at all. Labels choose among workers only."""
        if self.node.local:
            return request.target in (Target.AUTO, Target.LOCAL)
        labels = self.node.labels
        return request.target in (Target.AUTO, Target.WORKER) and all(
            key in labels and fnmatchcase(labels[key].lower(), glob.lower())
            for key, glob in request.labels
        )

    def could_hold(self, request: Request) -> bool:
        """Whether the job would fit if this node were empty and in good repair."""
        return choose_gpus(self.node.devices, request) is not None and all(
            amount <= self.node.resources.get(name, 0) for name, amount in request.resources
        )

    def free(self, resource: str) -> int:
        return self.node.resources.get(resource, 0) - self.used[resource]

    def free_devices(self) -> list[Device]:
        return [d for d in self.node.devices if d.usable and d.uuid not in self.holders]

    def place(self, request: Request) -> Placement | None:
        if any(amount > self.free(name) for name, amount in request.resources):
            return None
        devices = choose_gpus(self.free_devices(), request) if request.gpus else []
        if devices is None:
            return None
        return Placement(self.node.name, tuple(device.uuid for device in devices))


def choose_gpus(devices: Iterable[Device], request: Request) -> list[Device] | None:
    """The lowest indices that will do, all of one model if possible."""
    if not request.gpus:
        return []
    suitable = [device for device in devices if device.suits(request)]
    if request.devices:
        # The order that the user wrote is the order that the job sees.
        suitable.sort(key=lambda device: request.devices.index(device.index))
    same_model: dict[str, list[Device]] = {}
    # One process can use two models, but not two vendors, nor a MIG slice beside a whole card.
    compatible: dict[tuple[str, bool], list[Device]] = {}
    for device in suitable:
        same_model.setdefault(device.name, []).append(device)
        compatible.setdefault((device.vendor, device.mig), []).append(device)
    for group in (*same_model.values(), *compatible.values()):
        if len(group) >= request.gpus:
            return group[: request.gpus]
    return None
