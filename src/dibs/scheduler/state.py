"""All that the scheduler remembers between decisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from msgspec.structs import replace

from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.backlog import Backlog
from dibs.scheduler.blackouts import Blackouts
from dibs.scheduler.cloud import Cloud
from dibs.scheduler.fair_share import RecentUse
from dibs.scheduler.followers import Followers
from dibs.scheduler.messages import Placement, SchedJob
from dibs.scheduler.reservations import Reservations

_MOST_REQUESTS = 10_000


class SchedulerState:
    def __init__(self, settings: Settings, slice_jobs: int | None) -> None:
        self.settings = settings
        self.allocations = Allocations(settings)
        self.backlog = Backlog(slice_jobs)
        threshold = settings.starvation_threshold_minutes * 60
        self.backlog.set_rules(threshold, settings.enable_fair_share)
        self.cloud = Cloud(self.backlog)
        self.recent_use = RecentUse()
        self.reservations = Reservations(self.allocations, self.backlog)
        self.followers = Followers(self.allocations, self.backlog)
        self.blackouts = Blackouts(self.allocations)
        self.paused: set[int] = set()  # users
        # Running jobs that have been told to stop, each with the job that it was evicted for.
        self.leaving: dict[str, str | None] = {}
        # Waiting jobs that others were evicted for, each with the room that is held for it.
        # After a restart that room is not known (None), and they are just placed first.
        self.claimants: dict[str, Placement | None] = {}
        # Waiting jobs whose room is not empty yet.
        self.promises: dict[str, Placement] = {}
        self._requests: dict[Request, Request] = {}

    def is_running(self, job_id: str) -> bool:
        return job_id in self.allocations.by_job or job_id in self.cloud.running

    def enqueue(self, job: SchedJob) -> None:
        """Makes a job wait, whether it was new, waiting or running."""
        expected_until = self.followers.until.get(job.id)
        self.forget(job.id, still_waits=job.waiting_since is not None)
        if self.blackouts.all or job.request.off_limits:
            job = self.blackouts.mark(job)
        # Caches find a request at once if it is the same object, and else compare every field.
        if len(self._requests) > _MOST_REQUESTS:
            self._requests.clear()
        if (known := self._requests.setdefault(job.request, job.request)) is not job.request:
            job = replace(job, request=known)
        self.backlog.add(job)
        wants_room = job.waiting_since is not None and not job.in_cloud
        self.allocations.set_demand(job.id, job if wants_room else None)
        if expected_until is not None and job.waiting_since is None:
            self.followers.expect(job.id, expected_until)

    def forget(self, job_id: str, still_waits: bool = False) -> None:
        """Removes a job, waiting or running, but for its demand."""
        if self.blackouts.all:
            self.blackouts.cancel_timer(job_id)
        if job_id in self.backlog:
            self.backlog.stale.pop(job_id, None)
            self.reservations.forget(self.backlog.remove(job_id))
            self.promises.pop(job_id, None)
            self.followers.until.pop(job_id, None)
            if not still_waits:
                self.claimants.pop(job_id, None)
        elif job_id in self.cloud.running:
            del self.cloud.running[job_id]
        elif allocation := self.allocations.by_job.get(job_id):
            self.allocations.remove(allocation)
            self.leaving.pop(job_id, None)
            for node in allocation.by_node:
                self.allocations.note_departure(node)
                self.reservations.reconsider(node)

    def shielded_until(self, allocation: Allocation) -> float:
        """Returns when a job will have run long enough to be evicted."""
        return allocation.started_at + self.settings.min_runtime_seconds

    def may_start_in(self, queue: str) -> bool:
        usage = self.allocations.quota_tree.by_name[queue]
        return not (usage.children or usage.closed_by)

    def held_by_user_cap(self, job: SchedJob) -> SchedJob | None:
        """Returns the job that `user_max_gpus` stops: this one, or a starving one ahead of it.

        A user's small jobs may not pass their own large one, or they would keep it out for ever.
        """
        most, backlog = self.settings.user_max_gpus, self.backlog
        if not (most and job.gpus):
            return None
        if self.allocations.over_user_cap(job):
            return job
        own_key = backlog.rank_key(job.id)
        ahead = takewhile(lambda key: key < own_key, backlog.heads(job.queue))
        for other in (backlog.job(key.job_id) for key in ahead):
            starving = other.user_id == job.user_id and backlog.starves_at(other) <= backlog.now
            if starving and self.allocations.over_user_cap(other) and self._is_within(other, most):
                return other
        return None

    def _is_within(self, job: SchedJob, gpus: int) -> bool:
        return self.allocations.most_gpus(job) <= gpus * UNIT

    def remove_node(self, name: str) -> None:
        self.allocations.remove_node(name)
        self.reservations.review()
        for job_id, room in list(self.promises.items()):
            if any(slot.node == name for slot in room):
                del self.promises[job_id]

    def leavers(self) -> list[Allocation]:
        return [self.allocations.by_job[job_id] for job_id in self.leaving]

    @contextmanager
    def as_planned(self) -> Iterator[None]:
        """Shows the allocations as they will be once leavers have gone and promises are kept."""
        allocations = self.allocations
        allocations.bring_up_to_date()
        leavers = self.leavers()
        promised = [
            allocations.allocation_for(self.backlog.job(job_id), room, 0.0)
            for job_id, room in self.promises.items()
        ]
        allocations.swap(leavers, promised)
        try:
            yield
        finally:
            allocations.swap(promised, leavers)
