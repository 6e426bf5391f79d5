"""The scheduler: `apply` what happened, `decide` what moves, `explain` what does not."""

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any, Protocol

from msgspec import Struct

from dibs.model.node import Node
from dibs.model.queue import Amounts
from dibs.model.reasons import Reason
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.model.units import UNIT, Amount
from dibs.scheduler import decision, fitting, messages
from dibs.scheduler.backlog import shape_of
from dibs.scheduler.blackouts import Interruption
from dibs.scheduler.capped_queues import CappedQueues
from dibs.scheduler.eviction.candidates import borrowed_gpus
from dibs.scheduler.explain import explain, why_never
from dibs.scheduler.fair_share import RecentUse
from dibs.scheduler.lookahead import copies, succession
from dibs.scheduler.messages import Blackout, Change, Plan, SchedJob
from dibs.scheduler.placement.gpu_choice import GpuKind
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.state import SchedulerState
from dibs.scheduler.upkeep import Upkeep

_FRESH_SECONDS = 1.0  # of a reason that counts down to a blackout


class QueueNumbers(Struct, frozen=True):
    allocated: Amounts
    deserved: Amounts
    ceiling: Amounts
    share: float


class SchedulerView(Protocol):
    """The questions that a `Scheduler` answers, none of which changes a later decision."""

    @property
    def nodes(self) -> Mapping[str, Node]: ...
    @property
    def running(self) -> Collection[str]: ...
    @property
    def waiting(self) -> Collection[str]: ...

    def jobs_on(self, node: str) -> list[str]: ...
    def gpu_holders(self, node: str) -> Mapping[str, Mapping[str, Amount]]: ...
    def rank(self, job_id: str) -> int: ...
    def position(self, job_id: str) -> int: ...
    def position_for(self, job: SchedJob, /) -> int: ...
    def one_of_each_shape(self) -> list[str]: ...
    def in_order(self, job_ids: Iterable[str]) -> list[str]: ...
    def has_waiting_jobs_of(self, user_id: int) -> bool: ...
    def explain(self, job_id: str, now: float | None = None) -> Reason: ...
    def waits_on(self, job_id: str) -> str | None: ...
    def why_never(self, job: SchedJob, /) -> Reason | None: ...
    def within_caps(self, job: SchedJob, placement: messages.Placement, /) -> bool: ...
    def interruption(self, job: SchedJob, /) -> Interruption | None: ...
    def blackouts_ahead_of(self, job_id: str) -> list[Blackout]: ...
    def gpu_kinds(self, request: Request) -> list[GpuKind]: ...
    def children_of(self, queue: str) -> list[str]: ...
    def queue_numbers(self, planned: bool = False) -> dict[str, QueueNumbers]: ...
    def borrowed_gpus(self) -> list[str]: ...
    def borrowers(self) -> set[str]: ...
    def history(self, most_waiting: int | None = None) -> list[Change]: ...
    def short_history(self, most_waiting: int | None = None) -> list[Change]: ...


class Scheduler:
    """With `slice_jobs`, no call moves many more waiting jobs than that; later ones do the rest."""

    def __init__(self, settings: Settings, slice_jobs: int | None = None) -> None:
        self._state = SchedulerState(settings, slice_jobs)
        self._allocations, self._backlog = self._state.allocations, self._state.backlog
        self._blackouts = self._state.blackouts
        self._capped_queues = CappedQueues(self._state)
        self._upkeep = Upkeep(self._state)
        self._reasons: dict[object, Reason] = {}
        self._decided_at = self._explained_at = -math.inf
        # The marks of the last decision, while it has left nothing to do and only new jobs came.
        self._at_rest: tuple[int, int] | None = None

    @classmethod
    def rebuilt_from(cls, history: list[Change]) -> "Scheduler":
        scheduler = cls(Settings())
        for change in history:
            scheduler.apply(change)
        return scheduler

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._upkeep.nodes

    @property
    def waiting(self) -> Collection[str]:
        """The ids of the waiting jobs, in order."""
        return self._backlog

    @property
    def running(self) -> Collection[str]:
        return ChainMap[str, Any](self._allocations.by_job, self._state.cloud.running).keys()

    def jobs_on(self, node: str) -> list[str]:
        machine = self._allocations.cluster.machines.get(node)
        return list(machine.jobs) if machine else []

    def gpu_holders(self, node: str) -> Mapping[str, Mapping[str, Amount]]:
        """Returns what each job holds of each of the node's GPUs that is in use: by UUID, by id."""
        machine = self._allocations.cluster.machines.get(node)
        return machine.cards.holders if machine else {}

    def node_groups(self) -> set[str | None]:
        return {machine.group for machine in self._allocations.cluster.machines.values()}

    def rank(self, job_id: str) -> int:
        """Returns a waiting job's priority, with its starvation boost."""
        return self._backlog.rank(job_id)

    def position(self, job_id: str) -> int:
        return self._backlog.position(job_id)

    def position_for(self, job: SchedJob) -> int:
        """Returns the position that a job which is not queued would have."""
        return self._backlog.position_for(job)

    def one_of_each_shape(self) -> list[str]:
        """Returns the ids of some waiting jobs, held or not, that stand for all the others."""
        return self._backlog.one_of_each_shape()

    def in_order(self, job_ids: Iterable[str]) -> list[str]:
        """Returns some of the waiting jobs in the order of `waiting`."""
        return sorted(job_ids, key=self._backlog.rank_key)

    def has_waiting_jobs_of(self, user_id: int) -> bool:
        return self._backlog.has_jobs_of(user_id)

    def advance(self, now: float, most_jobs: int | None = None) -> None:
        """Brings the starvation boosts and blackouts up to that time, and decides nothing."""
        self._reasons.clear()
        if self._upkeep.advance(now, most_jobs):
            self._at_rest = None

    def apply(self, change: Change) -> None:
        state, allocations = self._state, self._allocations
        self._reasons.clear()
        at_rest, self._at_rest = self._at_rest, None
        match change:
            case messages.Enqueue(job):
                is_new = job.id not in self._backlog and not state.is_running(job.id)
                state.enqueue(job)
                if is_new:
                    self._at_rest = at_rest  # the marks tell whether a newcomer matters
            case messages.Expect(job_id, until):
                if self._backlog.job(job_id).waiting_since is None:
                    state.followers.expect(job_id, until)
            case messages.Remove(job_id):
                state.forget(job_id)
                allocations.set_demand(job_id, None)
            case messages.Occupy(job) if job.in_cloud:
                state.forget(job.id)
                state.cloud.running[job.id] = change
            case messages.Occupy(job, placement, started_at, leaving, evicted_for):
                state.forget(job.id)
                allocations.add(allocations.allocation_for(job, placement, started_at))
                allocations.set_demand(job.id, None if leaving and not evicted_for else job)
                if leaving:
                    state.leaving[job.id] = evicted_for
                if evicted_for and change.is_claimed:
                    state.claimants.setdefault(evicted_for)
            case messages.Claim(job_id, room, is_first):
                if is_first:
                    state.claimants = {job_id: room} | state.claimants
                state.claimants[job_id] = room
            case messages.RestoreReservation(job_id, nodes, wants_nodes):
                state.reservations.restore(self._backlog.job(job_id), nodes, wants_nodes)
            case messages.SetNode(node):
                self._upkeep.set_node(node)
            case messages.SetBlackouts(blackouts, now):
                self._blackouts.now = now
                self._upkeep.set_blackouts(blackouts, self._backlog.slice_jobs)
            case messages.RemoveNode(name):
                self._upkeep.remove_node(name)
            case messages.SetQueues(tree):
                allocations.set_rules(tree, state.settings)
                state.reservations.review()
            case messages.SetSettings(settings):
                state.settings = settings
                allocations.set_rules(allocations.quota_tree.tree, settings)
                threshold = settings.starvation_threshold_minutes * 60
                self._backlog.set_rules(threshold, settings.enable_fair_share)
                self._upkeep.renew_stale(self._backlog.slice_jobs)
                state.reservations.review()
            case messages.SetUsage(at, gpu_hours, last_starts):
                state.recent_use = RecentUse(at, gpu_hours)
                self._backlog.set_standings(state.recent_use.standings())
                for user_id, started in last_starts.items():
                    self._backlog.note_start(user_id, started)
            case messages.SetPaused(user_id, paused):
                (state.paused.add if paused else state.paused.discard)(user_id)
            case messages.SetWithheld(job_ids, withheld):
                self._backlog.set_withheld(job_ids, withheld)
            case messages.AddDemand(job, count):
                allocations.count_demand(job, count)

    def decide(self, now: float) -> Plan:
        """Returns the starts and evictions that are due, and takes them as carried out."""
        self._decided_at = now
        self.advance(now, self._backlog.slice_jobs)
        if self._state.followers.expire(now):
            self._at_rest = None
        self._allocations.bring_up_to_date()
        state, use = self._state, self._state.recent_use
        if self._at_rest == self._marks() and not state.reservations.starve_by(now):
            return Plan()
        if not (self._backlog or state.claimants or state.settings.enable_fair_share):
            return Plan()
        if state.settings.enable_fair_share:
            use.advance(now, state.settings.fair_share_half_life)
            self._backlog.set_standings(use.standings())
        # These first, since a start can cost its owner's other jobs their boost.
        in_cloud = state.cloud.start_what_can(state.settings, state.paused, now)
        plan, is_complete = decision.decide(state, self._capped_queues, now)
        timed = state.settings.enable_fair_share or state.settings.min_runtime_seconds
        # A start can give a job that has had its turn someone to evict.
        moving = plan.starts or state.leaving or state.claimants or not is_complete
        self._at_rest = None if timed or moving else self._marks()
        plan.starts += in_cloud
        if state.settings.enable_fair_share:
            held = self._allocations.gpus_of_user
            use.holding = {user: gpus / UNIT for user, gpus in held.items() if gpus}
        return plan

    def succession(
        self, node: str, like: SchedJob, held: Iterable[str] | None = None
    ) -> succession.Succession | None:
        """Returns who takes the room of such jobs as they end there. Ask it after a decision.

        If `held` is given, each such end releases the next of those jobs.
        """
        if held is None:
            return succession.find(self._state, node, like)
        return succession.find_among_held(self._state, node, like, held)

    def next_change(self) -> float:
        """Returns when time alone could next let a job move, which may be in the past."""
        if self._backlog.stale:
            return self._decided_at
        soonest = min(self._backlog.next_boost(), self._state.followers.next_expiry())
        if self._blackouts.all:
            soonest = min(soonest, self._blackouts.next_change())
        if not (self._state.settings.min_runtime_seconds and self._backlog):
            return soonest
        ends = map(self._state.shielded_until, self._allocations.by_job.values())
        return min([soonest, *(end for end in ends if end > self._decided_at)])

    def explain(self, job_id: str, now: float | None = None) -> Reason:
        """Returns what holds back a waiting job. The time to a blackout counts from `now`."""
        state, backlog, job = self._state, self._backlog, self._backlog.job(job_id)
        reserver = state.reservations.by_queue.get(job.queue)
        alone = job.waiting_since is None or job_id in state.promises
        behind = reserver and backlog.rank_key(job_id) > backlog.rank_key(reserver.job.id)
        key = (
            job_id
            if alone
            else (shape_of(job), job.time_limit, job.least_grace, behind, backlog.rank(job_id))
        )
        if now is None or not self._blackouts.all:
            now = self._blackouts.now
        elif now > self._explained_at + _FRESH_SECONDS:
            self._explained_at = now
            self._reasons.clear()
        if key not in self._reasons:
            self._reasons[key] = explain(state, job, now)
        return self._reasons[key]

    def waits_on(self, job_id: str) -> str | None:
        """Returns the waiting job that a running one could pass only by its time limit."""
        allocation = self._allocations.by_job.get(job_id)
        return self._state.reservations.passed_by(allocation) if allocation else None

    def why_never(self, job: SchedJob) -> Reason | None:
        """Returns why the job, which need not be queued, could not run even if nothing else did."""
        self._allocations.bring_up_to_date()
        return None if job.in_cloud else why_never(self._allocations, job)

    def within_caps(self, job: SchedJob, placement: messages.Placement) -> bool:
        """Returns whether the stated caps leave room for a job that is already running there."""
        allocations = self._allocations
        allocations.bring_up_to_date()
        allocation = allocations.allocation_for(job, placement, 0.0)
        return not allocations.over_user_cap(job) and all(
            amount <= allocation.usage.stated_headroom(resource)
            for resource, amount in allocation.charge.items()
        )

    def has_gpus_free(self, placement: messages.Placement) -> bool:
        """Returns whether no other job holds what the placement takes of its cards."""
        machines = self._allocations.cluster.machines
        return all(
            machines[slot.node].cards.promised.get(uuid, 0) + slot.amount <= UNIT
            for slot in placement
            for uuid in slot.gpus
        )

    def may_take(self, job: SchedJob, placement: messages.Placement, by_right: bool) -> bool:
        """Returns whether room and caps let the job start just there, as a claimant would.

        `by_right` also asks that a job which cannot be evicted take only what is its to keep.
        """
        allocations = self._allocations
        allocations.set_demand(job.id, job)
        allocations.bring_up_to_date()
        allowed = not (by_right and allocations.blocked_by_no_preempt(job))
        allowed = allowed and fitting.has_room_for(
            allocations, allocations.allocation_for(job, placement, 0)
        )
        allocations.set_demand(job.id, None)
        return allowed

    def interruption(self, job: SchedJob) -> Interruption | None:
        """Returns the first stop that a blackout requires of a running job."""
        return self._blackouts.interruption(job) if self._blackouts.all else None

    def blackouts_ahead_of(self, job_id: str) -> list[Blackout]:
        return self._blackouts.ahead_of(job_id)

    def gpu_kinds(self, request: Request) -> list[GpuKind]:
        """Returns the kinds of GPU that the request could be given."""
        return self._allocations.cluster.kinds(request)

    def judged_under(self, queue: str) -> set[str]:
        """Returns the resources that say whether the queue borrows GPUs."""
        self._allocations.bring_up_to_date()
        return self._allocations.judged_names(self._allocations.quota_tree.by_name[queue])

    def children_of(self, queue: str) -> list[str]:
        return [child.name for child in self._allocations.quota_tree.by_name[queue].children]

    def totals(self) -> Amounts:
        """Returns what the nodes offer, with GPUs under every name that they are charged under."""
        self._allocations.bring_up_to_date()
        return self._allocations.quota_tree.totals

    def queue_numbers(self, planned: bool = False) -> dict[str, QueueNumbers]:
        """Returns each queue's figures. `planned` takes evictions and promises as done."""
        self._allocations.bring_up_to_date()
        with self._state.as_planned() if planned else nullcontext():
            usages = self._allocations.quota_tree.by_name
            return {name: _numbers(usage) for name, usage in usages.items()}

    def borrowed_gpus(self) -> list[str]:
        self._allocations.bring_up_to_date()
        return [uuid for _, uuid in borrowed_gpus(self._allocations)]

    def borrowers(self) -> set[str]:
        """Returns the ids of the jobs that hold the `borrowed_gpus`, or their borrowed parts."""
        self._allocations.bring_up_to_date()
        return {job_id for job_id, _ in borrowed_gpus(self._allocations)}

    def history(self, most_waiting: int | None = None) -> list[Change]:
        """Returns the changes that would rebuild this scheduler, perhaps with fewer waiting."""
        backlog, nodes = self._backlog, self._upkeep.undrained.values()
        if most_waiting is None:
            return copies.history(self._state, nodes, backlog.jobs())
        waiting = [backlog.job(job_id) for job_id in islice(backlog, most_waiting)]
        return copies.history(self._state, nodes, waiting)

    def short_history(self, most_waiting: int | None = None) -> list[Change]:
        """Returns a history that decides alike until many jobs have ended, however many wait."""
        return copies.short_history(self._state, self._upkeep.undrained.values(), most_waiting)

    def _marks(self) -> tuple[int, int]:
        return self._backlog.changes, self._allocations.quota_tree.divisions


def _numbers(usage: QueueUsage) -> QueueNumbers:
    allocated = {resource: usage.used[resource] for resource in usage.ceiling}
    deserved = {resource: usage.deserved[resource] for resource in usage.ceiling}
    share = usage.share if any(deserved.values()) else float(any(allocated.values()))
    return QueueNumbers(allocated, deserved, dict(usage.ceiling), share)
