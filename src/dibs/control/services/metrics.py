"""The figures that monitoring reads. None is about one job or one person."""

import math
from collections import Counter
from copy import deepcopy

from msgspec import Struct

from dibs.control.loop.monitoring import Counters
from dibs.control.nodes.node_status import count_nodes, gpu_samples
from dibs.control.state.view import StateView
from dibs.model.node import IDLE_AFTER_SECONDS, Device, Node
from dibs.model.queue import lineage
from dibs.model.states import Status
from dibs.model.units import UNIT
from dibs.model.workers import WorkerStatus
from dibs.sim.plan import QueueReport, report_of

GPU_STATES = ("free", "held", "idle", "outside", "fault", "closed")


class QueueMetrics(Struct):
    """The figures of a queue, with those of its whole subtree."""

    parent: str | None
    numbers: QueueReport
    jobs: Counter[Status]
    longest_wait: float = 0.0


class MetricsSnapshot(Struct, frozen=True):
    """A copy of all the figures, which another thread may use."""

    queues: dict[str, QueueMetrics]
    gpus: Counter[str]  # thousandths, by state
    nodes: Counter[WorkerStatus]
    counters: Counters


def take_snapshot(state: StateView, counters: Counters) -> MetricsSnapshot:
    return MetricsSnapshot(
        _queues(state), _gpus_by_state(state), count_nodes(state), deepcopy(counters)
    )


def _queues(state: StateView) -> dict[str, QueueMetrics]:
    found = {
        name: QueueMetrics(state.queues[name].parent, report_of(numbers), Counter())
        for name, numbers in state.scheduler.queue_numbers().items()
    }
    for kind, jobs in state.census.kinds.items():
        waiting = (job for job in jobs.values() if job.waiting_since is not None)
        lead = max((job.waited - (job.waiting_since or 0.0) for job in waiting), default=-math.inf)
        for metrics in (found[queue.name] for queue in lineage(state.queues, kind.queue)):
            metrics.jobs[kind.status] += len(jobs)
            metrics.longest_wait = max(metrics.longest_wait, state.now() + lead)
    return found


def _gpus_by_state(state: StateView) -> Counter[str]:
    """Adds up the GPUs in each state. A shared card is partly held, and partly in another."""
    amounts: Counter[str] = Counter()
    for node in state.scheduler.nodes.values():
        if (worker := state.fleet.worker_named(node.name)) and worker.removed:
            continue
        holders = state.scheduler.gpu_holders(node.name)
        for device in node.devices:
            held = 0
            if device.uuid in holders and not device.fault:
                held = min(sum(holders[device.uuid].values()), UNIT)
                use = gpu_samples(state, node).get(device.uuid)
                is_idle = use and (use.idle_seconds or 0) >= IDLE_AFTER_SECONDS
                amounts["idle" if is_idle else "held"] += held
            amounts[_state_of_rest(device, node)] += UNIT - held
    return +amounts


def _state_of_rest(device: Device, node: Node) -> str:
    if device.fault:
        return "fault"
    if device.outsider:
        return "outside"
    return "closed" if node.closed or device.drained else "free"
