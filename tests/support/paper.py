"""A cluster on paper: the real scheduler, told and asked in few words."""

from msgspec.structs import replace

from dibs.model.node import Device, Node, Place
from dibs.model.queue import BUILT_IN, Queue
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler

GPU, A100, V100 = "nvidia.com/gpu", "nvidia.com/a100", "nvidia.com/v100"
HOUR = 3600.0
UNCAPPED = Settings(local_job_max_concurrent=None, cpu_job_max_concurrent=None)


def node(name, *models, cpus=8, local=False, labels=None, **changed):
    devices = tuple(
        replace(Device(uuid=f"{name}{n}", index=n, name=model), **changed.get(f"gpu{n}", {}))
        for n, model in enumerate(models)
    )
    resources = {"cpu": round(cpus * 1000), "memory": 64_000}
    return Node(
        name=name,
        devices=devices,
        resources=resources,
        place=Place.LOCAL if local else Place.WORKER,
        labels=labels or {},
    )


def box(gpus=4, **options):
    return node("n", *["A100"] * gpus, local=True, **options)


def queue(name, **fields):
    """A bare number is that many GPUs."""
    for quota in fields.keys() & {"guarantee", "deserved", "capability"}:
        amounts = fields[quota] if isinstance(fields[quota], dict) else {GPU: fields[quota]}
        fields[quota] = {resource: int(amount * 1000) for resource, amount in amounts.items()}
    return Queue(name=name, **fields)


class Paper:
    def __init__(self, *things, settings=UNCAPPED, **changed):
        self.settings = replace(settings, **changed)
        self.scheduler = Scheduler(self.settings)
        self.nodes = {thing.name: thing for thing in things if isinstance(thing, Node)}
        self.set_queues(*(thing for thing in things if isinstance(thing, Queue)))
        for each in self.nodes.values():
            self.scheduler.apply(messages.SetNode(each))
        self.now = 0.0
        self.tickets, self.running, self.started_at = {}, {}, {}
        self.leaving = {}

    def set_queues(self, *queues):
        self.tree = {**BUILT_IN, **{each.name: each for each in queues}}
        self.scheduler.apply(messages.SetQueues(self.tree))

    def add(self, names, queue="default", gpus=1, cpus=0, memory=0, request=None, **fields):
        resources = tuple((n, int(a * 1000)) for n, a in (("cpu", cpus), ("memory", memory)) if a)
        fields.setdefault("waiting_since", self.now)
        for name in names.split():
            self.tickets[name] = messages.SchedJob(
                id=name,
                order=len(self.tickets),
                queue=queue,
                request=Request(gpus=gpus, resources=resources, **(request or {})),
                **fields,
            )
            self.scheduler.apply(messages.Enqueue(self.tickets[name]))
        return self

    def decide(self, after=0.0):
        """Returns who starts and who is evicted, each as one string."""
        self.now += after
        self.plan = plan = self.scheduler.decide(self.now)
        for start in plan.starts:
            self.running[start.job_id], self.started_at[start.job_id] = start.placement, self.now
        self.leaving |= {eviction.job_id: eviction.for_job for eviction in plan.evictions}
        moved = (plan.starts, plan.evictions)
        return tuple(" ".join(sorted(move.job_id for move in moves)) for moves in moved)

    def run(self, names, *args, **options):
        """Adds jobs that must start at once."""
        assert self.add(names, *args, **options).decide()[0].split() == sorted(names.split())
        return self

    def end(self, names):
        """An evicted job waits again; any other is gone."""
        for name in names.split():
            self.running.pop(name, None)
            if self.leaving.pop(name, None):
                self.tickets[name] = replace(self.tickets[name], waiting_since=self.now)
                self.scheduler.apply(messages.Enqueue(self.tickets[name]))
            else:
                self.scheduler.apply(messages.Remove(name))
        return self

    def gpus_of(self, name):
        return " ".join(uuid for slot in self.running[name] for uuid in slot.gpus)

    def why(self, name):
        return self.scheduler.explain(name)

    def numbers(self, field, resource=GPU):
        found = self.scheduler.queue_numbers().items()
        return {name: getattr(each, field)[resource] / 1000 for name, each in found}
