"""What a replay came to, in numbers."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec import Struct, structs

from dibs.sim.replay.engine import ReplayResult, Stint
from dibs.sim.replay.workload import ReplaySite


class Figures(Struct):
    """The waits are of completed jobs, and None if there are none."""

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
    site: ReplaySite
    outcome: ReplayResult
    summary: Summary
    began: float


def sum_up(name: str, site: ReplaySite, outcome: ReplayResult, began: float) -> ReplayRun:
    """It spans from the first submission to the last end."""
    span = outcome.stints[-1].end - began if outcome.stints else 0.0
    stints: defaultdict[str, list[Stint]] = defaultdict(list)
    for stint in outcome.stints:
        stints[stint.job.queue].append(stint)
    rejected = Counter(job.queue for job, _ in outcome.rejected)
    queues = {
        queue: _figures(stints[queue], rejected[queue], site.gpus * span)
        for queue in sorted({*stints, *rejected})
    }
    whole = structs.asdict(_figures(outcome.stints, rejected.total(), site.gpus * span))
    summary = Summary(
        **whole, name=name, gpus=site.gpus, span_seconds=round(span, 3), queues=queues
    )
    return ReplayRun(site, outcome, summary, began)


def _figures(stints: list[Stint], rejected: int, gpu_seconds: float) -> Figures:
    waits = sorted([stint.wait for stint in stints if not stint.evicted])
    held = math.fsum([stint.gpus * (stint.end - stint.start) for stint in stints])
    lost = math.fsum([stint.gpus * stint.lost for stint in stints if stint.lost])
    return Figures(
        jobs=len(waits) + rejected,
        completed=len(waits),
        rejected=rejected,
        mean_wait_seconds=round(math.fsum(waits) / len(waits), 3) if waits else None,
        p95_wait_seconds=round(waits[-(-len(waits) * 95 // 100) - 1], 3) if waits else None,
        gpu_utilization=round(held / gpu_seconds, 6) if gpu_seconds else 0.0,
        gpu_hours=round(held / 3600, 6),
        evictions=len(stints) - len(waits),
        lost_gpu_hours=round(lost / 3600, 6),
    )
