"""Writes metrics in Prometheus's formats. The first scrape imports this module."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from dibs import __version__
from dibs.control.loop.monitoring import Durations
from dibs.control.services.metrics import GPU_STATES, MetricsSnapshot
from dibs.model.states import ENDED, UNFINISHED
from dibs.model.units import UNIT
from dibs.model.workers import WorkerStatus

_AMOUNTS = {
    "allocated": "What a queue's running jobs hold, in GPUs, cores or bytes.",
    "deserved": "A queue's share of a resource just now.",
    "ceiling": "The most of a resource that a queue may hold.",
}


def expose(snapshot: MetricsSnapshot, accepted: str) -> tuple[bytes, str]:
    """Returns the body of a scrape's reply, and its media type."""
    registry = CollectorRegistry()
    registry.register(_Collector(snapshot))
    ProcessCollector(registry=registry)
    encode, media_type = choose_encoder(accepted)
    return encode(registry), media_type


class _Collector(Collector):
    def __init__(self, snapshot: MetricsSnapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        yield from _queues_now(self._snapshot)
        yield from _queues_so_far(self._snapshot)
        yield from _server_wide(self._snapshot)


def _queues_now(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    queues = snapshot.queues.items()
    for kind, meaning in _AMOUNTS.items():
        amounts = GaugeMetricFamily(f"dibs_queue_{kind}", meaning, labels=["queue", "resource"])
        for name, queue in queues:
            for resource, amount in getattr(queue.numbers, kind).items():
                amounts.add_metric([name, resource], amount)
        yield amounts
    for status in sorted(UNFINISHED):
        jobs = GaugeMetricFamily(
            f"dibs_queue_{status}_jobs", f"Jobs that are {status}.", labels=["queue"]
        )
        for name, queue in queues:
            jobs.add_metric([name], queue.jobs[status])
        yield jobs
    longest = GaugeMetricFamily(
        "dibs_queue_longest_wait_seconds", "The longest wait of a pending job.", labels=["queue"]
    )
    tree = GaugeMetricFamily("dibs_queue_info", "A queue's parent.", labels=["queue", "parent"])
    for name, queue in queues:
        longest.add_metric([name], queue.longest_wait)
        tree.add_metric([name, queue.parent or ""], 1)
    yield from (longest, tree)


def _queues_so_far(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    waits = HistogramMetricFamily(
        "dibs_queue_wait_seconds", "Jobs' waits for their first start.", labels=["queue"]
    )
    evictions = CounterMetricFamily("dibs_queue_evictions", "Attempts evicted.", labels=["queue"])
    ended = CounterMetricFamily(
        "dibs_queue_ended_jobs", "Jobs that have ended.", labels=["queue", "status"]
    )
    for name in snapshot.queues:
        counted = snapshot.counters.queues[name]
        waits.add_metric([name], _buckets(counted.waits), counted.waits.total)
        evictions.add_metric([name], counted.events["evicted"])
        for status in sorted(ENDED):
            ended.add_metric([name, status.value], counted.events[status])
    yield from (waits, evictions, ended)


def _server_wide(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    counters = snapshot.counters
    for name, meaning, durations in (
        ("dibs_decision_seconds", "Time to decide what starts and is evicted.", counters.decisions),
        ("dibs_commit_seconds", "Time to commit to the database.", counters.commits),
    ):
        yield HistogramMetricFamily(name, meaning, _buckets(durations), durations.total)
    gpus = GaugeMetricFamily("dibs_gpus", "GPUs on all nodes.", labels=["state"])
    for state in GPU_STATES:
        gpus.add_metric([state], snapshot.gpus[state] / UNIT)
    nodes = GaugeMetricFamily("dibs_nodes", "Nodes of every kind.", labels=["status"])
    for status in WorkerStatus:
        nodes.add_metric([status.value], snapshot.nodes[status])
    build = GaugeMetricFamily("dibs_build_info", "The server's release.", labels=["version"])
    build.add_metric([__version__], 1)
    yield from (gpus, nodes, build)


def _buckets(durations: Durations) -> list[tuple[str, int]]:
    bounds = [*map(str, durations.bounds), "+Inf"]
    return list(zip(bounds, accumulate(durations.counts), strict=True))
