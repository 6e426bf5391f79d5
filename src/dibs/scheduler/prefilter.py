"""Quick checks of whether a job could start or evict, cached for jobs that ask for the same.

With hundreds of queues and a full cluster, these rule out nearly every job in a decision. A check
may wrongly say yes, but never wrongly no, since room only shrinks within a round.
"""

import math
from enum import Enum, auto

from msgspec import Struct

from dibs.model.resources import Request
from dibs.scheduler import fitting
from dibs.scheduler.eviction.candidates import names_model
from dibs.scheduler.fitting import nothing_reserved
from dibs.scheduler.messages import Placement, SchedJob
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
        self._state, self._now = state, now
        self._allocations, self._reservations = state.allocations, state.reservations
        self._openings: dict[tuple[Request, int], _Opening] = {}
        self._stuck_queues: set[str] = set()
        self._lacks_more: dict[Request, bool] = {}
        self._changes = state.reservations.changes
        self._held_back: dict[tuple[Request, int], SchedJob] = {}
        self._has_borrowers: bool | None = None
        self.lacked_borrowers = False  # a job was ruled out because nobody borrowed at the time

    def nothing_can_start(self, queue: str) -> bool:
        """Whether even the queue's smallest job finds too few GPUs free, and cannot reclaim."""
        if queue in self._stuck_queues:
            return True
        allocations, least = self._allocations, self._state.backlog.least_needs(queue)
        if not least.gpus or self._state.settings.preemption:
            return False
        usage = allocations.quota_tree.by_name[queue]
        if allocations.cluster.has_gap(least.gpus_each) and not (
            least.only_gpus and allocations.quota_tree.exceeds_own_capability(usage, least.gpus)
        ):
            return False
        if allocations.gpus_owed(usage, each=1) >= least.gpus and self._has_gpus_to_claim(usage):
            return False
        self._stuck_queues.add(queue)
        return True

    def might_fit(self, job: SchedJob, borrows: bool) -> bool:
        if self.over_own_capability(job):
            return False
        opening = self._opening(job)
        if not opening.exists:
            return False
        if job.max_runtime <= opening.windows[borrows]:
            return True
        if self._allocations.within_guarantee(job):
            return True
        if (own := self._reservations.by_queue.get(job.queue)) is None:
            return False
        machines = self._allocations.cluster.machines
        least = job.request.gpus * job.request.least_part
        return any(machines[name].cards.largest_gap >= least for name in own.nodes)

    def note_miss(self, job: SchedJob) -> None:
        """Drops the cached answers for a job that passed `might_fit` but did not fit."""
        self._openings.pop((job.request, job.replicas), None)
        self._lacks_more.pop(job.request, None)

    def note_start(self, job: SchedJob, placement: Placement) -> None:
        """Drops the cached answers for a job that asks for nothing, if it has filled its machine.

        That spares the next of its kind two searches in vain, in each hand-over.
        """
        request, machines = job.request, self._allocations.cluster.machines
        if not (request.gpus or request.resources) and machines[placement[0].node].cap_on(request):
            self.note_miss(job)

    def might_evict(self, job: SchedJob, borrows: bool) -> bool:
        usage, request = self._allocations.usage_of(job), job.request
        preempts = self._state.settings.preemption and usage.running
        if preempts and usage.running[0].priority < job.priority:
            return True
        if request.gpus and not borrows:
            return self._has_gpus_to_claim(usage) or self._allocations.cluster.has_gaps_for(
                request, 1
            )
        if not request.resources:
            return False
        # A job that lacks GPUs, and would borrow them, may not reclaim anything.
        if request.gpus and not self._allocations.cluster.has_gaps_for(request, 1):
            return False
        if request.gpus and not (
            usage.is_capped or job.replicas > 1 or self._lacks_more_than_gpus(request)
        ):
            return False
        return any(amount * job.replicas <= usage.spare(name) for name, amount in request.resources)

    def backfill_window(self, job: SchedJob, borrows: bool) -> float:
        """Returns the longest time limit, below a blocked job's own, that might start; or 0."""
        if self.over_own_capability(job):
            return 0.0
        opening = self._opening(job)
        if not opening.exists:
            return 0.0
        self._held_back[job.request, job.replicas] = job
        reservations, windows = self._reservations, [opening.windows[borrows]]
        if job.replicas > 1 or math.inf > windows[0] >= job.max_runtime:
            windows = [reservations.window(r) for r in reservations.by_queue.values() if r.nodes]
        elif (own := reservations.by_queue.get(job.queue)) and own.nodes:
            windows.append(reservations.window(own))
        return max((w for w in windows if w < job.max_runtime), default=0.0)

    def reserved_room_opened(self) -> bool:
        """Whether reserved room has opened up that a job which was held back could use."""
        if self._reservations.changes == self._changes:
            return False
        self._openings.clear()
        return any(self._opening(job).exists for job in self._held_back.values())

    def need_of(self, job: SchedJob) -> ReservationNeed:
        """Returns what a reservation should keep for a job that did not start."""
        allocations, request = self._allocations, job.request
        usage = allocations.usage_of(job)
        # A job that asks for nothing waits only for a cap on jobs, which cannot be reserved.
        if not (request.gpus or request.resources) or allocations.blocked_by_no_preempt(job):
            return ReservationNeed.NONE
        held = self._reservations.by_queue.get(job.queue)
        if held and held.job is job and not usage.limited and job.preemptible:
            return ReservationNeed.ROOM  # as when it reserved: no quota can have changed that
        starving = self._state.backlog.starves_at(job) <= self._now
        capped = self.over_own_capability(job)
        if (capped and not starving) or not self._could_ever_start(job):
            return ReservationNeed.NONE
        if not usage.limited:
            return ReservationNeed.ROOM
        if capped or allocations.quota_in_the_way(job, QueueUsage.headroom_on_empty_nodes):
            return ReservationNeed.QUOTA if starving else ReservationNeed.NONE
        fits = not starving and self._opening(job).exists and fitting.room_for(allocations, job)
        has_guarantees = allocations.quota_tree.has_guarantees
        if fits and has_guarantees and not fitting.fit(allocations, job, nothing_reserved, True):
            return ReservationNeed.NONE  # the room is there, but guaranteed to other queues
        return ReservationNeed.ROOM

    def _has_gpus_to_claim(self, usage: QueueUsage) -> bool:
        """Whether any queue holds GPUs that this one could reclaim, if it were owed them."""
        if self._has_borrowers is None:
            self._has_borrowers = bool(self._allocations.gpu_borrowers())
        if self._has_borrowers or any(map(names_model, self._allocations.judged_names(usage))):
            return True
        self.lacked_borrowers = True
        return False

    def over_own_capability(self, job: SchedJob) -> bool:
        quota_tree = self._allocations.quota_tree
        usage = quota_tree.by_name[job.queue]
        if not usage.is_capped:
            return False
        return quota_tree.exceeds_own_capability(
            usage, job.gpus * self._allocations.least_each(job)
        )

    def _could_ever_start(self, job: SchedJob) -> bool:
        """Whether the job could start on the present nodes if all other jobs ended."""
        allocations, cluster, request = self._allocations, self._allocations.cluster, job.request
        usage, known = allocations.usage_of(job), allocations.within_reach
        if (key := (usage, request, job.replicas)) not in known:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            allowed = not allocations.quota_in_the_way(job, QueueUsage.headroom_at_best)
            known[key] = allowed and cluster.could_ever_hold(request, job.replicas, usage.affinity)
        if not known[key]:
            return False
        return any(machine.readiness(request) for machine in allocations.machines_for(job).values())

    def _lacks_more_than_gpus(self, request: Request) -> bool:
        """Whether a guarantee, or another resource, could keep the request from free GPUs."""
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
        if request.gpus and not cluster.has_gaps_for(request, job.replicas):
            return _NO_OPENING
        anywhere = cluster.feasible(request)
        if job.replicas > 1:
            whole = len(fitting.slots_for(self._allocations, job, anywhere)) == job.replicas
            return _Opening(True, (math.inf, math.inf)) if whole else _NO_OPENING
        exists, owed, borrowed = False, 0.0, 0.0
        for machine in cluster.best_first(request, anywhere):
            reservation = self._reservations.by_node.get(machine.name)
            window = self._window_on(machine, reservation, request)
            for_the_owed = math.inf if reservation and reservation.borrows else window
            is_better = not exists or window > borrowed or for_the_owed > owed
            if is_better and machine.slots(request, 1):
                exists, owed, borrowed = True, max(owed, for_the_owed), max(borrowed, window)
                if borrowed == math.inf:
                    break
        return _Opening(exists, (owed, borrowed))

    def _window_on(
        self, machine: Machine, reservation: Reservation | None, request: Request
    ) -> float:
        if reservation is None:
            return math.inf
        fits_beside = machine.slots(request, 1, reserved=reservation.room_on(machine.name))
        return math.inf if fits_beside else self._reservations.window(reservation)
