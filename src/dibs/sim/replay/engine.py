"""A replay's event loop: tells the scheduler what happened, and carries out its plans."""

import heapq
import math
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.resources import Request
from dibs.model.units import UNIT
from dibs.scheduler.messages import Enqueue, Placement, Remove, SchedJob
from dibs.sim.replay.workload import PastJob, ReplaySite

_JOBS_BETWEEN_REPORTS = 200


class ReplayAttempt(Struct, frozen=True, gc=False):
    job: PastJob
    placement: Placement
    queued: float
    start: float
    end: float
    evicted: bool
    lost: float  # seconds of work since its last checkpoint
    wait: float  # of the whole job, so far

    @property
    def gpus(self) -> float:
        return sum(len(slot.gpus) * slot.amount for slot in self.placement) / UNIT


class ReplayResult(Struct, frozen=True):
    attempts: list[ReplayAttempt]  # in the order of their ends
    rejected: list[tuple[PastJob, str]]  # each with the reason


class _ActiveJob(Struct, gc=False):
    job: PastJob
    sched_job: SchedJob
    left: float  # seconds of work
    waited: float = 0.0
    lost: float = 0.0
    placement: Placement = ()
    started: float = 0.0
    ends: float | None = None

    def attempt(self, now: float, evicted: bool, lost: float) -> ReplayAttempt:
        job, queued = self.job, self.sched_job.waiting_since or 0.0
        wait = self.waited + self.lost + lost
        return ReplayAttempt(job, self.placement, queued, self.started, now, evicted, lost, wait)


class Engine:
    """Runs one replay. Jobs start and stop in no time; `report` is told how many more are done."""

    def __init__(
        self, site: ReplaySite, checkpoint_every: float, report: Callable[[int], None]
    ) -> None:
        self._scheduler, self._every, self._report = site.scheduler(), checkpoint_every, report
        self._node_sizes = sorted({len(node.devices) for node in site.nodes} - {0}, reverse=True)
        self._shapes: dict[object, tuple[Request, int] | str] = {}
        self._active: dict[str, _ActiveJob] = {}
        self._ends: list[tuple[float, int, str]] = []
        self._result = ReplayResult([], [])

    def run(self, jobs: list[PastJob]) -> ReplayResult:
        """Replays the jobs, which must be in the order of their submission."""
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
            if (done := arrived - len(self._active)) >= reported + _JOBS_BETWEEN_REPORTS:
                self._report(done - reported)
                reported = done
        # The jobs that are left did not start even with nothing else running.
        for job_id, active in self._active.items():
            self._result.rejected.append((active.job, scheduler.explain(job_id).message))
        self._report(len(jobs) - reported)
        return self._result

    def _submit(self, job: PastJob, order: int) -> None:
        key = job.queue, job.request, job.replicas
        if (shape := self._shapes.get(key)) is None:
            shape = self._shapes[key] = self._shape(job)
        if isinstance(shape, str):
            self._result.rejected.append((job, shape))
            return
        sched_job = SchedJob(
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
        self._active[sched_job.id] = _ActiveJob(job, sched_job, job.duration)
        self._scheduler.apply(Enqueue(sched_job))

    def _shape(self, job: PastJob) -> tuple[Request, int] | str:
        """Returns a job's request and replicas, or why it can never run.

        A job that no node can hold becomes a gang of the largest nodes that will do.
        """
        gpus, reason = job.request.gpus, ""
        sizes = [size for size in self._node_sizes if size < gpus and not job.replicas]
        gangs = [(replace(job.request, gpus=size), -(-gpus // size)) for size in sizes]
        whole = [] if sizes and sizes == self._node_sizes else [(job.request, job.replicas or 1)]
        for request, replicas in whole + gangs:
            probe = SchedJob(id="", order=0, request=request, replicas=replicas, queue=job.queue)
            if (never := self._scheduler.why_never(probe)) is None:
                return request, replicas
            reason = reason or never.message
        return reason

    def _decide(self, now: float) -> bool:
        """Carries out one decision. True if it evicted a job, so that there is more to decide."""
        plan = self._scheduler.decide(now)
        for start in plan.starts:
            active = self._active[start.job_id]
            active.waited += now - (active.sched_job.waiting_since or 0.0)
            active.placement, active.started, active.ends = start.placement, now, now + active.left
            heapq.heappush(self._ends, (active.ends, active.sched_job.order, start.job_id))
        for eviction in plan.evictions:
            self._evict(self._active[eviction.job_id], now)
        return bool(plan.evictions)

    def _end(self, job_id: str, now: float) -> None:
        active = self._active.get(job_id)
        if active and active.ends == now:  # else it was evicted from that attempt
            del self._active[job_id]
            self._scheduler.apply(Remove(job_id))
            self._result.attempts.append(active.attempt(now, evicted=False, lost=0.0))

    def _evict(self, active: _ActiveJob, now: float) -> None:
        ran = now - active.started
        lost = ran % self._every if self._every else 0.0
        self._result.attempts.append(active.attempt(now, evicted=True, lost=lost))
        active.left, active.ends = max(0.0, active.left - ran + lost), None
        active.lost += lost
        active.sched_job = replace(active.sched_job, waited=active.waited, waiting_since=now)
        self._scheduler.apply(Enqueue(active.sched_job))
