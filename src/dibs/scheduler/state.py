"""All that the scheduler remembers between decisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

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
