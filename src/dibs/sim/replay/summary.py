"""The results of a replay, in numbers."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec import Struct, structs

from dibs.sim.replay.engine import ReplayAttempt, ReplayResult


class Figures(Struct):
    """The results of a queue, or of all. Waits are of completed jobs; None if there are none."""

    jobs: int
    completed: int
    rejected: int
    mean_wait_seconds: float | None
    p95_wait_seconds: float | None
    gpu_utilization: float  # the part of all the cluster's GPU time, from 0 to 1
    gpu_hours: float
    evictions: int
    lost_gpu_hours: float


class Summary(Figures):
    name: str
    gpus: int
    span_seconds: float
    queues: dict[str, Figures]


class ReplayRun(NamedTuple):
    result: ReplayResult
    summary: Summary
    began: float


def summarize(name: str, gpus: int, result: ReplayResult, began: float) -> ReplayRun:
    """Returns a run's results, over the time from the first submission to the last end."""
    span = result.attempts[-1].end - began if result.attempts else 0.0
    attempts: defaultdict[str, list[ReplayAttempt]] = defaultdict(list)
    for attempt in result.attempts:
        attempts[attempt.job.queue].append(attempt)
    rejected = Counter(job.queue for job, _ in result.rejected)
    queues = {
        queue: _figures(attempts[queue], rejected[queue], gpus * span)
        for queue in sorted({*attempts, *rejected})
    }
    whole = structs.asdict(_figures(result.attempts, rejected.total(), gpus * span))
    summary = Summary(**whole, name=name, gpus=gpus, span_seconds=round(span, 3), queues=queues)
    return ReplayRun(result, summary, began)


def _figures(attempts: list[ReplayAttempt], rejected: int, gpu_seconds: float) -> Figures:
    waits = sorted([attempt.wait for attempt in attempts if not attempt.evicted])
    held = math.fsum([attempt.gpus * (attempt.end - attempt.start) for attempt in attempts])
    lost = math.fsum([attempt.gpus * attempt.lost for attempt in attempts if attempt.lost])
    return Figures(
        jobs=len(waits) + rejected,
        completed=len(waits),
        rejected=rejected,
        mean_wait_seconds=round(math.fsum(waits) / len(waits), 3) if waits else None,
        p95_wait_seconds=round(waits[-(-len(waits) * 95 // 100) - 1], 3) if waits else None,
        gpu_utilization=round(held / gpu_seconds, 6) if gpu_seconds else 0.0,
        gpu_hours=round(held / 3600, 6),
        evictions=len(attempts) - len(waits),
        lost_gpu_hours=round(lost / 3600, 6),
    )
