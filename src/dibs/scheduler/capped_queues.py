"""Finds the queues in which the queue's own capability holds back every job, so none is tried.

What other queues do cannot help such a queue, so the answer is kept until its own jobs change.
With private partitions, a decision then costs nothing for the queues that it does not concern.
"""

import math
from typing import NamedTuple

from dibs.scheduler.backlog import RankKey
from dibs.scheduler.eviction.candidates import names_model
from dibs.scheduler.prefilter import Prefilter, ReservationNeed
from dibs.scheduler.quota.queue_usage import QueueUsage
from dibs.scheduler.reservations import Reservation
from dibs.scheduler.state import SchedulerState


class _Verdict(NamedTuple):
    is_capped: bool
    # If some jobs would fit under the capability: the resource that a starving job keeps from them.
    kept: str | None = None
    claims: frozenset[str] = frozenset()  # what those jobs could reclaim, beside GPUs of any kind
    until: float = math.inf  # when a job that would then reserve begins to starve


_OPEN = _Verdict(False)


class CappedQueues:
    def __init__(self, state: SchedulerState) -> None:
        self._state, self._allocations = state, state.allocations
        self._known: dict[str, tuple[list[RankKey], object, _Verdict]] = {}
        self._rules: object = None
        # The claims of the jobs that were left out, which a reclaim would take past a reserver.
        self._claims: set[frozenset[str]] = set()

    def among(self, queues: list[str], prefilter: Prefilter, now: float) -> set[str]:
        """Returns the queues in which a round would start nothing, and reserve as before."""
        state, allocations, capped = self._state, self._allocations, set[str]()
        settings, usages = state.settings, allocations.quota_tree.by_name
        self._claims.clear()
        # With any of these, what happens elsewhere decides which job is tried, or reserves.
        holds_some = state.paused or state.backlog.withheld or state.backlog.stale
        if settings.preemption or settings.user_max_gpus or holds_some:
            return capped
        if (rules := (allocations.recounts, settings)) != self._rules:
            self._rules, self._known = rules, {}
        for queue in queues:
            if not (usage := usages[queue]).capability:
                continue
            is_capped, kept, claims, _ = self._verdict(usage, prefilter, now)
            if kept:
                # A starving job keeps only the tightest of the capabilities above it.
                is_capped = usage.headroom(kept)[1] is usage and (
                    claims in self._claims or not self._is_borrowed(claims)
                )
                if is_capped:
                    self._claims.add(claims)
            if is_capped:
                capped.add(queue)
        return capped

    def has_new_claim(self) -> bool:
        """Whether a queue has come to borrow what a job that was left out could reclaim."""
        return any(map(self._is_borrowed, self._claims))

    def _is_borrowed(self, claims: frozenset[str]) -> bool:
        if self._allocations.gpu_borrowers():
            return True
        usages = self._allocations.quota_tree.by_name.values()
        return bool(claims) and any(not claims.isdisjoint(usage.borrowed) for usage in usages)

    def _verdict(self, usage: QueueUsage, prefilter: Prefilter, now: float) -> _Verdict:
        heads = self._state.backlog.heads(usage.name)
        own = self._state.reservations.by_queue.get(usage.name)
        known, facts = self._known.get(usage.name), (usage.changes, own)
        if known and known[0] is heads and known[1] == facts and now < known[2].until:
            return known[2]
        verdict = self._work_out(heads, own, prefilter, now)
        self._known[usage.name] = heads, facts, verdict
        return verdict

    def _work_out(
        self, heads: list[RankKey], own: Reservation | None, prefilter: Prefilter, now: float
    ) -> _Verdict:
        backlog, allocations = self._state.backlog, self._allocations
        jobs, until = (backlog.job(key.job_id) for key in heads), math.inf
        for job in jobs:
            if not (job.preemptible and prefilter.over_own_capability(job)):
                return _OPEN
            if (starves_at := backlog.starves_at(job)) > now:
                until = min(until, starves_at)
            elif own and own.job is job and not (own.wants_nodes or allocations.cluster.single_use):
                break
            else:
                return _OPEN
        else:
            return _Verdict(own is None, until=until)
        if prefilter.need_of(own.job) is not ReservationNeed.QUOTA:
            return _OPEN
        if not (smaller := [job for job in jobs if not prefilter.over_own_capability(job)]):
            return _Verdict(True, until=until)
        usage, needs = allocations.usage_of(own.job), allocations.needs_of(own.job)
        over = (r for r, most in usage.capability.items() if usage.used[r] + needs.get(r, 0) > most)
        kept = next(over, None)
        claims = [name for job in smaller for name, _ in job.request.resources]
        claims += filter(names_model, allocations.judged_names(usage))
        holds_back = kept and not allocations.exceeds_deserved_alone(own.job)
        if holds_back and all(kept in allocations.needs_of(job) for job in smaller):
            return _Verdict(True, kept, frozenset(claims), until)
        return _OPEN
