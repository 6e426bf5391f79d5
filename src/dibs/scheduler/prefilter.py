"""Quick answers to "could this job move at all?", shared by all the jobs that ask alike.

With hundreds of queues and a full cluster, nearly every job in a decision is turned away here. The
answers may be too hopeful, and never too gloomy: within a round, room only shrinks.
"""

import math
from enum import Enum, auto

from msgspec import Struct

from dibs.model.resources import Request
from dibs.scheduler.allocations import nothing_kept
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.machine import Machine
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.reservations import Reservation
from dibs.scheduler.state import SchedulerState


class Need(Enum):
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
        self._nil: set[str] = set()
        self._lacks_more: dict[Request, bool] = {}
        self._changes = state.reservations.changes
        self._held_back: dict[tuple[Request, int], SchedJob] = {}

    def nothing_can_start(self, queue: str) -> bool:
        """Even the queue's smallest job finds too few GPUs free, and is not owed them."""
        if queue in self._nil:
            return True
        allocations, front = self._allocations, self._state.backlog.front(queue)
        if not front.fewest_gpus or self._state.settings.preemption:
            return False
        account = allocations.quota_tree.accounts[queue]
        if allocations.cluster.has_free_gpus(front.fewest_gpus_each) and not (
            front.only_gpus
            and allocations.quota_tree.exceeds_own_capability(account, front.fewest_gpus)
        ):
            return False
        if allocations.gpus_owed(account) >= front.fewest_gpus:
            return False
        self._nil.add(queue)
        return True

    def might_fit(self, ticket: SchedJob, borrows: bool) -> bool:
        if self._over_own_capability(ticket):
            return False
        opening = self._opening(ticket)
        if not opening.exists:
            return False
        if (ticket.time_limit or math.inf) <= opening.windows[borrows]:
            return True
        if self._allocations.within_guarantee(ticket):
            return True
        own = self._reservations.by_queue.get(ticket.queue)
        machines = self._allocations.cluster.machines
        return any(
            len(machines[n].free_devices) >= ticket.request.gpus for n in (own.nodes if own else ())
        )

    def missed(self, ticket: SchedJob) -> None:
        """A hope was false, so look again before raising it for another."""
        self._openings.pop((ticket.request, ticket.replicas), None)
        self._lacks_more.pop(ticket.request, None)

    def might_evict(self, ticket: SchedJob, borrows: bool) -> bool:
        account, request = self._allocations.account(ticket), ticket.request
        preempts = self._state.settings.preemption and account.running
        if preempts and account.running[0].priority < ticket.priority:
            return True
        if request.gpus and not borrows:
            return True
        if not request.resources:
            return False
        # Short of GPUs and borrowing them, it has no claim.
        if request.gpus and not self._allocations.cluster.has_free_gpus(request.gpus):
            return False
        if request.gpus and not (
            account.is_capped or ticket.replicas > 1 or self._lacks_more_than_gpus(request)
        ):
            return False
        return any(
            amount * ticket.replicas <= account.spare(name) for name, amount in request.resources
        )

    def backfill_window(self, ticket: SchedJob, borrows: bool) -> float:
        """For a job that did not start: the longest shorter time limit that might; 0 if none."""
        if self._over_own_capability(ticket):
            return 0.0
        opening = self._opening(ticket)
        if not opening.exists:
            return 0.0
        self._held_back[ticket.request, ticket.replicas] = ticket
        own = self._reservations.by_queue.get(ticket.queue)
        windows = [
            opening.windows[borrows],
            self._reservations.window(own) if own and own.nodes else 0.0,
        ]
        if ticket.replicas > 1 or math.inf > opening.windows[borrows] >= (
            ticket.time_limit or math.inf
        ):
            windows = [
                self._reservations.window(r)
                for r in self._reservations.by_queue.values()
                if r.nodes
            ]
        return max((w for w in windows if w < (ticket.time_limit or math.inf)), default=0.0)

    def have_improved(self) -> bool:
        """Whether reserved room has opened up that a job which was held back could use."""
        if self._reservations.changes == self._changes:
            return False
        self._openings.clear()
        return any(self._opening(ticket).exists for ticket in self._held_back.values())

    def need_of(self, ticket: SchedJob) -> Need:
        """What a reservation could do for a job that did not start."""
        allocations, account, request = (
            self._allocations,
            self._allocations.account(ticket),
            ticket.request,
        )
        # A count of jobs is not something that can be kept.
        if not (request.gpus or request.resources) or allocations.barred_by_no_preempt(ticket):
            return Need.NONE
        held = self._reservations.by_queue.get(ticket.queue)
        if held and held.ticket is ticket and not account.limited and ticket.preemptible:
            return Need.ROOM  # as before, since nothing that could change that has changed
        starving = self._state.backlog.starves_at(ticket) <= self._now
        capped = self._over_own_capability(ticket)
        if (capped and not starving) or not self._could_ever_start(ticket):
            return Need.NONE
        if not account.limited:
            return Need.ROOM
        if capped or allocations.quota_in_the_way(ticket, QueueUsage.headroom_on_empty_nodes):
            return Need.QUOTA if starving else Need.NONE
        fits = not starving and self._opening(ticket).exists and allocations.room_for(ticket)
        guaranteed_away = (
            allocations.quota_tree.has_guarantees
            and fits
            and not allocations.fit(ticket, nothing_kept, True)
        )
        return Need.NONE if guaranteed_away else Need.ROOM

    def _over_own_capability(self, ticket: SchedJob) -> bool:
        quota_tree = self._allocations.quota_tree
        account = quota_tree.accounts[ticket.queue]
        return account.is_capped and quota_tree.exceeds_own_capability(account, ticket.gpus)

    def _could_ever_start(self, ticket: SchedJob) -> bool:
        """If all others made way, on the nodes as they are."""
        allocations, request = self._allocations, ticket.request
        account, known = allocations.account(ticket), allocations.within_reach
        if (key := (account, request, ticket.replicas)) not in known:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            known[key] = not allocations.quota_in_the_way(
                ticket, QueueUsage.headroom_at_best
            ) and allocations.cluster.could_ever_hold(request, ticket.replicas, account.affinity)
        machines = allocations.machines_for(ticket).values() if known[key] else ()
        return any(machine.readiness(request) for machine in machines)

    def _lacks_more_than_gpus(self, request: Request) -> bool:
        """Whether something else could be all that stands between it and free GPUs."""
        if request not in self._lacks_more:
            cluster = self._allocations.cluster
            machines = cluster.tightest_first(request, cluster.able(request))
            self._lacks_more[request] = self._allocations.quota_tree.has_guarantees or any(
                amount > machine.free(name)
                for machine in machines
                for name, amount in request.resources
            )
        return self._lacks_more[request]

    def _opening(self, ticket: SchedJob) -> _Opening:
        key = ticket.request, ticket.replicas
        if (opening := self._openings.get(key)) is None:
            opening = self._openings[key] = self._find_opening(ticket)
        return opening

    def _find_opening(self, ticket: SchedJob) -> _Opening:
        request, cluster = ticket.request, self._allocations.cluster
        if request.gpus and not cluster.has_free_gpus_for(ticket.replicas, request.gpus):
            return _NO_OPENING
        anywhere = cluster.able(request)
        if ticket.replicas > 1:
            whole = (
                len(self._allocations.slots_for(ticket, anywhere, None, nothing_kept))
                == ticket.replicas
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
        if reservation is None or machine.slots(request, 1, kept=reservation.room_on(machine.name)):
            return math.inf
        return self._reservations.window(reservation)
