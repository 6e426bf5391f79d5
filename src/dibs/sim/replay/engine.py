"""The clock of a replay. It only tells the scheduler what happened, and does what that plans."""

import heapq
import math
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.resources import Request
from dibs.scheduler.messages import Enqueue, Placement, Remove, SchedJob
from dibs.sim.replay.workload import PastJob, ReplaySite

_JOBS_BETWEEN_REPORTS = 200


class Stint(Struct, frozen=True, gc=False):
    """One attempt."""

    job: PastJob
    placement: Placement
    queued: float
    start: float
    end: float
    evicted: bool
    lost: float  # seconds of work since its last checkpoint
    wait: float  # of the whole job, so far

    @property
    def gpus(self) -> int:
        return len(self.placement) * len(self.placement[0].gpus)


class ReplayResult(Struct, frozen=True):
    stints: list[Stint]  # in the order of their ends
    rejected: list[tuple[PastJob, str]]  # each with the reason


class _Live(Struct, gc=False):
    job: PastJob
    ticket: SchedJob
    left: float  # seconds of work
    waited: float = 0.0
    lost: float = 0.0
    placement: Placement = ()
    started: float = 0.0
    ends: float | None = None

    def stint(self, now: float, evicted: bool, lost: float) -> Stint:
        queued, wait = self.ticket.waiting_since or 0.0, self.waited + self.lost + lost
        return Stint(self.job, self.placement, queued, self.started, now, evicted, lost, wait)


class Engine:
    """Jobs start and stop in no time. `report` hears of how many more are done with."""

    def __init__(
        self, site: ReplaySite, checkpoint_every: float, report: Callable[[int], None]
    ) -> None:
        self._scheduler, self._every, self._report = site.scheduler(), checkpoint_every, report
        self._node_sizes = sorted({len(node.devices) for node in site.nodes} - {0}, reverse=True)
        self._shapes: dict[object, tuple[Request, int] | str] = {}
        self._live: dict[str, _Live] = {}
        self._ends: list[tuple[float, int, str]] = []
        self._outcome = ReplayResult([], [])

    def run(self, jobs: list[PastJob]) -> ReplayResult:
        """The jobs come in the order of their submission."""
        scheduler, ends, arrived, reported = self._scheduler, self._ends, 0, 0
        arrivals = [*(job.submitted for job in jobs), math.inf]
        while True:
            now = min(arrivals[arrived], ends[0][0] if ends else math.inf, scheduler.next_change())
            if now == math.inf:
                break
            while ends and ends[0][0] <= now:
                self._end(heapq.heappop(ends)[2], now)
            while arrivals[arrived] <= now:
                self._submit(jobs[arrived], arrived)
                arrived += 1
            while self._decide(now):
                pass
            if (done := arrived - len(self._live)) >= reported + _JOBS_BETWEEN_REPORTS:
                self._report(done - reported)
                reported = done
        # With nothing else running, these still do not start.
        self._outcome.rejected.extend(
            (live.job, scheduler.explain(job_id).message) for job_id, live in self._live.items()
        )
        self._report(len(jobs) - reported)
        return self._outcome

    def _submit(self, job: PastJob, order: int) -> None:
        key = job.queue, job.request, job.replicas
        if (shape := self._shapes.get(key)) is None:
            shape = self._shapes[key] = self._shape(job)
        if isinstance(shape, str):
            self._outcome.rejected.append((job, shape))
            return
        ticket = SchedJob(
            id=str(order),
            order=order,
            request=shape[0],
            replicas=shape[1],
            queue=job.queue,
            user_id=job.user_id,
            priority=job.priority,
            preemptible=job.preemptible,
            time_limit=job.time_limit and max(job.time_limit, job.duration),
            waiting_since=job.submitted,
        )
        self._live[ticket.id] = _Live(job, ticket, job.duration)
        self._scheduler.apply(Enqueue(ticket))

    def _shape(self, job: PastJob) -> tuple[Request, int] | str:
        """As it is, else a gang of the largest nodes that will do; else why it can never run."""
        gpus, reason = job.request.gpus, ""
        sizes = [size for size in self._node_sizes if size < gpus and not job.replicas]
        gangs = [(replace(job.request, gpus=size), -(-gpus // size)) for size in sizes]
        whole = [] if sizes and sizes == self._node_sizes else [(job.request, job.replicas or 1)]
        for request, replicas in whole + gangs:
            ticket = SchedJob(
                id=job.id, order=0, request=request, replicas=replicas, queue=job.queue
            )
            if (never := self._scheduler.why_never(ticket)) is None:
                return request, replicas
            reason = reason or never.message
        return reason

    def _decide(self, now: float) -> bool:
        """True if victims have left, so that there is more to decide."""
        plan = self._scheduler.decide(now)
        for start in plan.starts:
            live = self._live[start.job_id]
            live.waited += now - (live.ticket.waiting_since or 0.0)
            live.placement, live.started, live.ends = start.placement, now, now + live.left
            heapq.heappush(self._ends, (live.ends, live.ticket.order, start.job_id))
        for eviction in plan.evictions:
            self._evict(self._live[eviction.job_id], now)
        return bool(plan.evictions)

    def _end(self, job_id: str, now: float) -> None:
        live = self._live.get(job_id)
        if live and live.ends == now:  # else it was evicted from that attempt
            del self._live[job_id]
            self._scheduler.apply(Remove(job_id))
            self._outcome.stints.append(live.stint(now, evicted=False, lost=0.0))

    def _evict(self, live: _Live, now: float) -> None:
        ran = now - live.started
        lost = ran % self._every if self._every else 0.0
        self._outcome.stints.append(live.stint(now, evicted=True, lost=lost))
        live.left, live.lost, live.ends = max(0.0, live.left - ran + lost), live.lost + lost, None
        live.ticket = replace(live.ticket, waited=live.waited, waiting_since=now)
        self._scheduler.apply(Enqueue(live.ticket))
