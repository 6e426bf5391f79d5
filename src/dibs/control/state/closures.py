"""The stored drains, and cards that are set aside for bookings, as the scheduler's blackouts.

They are stored by the wall clock, since that is what was announced, and it outlasts a reboot. The
scheduler gets them on the steady clock, and anew whenever the wall clock jumps.
"""

import math
from collections.abc import Callable, Iterable

from dibs.control.state.records import Records
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.maintenance import Drain, NodeKey, SetAside
from dibs.model.node import Place
from dibs.model.states import UNFINISHED, Status
from dibs.model.transaction import Changes
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Blackout, SetBlackouts
from dibs.store.reader import Reader

# The wall clock is read at least this often while there are blackouts, in case it jumps.
REVIEW_SECONDS = 10.0
_CLOCK_JUMP_SECONDS = 0.05
_WAITING = UNFINISHED - {Status.RUNNING}


class Closures:
    def __init__(self, state: StateView, reader: Reader, changes: Callable[[], Changes]) -> None:
        self._state = state
        self.drains = Records("drain", Drain, reader, changes)  # by id
        self.set_aside = Records("set_aside", SetAside, reader, changes)  # by job
        # The bookings that wait for a stated time, each with when it may next try for cards.
        self.advance_bookings: dict[str, float] = {}
        self.blackouts: tuple[Blackout, ...] = ()  # as the scheduler has them
        # On the steady clock: when the bookings, and all running jobs, are next looked at.
        self.next_booking_review = self.next_job_review = -math.inf
        self._offset = math.inf  # the steady clock less the wall clock

    def track_booking(self, job: JobRecord) -> None:
        """Takes note of a change to a booking."""
        if job.status in _WAITING and job.spec.not_before:
            self.advance_bookings.setdefault(job.id, -math.inf)
        else:
            self.advance_bookings.pop(job.id, None)
        self.next_booking_review = -math.inf

    def next_review(self) -> float:
        return min(self.next_booking_review, self.next_job_review)

    def steady(self, wall: float) -> float:
        """Returns a time by the wall clock as a time on the steady clock."""
        offset = self._state.now() - self._state.clock.wall()
        if abs(offset - self._offset) > _CLOCK_JUMP_SECONDS:
            self._offset = offset
        return wall + self._offset

    def key_of(self, name: str) -> NodeKey:
        if worker := self._state.fleet.worker_named(name):
            return NodeKey(Place.WORKER, worker.id)
        node = self._state.scheduler.nodes.get(name)
        return NodeKey(Place.LOCAL) if node and node.local else NodeKey(Place.KUBERNETES, name)

    def name_of(self, key: NodeKey) -> str | None:
        """Returns a node's name, or None for a worker that has been removed."""
        if key.place is Place.WORKER:
            worker = self._state.workers.get(key.id)
            return worker.name if worker and not worker.removed else None
        return self._state.fleet.local.name if key.place is Place.LOCAL else key.id

    def drains_of(self, name: str) -> list[Drain]:
        """Returns the drains of a node and of its cards, the earliest first."""
        key = self.key_of(name)
        return in_order(drain for drain in self.drains.values() if drain.covers(key))

    def node_of(self, drain: Drain) -> str | None:
        """Returns the name of a drain's node, or None for every node."""
        return self.name_of(drain.node) if drain.node else None

    def describe(self, drain: Drain) -> str:
        return drain.describe(self.node_of(drain))

    def publish(self, scheduler: Scheduler) -> None:
        """Drops the drains that are over, and tells the scheduler of any change."""
        if not (self.drains or self.set_aside or self.blackouts):
            return
        wall = self._state.clock.wall()
        for drain in list(self.drains.values()):
            if drain.span[1] <= wall or (drain.node and not self.name_of(drain.node)):
                self.drains.remove(drain.id)
        booked = (each for each in self.set_aside.values() if self.name_of(each.node))
        blackouts = (
            *map(self._blackout_of_drain, in_order(self.drains.values())),
            *map(self.blackout_of_booking, booked),
        )
        if blackouts != self.blackouts:
            self.blackouts = blackouts
            self.next_booking_review = self.next_job_review = -math.inf
            scheduler.apply(SetBlackouts(blackouts, self._state.now()))

    def blackout_of_booking(self, booked: SetAside) -> Blackout:
        name = self.name_of(booked.node) or ""
        return Blackout(
            what=booked.describe(name),
            node=name,
            gpus=tuple(card.uuid for card in booked.cards),
            amount=booked.amount,
            starts=self.steady(booked.starts),
            ends=self.steady(booked.ends),
            for_job=booked.job_id,
            victims=booked.victims,
        )

    def _blackout_of_drain(self, drain: Drain) -> Blackout:
        starts, ends = map(self.steady, drain.span)
        return Blackout(
            what=self.describe(drain),
            node=self.node_of(drain),
            but=tuple(filter(None, map(self.name_of, drain.resumed))),
            gpus=(drain.card.uuid,) if drain.card else (),
            starts=starts,
            ends=ends,
        )


def in_order(drains: Iterable[Drain]) -> list[Drain]:
    return sorted(drains, key=lambda drain: (drain.span, drain.id))
