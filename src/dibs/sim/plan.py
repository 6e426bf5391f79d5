"""The plan of one decision, as the report that `dibs plan` shows."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field, to_builtins

from dibs.model.node import Node
from dibs.model.queue import Amounts
from dibs.model.reasons import ReasonCode
from dibs.model.units import as_number
from dibs.scheduler.core import QueueNumbers, Scheduler
from dibs.scheduler.messages import Change, PlannedStart
from dibs.sim.scenario import read_scenario

Numbers = dict[str, float]


class Started(Struct):
    job: str
    nodes: list[str]
    gpus: list[list[int]]  # the indices of its cards on each of those


class Evicted(Struct):
    job: str
    for_job: str = field(name="for")
    cause: str = ""


class WaitingJob(Struct):
    job: str
    reason: ReasonCode
    message: str


class QueueReport(Struct):
    """Amounts are plain numbers: GPUs, cores, bytes."""

    allocated: Numbers
    deserved: Numbers
    ceiling: Numbers
    share: float


class PlanReport(Struct):
    """`start` includes jobs that get their room from `evict`. `queues` is as it will then be."""

    start: list[Started]
    evict: list[Evicted]
    waiting: list[WaitingJob]
    queues: dict[str, QueueReport]


def plan(history: list[Change], now: float = 0.0) -> PlanReport:
    scheduler = Scheduler.rebuilt_from(history)
    decided = scheduler.decide(now)
    starts = [*decided.starts, *decided.promises]
    starting = {start.job_id for start in starts}
    waiting = [job_id for job_id in scheduler.waiting if job_id not in starting]
    reasons = {job_id: scheduler.explain(job_id) for job_id in waiting}
    return PlanReport(
        [_started(start, scheduler.nodes) for start in starts],
        [Evicted(e.job_id, e.for_job, e.cause) for e in decided.evictions],
        [WaitingJob(job_id, reason.code, reason.message) for job_id, reason in reasons.items()],
        {name: report_of(each) for name, each in scheduler.queue_numbers(planned=True).items()},
    )


def _started(start: PlannedStart, nodes: Mapping[str, Node]) -> Started:
    gpus = []
    for slot in start.placement:
        index_of = {device.uuid: device.index for device in nodes[slot.node].devices}
        gpus.append([index_of[uuid] for uuid in slot.gpus])
    return Started(start.job_id, [slot.node for slot in start.placement], gpus)


def plan_scenario(text: str, source: str) -> Any:
    """Returns a scenario's report as plain data, as the server would send it."""
    return to_builtins(plan(read_scenario(text, source)))


def report_of(numbers: QueueNumbers) -> QueueReport:
    amounts = map(plain_numbers, (numbers.allocated, numbers.deserved, numbers.ceiling))
    allocated, deserved, ceiling = amounts
    return QueueReport(allocated, deserved, ceiling, round(numbers.share, 6))


def plain_numbers(amounts: Amounts) -> Numbers:
    return {name: as_number(amount) for name, amount in amounts.items()}
