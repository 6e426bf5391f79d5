"""What a decision costs on 1,000 nodes of 8 GPUs, shared by 200 queues.

.venv/bin/python benchmarks/scheduler.py
"""

import random
import sys
import time
from statistics import median

from harness import Figure, report
from msgspec.structs import replace

from dibs.model.node import Device, Node
from dibs.model.queue import BUILT_IN, Queue
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SchedJob

NODES, DEPARTMENTS, TEAMS_EACH = 1000, 20, 10
DECISIONS = 300
GPU, GIB = "nvidia.com/gpu", 2**30 * 1000
SIZES = [1] * 12 + [2] * 4 + [4] * 3 + [8]
PARTS = [100, 250, 250, 500, 500, 750]


class Cluster:
    """Half of each department's teams state what they deserve, and the rest go by weight."""

    def __init__(self, waiting: int, parts: bool) -> None:
        self.parts = parts  # whether a third of the jobs ask for a part of a GPU
        self.chance, self.now, self.waiting = random.Random(0), 0.0, waiting
        self.scheduler = Scheduler(Settings())
        self.jobs: dict[str, SchedJob] = {}
        tree = dict(BUILT_IN)
        for d in range(DEPARTMENTS):
            tree[f"d{d}"] = Queue(name=f"d{d}", deserved={GPU: 400_000})
            for t in range(TEAMS_EACH):
                stated = {GPU: 40_000} if t % 2 else {}
                name = f"d{d}-t{t}"
                tree[name] = Queue(name=name, parent=f"d{d}", deserved=stated, weight=1 + t % 3)
        self.teams = [name for name in tree if "-" in name]
        self.scheduler.apply(messages.SetQueues(tree))
        for n in range(NODES):
            devices = tuple(Device(uuid=f"{n}/{i}", index=i, name="A100") for i in range(8))
            resources = {"cpu": 128_000, "memory": 1024 * GIB}
            self.scheduler.apply(
                messages.SetNode(Node(name=f"n{n}", devices=devices, resources=resources))
            )
        self.top_up()

    def top_up(self) -> None:
        while len(self.scheduler.waiting) < self.waiting:
            gpus, order = self.chance.choice(SIZES), len(self.jobs)
            part = self.chance.choice(PARTS) if self.parts and order % 3 == 0 else None
            amount = part or gpus * 1000
            resources = ("cpu", amount * 8), ("memory", amount * 64 * GIB // 1000)
            self.jobs[f"j{order}"] = job = SchedJob(
                id=f"j{order}",
                order=order,
                queue=self.chance.choice(self.teams),
                request=Request(gpus=1 if part else gpus, gpu_fraction=part, resources=resources),
                priority=30,
                time_limit=self.chance.choice([None, 4 * 3600.0, 86400.0]),
                waiting_since=self.now,
            )
            self.scheduler.apply(messages.Enqueue(job))

    def settle(self) -> None:
        while evictions := self.scheduler.decide(self.now).evictions:
            for eviction in evictions:
                again = replace(self.jobs[eviction.job_id], waiting_since=self.now)
                self.scheduler.apply(messages.Enqueue(again))
        self.top_up()

    def fill(self) -> float:
        began = time.perf_counter()
        placed = len(self.scheduler.decide(self.now).starts)
        return placed / (time.perf_counter() - began)

    def after_one_ends(self) -> float:
        times = []
        for _ in range(DECISIONS):
            self.settle()
            ended = self.chance.choice(list(self.scheduler.running))
            self.now += 1
            began = time.perf_counter()
            self.scheduler.apply(messages.Remove(ended))
            evictions = self.scheduler.decide(self.now).evictions
            times.append((time.perf_counter() - began) * 1000)
            for eviction in evictions:
                self.scheduler.apply(messages.Enqueue(self.jobs[eviction.job_id]))
        return median(times)

    def starved(self) -> float:
        """Every queue's first job has waited the threshold, and reserves against all."""
        self.now += 3600
        return self.after_one_ends()


def measure_all(parts: bool) -> list[Figure]:
    short, long = Cluster(10_000, parts), Cluster(100_000, parts)
    short.fill()
    rate = median([long.fill(), *(Cluster(100_000, parts).fill() for _ in range(4))])
    mix = "a third of the jobs fractional" if parts else "whole GPUs"
    figures = [Figure(f"{mix}: filling the empty cluster", rate, "jobs/s", at_least=5000)]
    for name, measure in (("", Cluster.after_one_ends), (", all starving", Cluster.starved)):
        few, many = measure(short), measure(long)
        figures += [
            Figure(f"  decision after an end, 100,000 waiting{name}", many, "ms", at_most=10),
            Figure("    against 10,000 waiting", many / few, "x", at_most=2),
        ]
    return figures


if __name__ == "__main__":
    sys.exit(report([*measure_all(parts=False), *measure_all(parts=True)]))
