"""Finds cards for a booking at its time, by trying it on a copy of the scheduler.

The copy holds what may still run then, and the other bookings. So a booking that is made ahead
meets the same quotas and caps as one that is made at the time.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.maintenance import Card, SetAside
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.units import UNIT
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Blackout, Change, Occupy, SchedJob, Slot

# Nearer its time than this, a booking needs a node that is there, and cards that no outsider uses.
NEAR_SECONDS = 60.0
# A booking may start this late, and so end this late. One that starts later still ends on time.
LATE_SECONDS = 2.0
_MOST_TIMES_TRIED = 20

Booked = tuple[JobRecord, SetAside]


class BookingTrial:
    """The trials of one booking. `others` are the bookings that have been promised cards."""

    def __init__(self, state: StateView, job: JobRecord, others: Sequence[Booked]) -> None:
        self._state, self._job = state, job
        self._others = [each for each in others if state.closures.name_of(each[1].node)]
        history = state.scheduler.history(0)
        kept = messages.SetSettings | messages.SetQueues | messages.SetNode
        self._setup: list[Change] = [change for change in history if isinstance(change, kept)]
        self._running = [c for c in history if isinstance(c, Occupy) and c.placement]
        self._drains = [each for each in state.closures.blackouts if not each.for_job]

    def find(self, starts: float, ends: float) -> SetAside | Reason:
        """Returns cards for that time, or why there are none.

        The booker's own jobs are stopped for it only if that is the one way.
        """
        found = self._find(starts, ends, self._running)
        own = [each for each in self._running if self._is_bookers(each.job)]
        if isinstance(found, SetAside) or not own:
            return found
        staying = [each for each in self._running if not self._is_bookers(each.job)]
        if isinstance(found := self._find(starts, ends, staying), Reason):
            return found
        for each in sorted(own, key=lambda each: each.started_at):
            if isinstance(beside := self._find(starts, ends, [*staying, each]), SetAside):
                found = beside
                staying.append(each)
        return found

    def earliest(self, after: float, seconds: float) -> float | None:
        """Returns the first later time, on a whole minute, for which there are cards, if any."""
        steady = self._state.closures.steady
        ends = [*map(self._gone_at, self._running), *(each.ends for each in self._drains)]
        by_wall = [end - steady(0.0) for end in ends] + [each.ends for _, each in self._others]
        minutes = {
            math.ceil(round(end, 3) / 60) * 60.0 for end in by_wall if after < end < math.inf
        }
        times = sorted(minutes)[:_MOST_TIMES_TRIED]
        return next((at for at in times if isinstance(self.find(at, at + seconds), SetAside)), None)

    def victims(self, booked: SetAside) -> list[str] | None:
        """Returns the fewest jobs to evict for a booking that is due; None if none would do.

        Its cards are empty by now, so these use up its quota, a cap, or its node's CPUs. Only jobs
        that started after it was promised its cards are evicted, and the booker's own.
        """
        now, job, slot = self._state.now(), self._sched_job(self._job, booked), self._slot(booked)
        staying = [each for each in self._running if not self._is_going(each)]
        pinned = [each for each in staying if not each.job.preemptible]
        trial = self._scheduler(now, pinned, self._drains)
        if not trial.may_take(job, (slot,), by_right=True):
            return None
        victims = []
        others = (each for each in staying if each.job.preemptible)
        for each in sorted(
            others, key=lambda each: (self._makes_way(each, booked), each.started_at)
        ):
            trial.apply(each)
            if not trial.may_take(job, (slot,), by_right=False):
                if not self._makes_way(each, booked):
                    return None
                trial.apply(messages.Remove(each.job.id))
                victims.append(each.job.id)
        return victims

    def _find(self, starts: float, ends: float, running: list[Occupy]) -> SetAside | Reason:
        job = replace(self._sched_job(self._job), time_limit=ends - starts)
        later = [pair for pair in self._others if starts < pair[1].starts < ends]
        # A card may be shared with a later booking of a part, unless that turns out not to fit.
        closed = [b for _, b in later if not (job.request.shares_gpu and b.amount < UNIT)]
        while True:
            made = self._place(job, starts, ends, running, closed)
            if isinstance(made, Reason):
                return made
            displaced = next((pair for pair in later if self._displaces(made, pair)), None)
            if displaced is None:
                return made
            if displaced[1] in closed:
                what = self._state.closures.blackout_of_booking(displaced[1]).what
                return Reason(ReasonCode.BOOKED, f"it would take the quota or the room of {what}")
            closed.append(displaced[1])

    def _place(
        self,
        job: SchedJob,
        starts: float,
        ends: float,
        running: list[Occupy],
        closed: list[SetAside],
    ) -> SetAside | Reason:
        closures = self._state.closures
        at = closures.steady(starts)
        staying = [each for each in running if self._gone_at(each) > at]
        blackouts = [*self._drains, *map(closures.blackout_of_booking, closed)]
        booked = self._booked_at(starts, self._others)
        trial = self._scheduler(at, booked, blackouts)
        for each in staying:
            # One that shares a card with a booking of that time is stopped for that booking.
            if not booked or trial.has_gpus_free(each.placement):
                trial.apply(each)
        trial.apply(messages.Enqueue(replace(job, waiting_since=at)))
        plan = trial.decide(at)
        for start in (*plan.starts, *plan.promises):
            kept = set(trial.running) - {each.job_id for each in plan.evictions}
            return self._set_aside(start.placement[0], starts, ends, kept)
        return trial.explain(job.id)

    def _displaces(self, made: SetAside, later: Booked) -> bool:
        """Whether a later booking could start on its cards without the new one, but not with it."""
        job, booked = later
        at = self._state.closures.steady(booked.starts)
        pinned = [c for c in self._running if not c.job.preemptible and self._gone_at(c) > at]
        others = self._booked_at(
            booked.starts, (each for each in self._others if each is not later)
        )
        trial = self._scheduler(at, [*pinned, *others], self._drains)
        wanted = self._sched_job(job, booked), (self._slot(booked),)
        if not trial.may_take(*wanted, by_right=True):
            return False
        trial.apply(self._booked_at(booked.starts, [(self._job, made)])[0])
        return not trial.may_take(*wanted, by_right=True)

    def _scheduler(
        self, at: float, running: Iterable[Occupy], blackouts: Iterable[Blackout]
    ) -> Scheduler:
        is_near = at - self._state.now() < NEAR_SECONDS
        trial = Scheduler.rebuilt_from(
            [change if is_near else self._in_time(change) for change in self._setup]
        )
        trial.apply(messages.SetBlackouts(tuple(blackouts), at))
        for change in running:
            trial.apply(change)
        return trial

    def _in_time(self, change: Change) -> Change:
        """Returns a node as it is expected to be later: back from an absence, without outsiders."""
        if not isinstance(change, messages.SetNode):
            return change
        node = change.node
        devices = tuple(replace(d.without_overdrawn(), outsider=None) for d in node.devices)
        worker = self._state.fleet.worker_named(node.name)
        is_back = node.closed == "connecting" and not (worker and worker.fully_drained)
        return messages.SetNode(
            replace(node, devices=devices, closed=None if is_back else node.closed)
        )

    def _gone_at(self, running: Occupy) -> float:
        """Returns when a running job will have ended at the latest."""
        job = running.job
        if running.leaving:
            return self._state.now() + job.grace
        stop = self._state.scheduler.interruption(job)
        stopped = stop.blackout.starts if stop else math.inf
        return min(stopped, running.started_at + job.max_runtime + job.grace)

    def _is_going(self, running: Occupy) -> bool:
        """Whether a job is being stopped, or is about to be: by its limit, or for this booking."""
        stop = self._state.scheduler.interruption(running.job)
        is_over = running.started_at + running.job.max_runtime <= self._state.now() + LATE_SECONDS
        return running.leaving or is_over or bool(stop and stop.blackout.for_job == self._job.id)

    def _booked_at(self, moment: float, bookings: Iterable[Booked]) -> list[Occupy]:
        steady = self._state.closures.steady
        return [
            Occupy(self._sched_job(job, each), (self._slot(each),), steady(each.starts))
            for job, each in bookings
            if each.starts <= moment < each.ends
        ]

    def _sched_job(self, job: JobRecord, booked: SetAside | None = None) -> SchedJob:
        sched_job = replace(self._state.fleet.restrict(job, sched_job_of(job)), waited=0.0)
        return replace(sched_job, time_limit=booked.ends - booked.starts) if booked else sched_job

    def _slot(self, booked: SetAside) -> Slot:
        return slot_of(self._state, booked)

    def _set_aside(self, slot: Slot, starts: float, ends: float, kept: set[str]) -> SetAside:
        """Returns the promise of a slot. `kept` are the jobs that the trial left running."""
        assert self._job.spec.not_before is not None
        before = self._state.closures.set_aside.get(self._job.id)
        holders = self._state.scheduler.gpu_holders(slot.node)
        index = {each.uuid: each.index for each in self._state.scheduler.nodes[slot.node].devices}
        return SetAside(
            job_id=self._job.id,
            node=self._state.closures.key_of(slot.node),
            cards=tuple(Card(uuid, index[uuid]) for uuid in slot.gpus),
            amount=slot.amount,
            starts=starts,
            ends=ends,
            zone=self._job.spec.not_before.zone,
            made_at=before.made_at if before else self._state.now(),
            victims=tuple(sorted({j for uuid in slot.gpus for j in holders.get(uuid, ())} - kept)),
        )

    def _is_bookers(self, job: SchedJob) -> bool:
        return job.user_id == self._job.user_id and job.preemptible

    def _makes_way(self, running: Occupy, booked: SetAside) -> bool:
        return running.started_at >= booked.made_at or self._is_bookers(running.job)


def slot_of(state: StateView, booked: SetAside) -> Slot:
    name = state.closures.name_of(booked.node) or ""
    return Slot(name, tuple(card.uuid for card in booked.cards), booked.amount)
