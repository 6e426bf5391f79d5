"""A plan in the making: starts and evictions that are in the books, and can still be taken back.

While it is open, jobs that are leaving count as gone, so that nobody is evicted for room that is
on its way. Closing it sorts its starts into those whose room is empty now, and promises.
"""

from collections import Counter
from collections.abc import Iterator

from dibs.scheduler.allocations import Allocation, nothing_kept
from dibs.scheduler.eviction.search import Room, Victim, would_reclaim
from dibs.scheduler.messages import Eviction, Placement, Plan, PlannedStart, SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.state import SchedulerState


class TentativePlan:
    def __init__(self, state: SchedulerState, now: float) -> None:
        self._state, self._allocations, self._now = state, state.allocations, now
        self._leavers = state.leavers()
        self._starts: dict[str, Allocation] = {}
        self._evictions: list[tuple[Victim, str]] = []  # each with the job that it is for
        self._made_room: set[str] = set()
        self._queues_with_starts: set[str] = set()
        self._allocations.swap(self._leavers, ())
        self.gpus_still_held = {u for b in self._leavers for slot in b.placement for u in slot.gpus}

    def start(self, ticket: SchedJob, placement: Placement) -> None:
        self._state.backlog.remove(ticket.id)
        self._queues_with_starts.add(ticket.queue)
        self._book(ticket, placement)
        self._state.reservations.note_start(ticket, placement)

    def evictable(self, booking: Allocation) -> bool:
        job_id = booking.ticket.id
        if job_id in self._starts:
            # It can simply not start, unless others have given way to it.
            return job_id not in self._made_room and job_id not in self._state.claimants
        young = self._now < self._state.shielded_until(booking)
        return booking.ticket.preemptible and not young

    def has_started(self, booking: Allocation) -> bool:
        return booking.ticket.id in self._starts

    def has_starts_in(self, queues: list[QueueUsage]) -> bool:
        return any(account.name in self._queues_with_starts for account in queues)

    def start_in(self, ticket: SchedJob, room: Room) -> None:
        earlier = list(self._evictions)
        for victim in room.victims:
            self._allocations.unbook(victim.booking)
            if self._starts.pop(victim.booking.ticket.id, None):
                self._state.backlog.add(victim.booking.ticket)
            else:
                self._evictions.append((victim, ticket.id))
                self.gpus_still_held.update(
                    u for slot in victim.booking.placement for u in slot.gpus
                )
        self.start(ticket, room.placement)
        self._made_room.add(ticket.id)
        if len(room.victims) > 1 or _freed_by(room) - Counter(self._starts[ticket.id].charge):
            for eviction in reversed(earlier):
                self._spare_if_possible(eviction)

    def rebounding(self, ticket: SchedJob, room: Room) -> set[str]:
        """The victims to leave alone, because the claimant would be evicted in its turn.

        After a reclaim, a victim could do that. After a preemption by which the queue uses more,
        any waiting job could.
        """
        allocations, victims = self._allocations, [victim.booking for victim in room.victims]
        claimant = allocations.price(ticket, room.placement, self._now)
        allocations.swap(victims, [claimant])
        try:
            if not claimant.account.borrowed:
                return set()
            if victims[0].account is not claimant.account:
                return {
                    v.ticket.id for v in victims if would_reclaim(allocations, v.ticket, claimant)
                }
            rivals = (
                self._first_waiting_jobs() if Counter(claimant.charge) - _freed_by(room) else ()
            )
            contested = any(would_reclaim(allocations, rival, claimant) for rival in rivals)
            return {victim.ticket.id for victim in victims if contested}
        finally:
            allocations.swap([claimant], victims)

    def move_to_empty_gpus(self, ticket: SchedJob) -> None:
        """Why wait for a victim's checkpoint, if another job has ended meanwhile?"""
        allocations, booking = self._allocations, self._starts[ticket.id]
        if any(uuid in self.gpus_still_held for slot in booking.placement for uuid in slot.gpus):
            borrow = booking.borrows_gpus and allocations.may_borrow(ticket)
            allocations.unbook(booking)
            empty = allocations.fit(ticket, nothing_kept, borrow, avoid=self.gpus_still_held)
            self._book(ticket, empty or booking.placement)

    def close(self) -> Plan:
        state, allocations, plan = self._state, self._allocations, Plan()
        for (booking, cause), for_job in self._evictions:
            plan.evictions.append(Eviction(booking.ticket.id, for_job, cause))
            state.leaving[booking.ticket.id] = for_job
            state.claimants.setdefault(for_job)
            self._leavers.append(booking)
        if self._leavers:
            allocations.swap(self._starts.values(), self._leavers)
        for job_id, booking in self._starts.items():
            start = PlannedStart(job_id, booking.placement)
            if self._leavers and not allocations.has_room_for(booking):
                state.backlog.add(booking.ticket)
                plan.promises.append(start)
                if job_id in state.claimants:
                    state.claimants[job_id] = booking.placement
                continue
            if self._leavers:
                allocations.book(booking)
            state.claimants.pop(job_id, None)
            state.backlog.note_start(booking.ticket.user_id)
            plan.starts.append(start)
        state.promises = {promise.job_id: promise.placement for promise in plan.promises}
        return plan

    def _book(self, ticket: SchedJob, placement: Placement) -> None:
        self._starts[ticket.id] = booking = self._allocations.price(ticket, placement, self._now)
        self._allocations.book(booking)

    def _first_waiting_jobs(self) -> Iterator[SchedJob]:
        backlog = self._state.backlog
        for queue in filter(self._state.may_start_in, backlog.queues()):
            yield from (backlog.ticket(place.job_id) for place in backlog.front(queue).heads)

    def _spare_if_possible(self, eviction: tuple[Victim, str]) -> None:
        """A later, larger victim may have left enough for the job that this one was to go for."""
        allocations, victim, claimant = (
            self._allocations,
            eviction[0].booking,
            self._starts[eviction[1]],
        )
        borrow = claimant.borrows_gpus or not claimant.ticket.gpus
        allocations.unbook(claimant)
        if allocations.has_room_for(victim):
            allocations.book(victim)
            if placement := allocations.fit(claimant.ticket, nothing_kept, borrow):
                self._book(claimant.ticket, placement)
                self._evictions.remove(eviction)
                return
            allocations.unbook(victim)
        allocations.book(claimant)


def _freed_by(room: Room) -> Counter[str]:
    return sum((Counter(victim.booking.charge) for victim in room.victims), Counter[str]())
