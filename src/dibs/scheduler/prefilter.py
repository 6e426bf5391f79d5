"""Quick answers to "could this job move at all?", shared by all the jobs that ask alike.

With hundreds of queues and a full cluster, nearly every job in a decision is turned away here. The
answers may be too hopeful, and never too gloomy: within a round, room only shrinks.
"""

import math
from enum import Enum, auto

from msgspec import Struct

from dibs.model.resources import Request
from dibs.scheduler.allocations import nothing_reserved
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.machine import Machine
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.reservations import Reservation
from dibs.scheduler.state import SchedulerState


class ReservationNeed(Enum):
    NONE = auto()
    ROOM = auto()
    QUOTA = auto()  # room under a capability; kept only for a starving job


class _Opening(Struct, frozen=True):
    """The room that a request would find now, leaving quotas aside."""

    exists: bool
    # The longest time limit with which reservations let it be used: by a job within what its
    # queue deserves, and by a borrower. Infinite if some of it is not reserved.
    windows: tuple[float, float]


_MOST_REMEMBERED = 100_000
_NO_OPENING = _Opening(False, (0.0, 0.0))


class Prefilter:
    def __init__(self, state: SchedulerState, now: float) -> None:
        self._now = now
        self._state, self._allocations, self._reservations = (
            state,
            state.allocations,
            state.reservations,
        )
        self._openings: dict[tuple[Request, int], _Opening] = {}
        self._stuck_queues: set[str] = set()
        self._lacks_more: dict[Request, bool] = {}
        self._changes = state.reservations.changes
        self._held_back: dict[tuple[Request, int], SchedJob] = {}

    def nothing_can_start(self, queue: str) -> bool:
        """Even the queue's smallest job finds too few GPUs free, and is not owed them."""
        if queue in self._stuck_queues:
            return True
        allocations, front = self._allocations, self._state.backlog.front(queue)
        if not front.fewest_gpus or self._state.settings.preemption:
            return False
        usage = allocations.quota_tree.by_name[queue]
        if allocations.cluster.has_free_gpus(front.fewest_gpus_each) and not (
            front.only_gpus
            and allocations.quota_tree.exceeds_own_capability(usage, front.fewest_gpus)
        ):
            return False
        if allocations.gpus_owed(usage) >= front.fewest_gpus:
            return False
        self._stuck_queues.add(queue)
        return True

    def might_fit(self, job: SchedJob, borrows: bool) -> bool:
        if self._over_own_capability(job):
            return False
        opening = self._opening(job)
        if not opening.exists:
            return False
        if (job.time_limit or math.inf) <= opening.windows[borrows]:
            return True
        if self._allocations.within_guarantee(job):
            return True
        own = self._reservations.by_queue.get(job.queue)
        machines = self._allocations.cluster.machines
        return any(
            len(machines[n].free_devices) >= job.request.gpus for n in (own.nodes if own else ())
        )

    def note_miss(self, job: SchedJob) -> None:
        """A hope was false, so look again before raising it for another."""
        self._openings.pop((job.request, job.replicas), None)
        self._lacks_more.pop(job.request, None)

    def might_evict(self, job: SchedJob, borrows: bool) -> bool:
        usage, request = self._allocations.usage_of(job), job.request
        preempts = self._state.settings.preemption and usage.running
        if preempts and usage.running[0].priority < job.priority:
            return True
        if request.gpus and not borrows:
            return True
        if not request.resources:
            return False
        # Short of GPUs and borrowing them, it has no claim.
        if request.gpus and not self._allocations.cluster.has_free_gpus(request.gpus):
            return False
        if request.gpus and not (
            usage.is_capped or job.replicas > 1 or self._lacks_more_than_gpus(request)
        ):
            return False
        return any(amount * job.replicas <= usage.spare(name) for name, amount in request.resources)

    def backfill_window(self, job: SchedJob, borrows: bool) -> float:
        """For a job that did not start: the longest shorter time limit that might; 0 if none."""
        if self._over_own_capability(job):
            return 0.0
        opening = self._opening(job)
        if not opening.exists:
            return 0.0
        self._held_back[job.request, job.replicas] = job
        own = self._reservations.by_queue.get(job.queue)
        windows = [
            opening.windows[borrows],
            self._reservations.window(own) if own and own.nodes else 0.0,
        ]
        if job.replicas > 1 or math.inf > opening.windows[borrows] >= (job.time_limit or math.inf):
            windows = [
                self._reservations.window(r)
                for r in self._reservations.by_queue.values()
                if r.nodes
            ]
        return max((w for w in windows if w < (job.time_limit or math.inf)), default=0.0)

    def reserved_room_opened(self) -> bool:
        """Whether reserved room has opened up that a job which was held back could use."""
        if self._reservations.changes == self._changes:
            return False
        self._openings.clear()
        return any(self._opening(job).exists for job in self._held_back.values())

    def need_of(self, job: SchedJob) -> ReservationNeed:
        """What a reservation could do for a job that did not start."""
        allocations, usage, request = (
            self._allocations,
            self._allocations.usage_of(job),
            job.request,
        )
        # A count of jobs is not something that can be kept.
        if not (request.gpus or request.resources) or allocations.blocked_by_no_preempt(job):
            return ReservationNeed.NONE
        held = self._reservations.by_queue.get(job.queue)
        if held and held.job is job and not usage.limited and job.preemptible:
            return (
                ReservationNeed.ROOM
            )  # as before, since nothing that could change that has changed
        starving = self._state.backlog.starves_at(job) <= self._now
        capped = self._over_own_capability(job)
        if (capped and not starving) or not self._could_ever_start(job):
            return ReservationNeed.NONE
        if not usage.limited:
            return ReservationNeed.ROOM
        if capped or allocations.quota_in_the_way(job, QueueUsage.headroom_on_empty_nodes):
            return ReservationNeed.QUOTA if starving else ReservationNeed.NONE
        fits = not starving and self._opening(job).exists and allocations.room_for(job)
        guaranteed_away = (
            allocations.quota_tree.has_guarantees
            and fits
            and not allocations.fit(job, nothing_reserved, True)
        )
        return ReservationNeed.NONE if guaranteed_away else ReservationNeed.ROOM

    def _over_own_capability(self, job: SchedJob) -> bool:
        quota_tree = self._allocations.quota_tree
        usage = quota_tree.by_name[job.queue]
        return usage.is_capped and quota_tree.exceeds_own_capability(usage, job.gpus)

    def _could_ever_start(self, job: SchedJob) -> bool:
        """If all others made way, on the nodes as they are."""
        allocations, request = self._allocations, job.request
        usage, known = allocations.usage_of(job), allocations.within_reach
        if (key := (usage, request, job.replicas)) not in known:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            known[key] = not allocations.quota_in_the_way(
                job, QueueUsage.headroom_at_best
            ) and allocations.cluster.could_ever_hold(request, job.replicas, usage.affinity)
        machines = allocations.machines_for(job).values() if known[key] else ()
        return any(machine.readiness(request) for machine in machines)

    def _lacks_more_than_gpus(self, request: Request) -> bool:
        """Whether something else could be all that stands between it and free GPUs."""
        if request not in self._lacks_more:
            cluster = self._allocations.cluster
            machines = cluster.tightest_first(request, cluster.feasible(request))
            self._lacks_more[request] = self._allocations.quota_tree.has_guarantees or any(
                amount > machine.free(name)
                for machine in machines
                for name, amount in request.resources
            )
        return self._lacks_more[request]

    def _opening(self, job: SchedJob) -> _Opening:
        key = job.request, job.replicas
        if (opening := self._openings.get(key)) is None:
            opening = self._openings[key] = self._find_opening(job)
        return opening

    def _find_opening(self, job: SchedJob) -> _Opening:
        request, cluster = job.request, self._allocations.cluster
        if request.gpus and not cluster.has_free_gpus_for(job.replicas, request.gpus):
            return _NO_OPENING
        anywhere = cluster.feasible(request)
        if job.replicas > 1:
            whole = (
                len(self._allocations.slots_for(job, anywhere, None, nothing_reserved))
                == job.replicas
            )
            return _Opening(True, (math.inf, math.inf)) if whole else _NO_OPENING
        exists, owed, borrowed = False, 0.0, 0.0
        for machine in cluster.tightest_first(request, anywhere):
            reservation = self._reservations.by_node.get(machine.name)
            window = self._window_on(machine, reservation, request)
            for_the_owed = math.inf if reservation and reservation.borrows else window
            if (not exists or window > borrowed or for_the_owed > owed) and machine.slots(
                request, 1
            ):
                exists, owed, borrowed = True, max(owed, for_the_owed), max(borrowed, window)
                if borrowed == math.inf:
                    break
        return _Opening(exists, (owed, borrowed))

    def _window_on(
        self, machine: Machine, reservation: Reservation | None, request: Request
    ) -> float:
        if reservation is None or machine.slots(
            request, 1, reserved=reservation.room_on(machine.name)
        ):
            return math.inf
        return self._reservations.window(reservation)
