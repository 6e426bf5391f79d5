"""What holds in every world. Each property is also shown to fail when its rule is broken."""

import os
from itertools import islice

import pytest

from dibs.scheduler import blackouts, decision, fitting, followers, tentative_plan
from dibs.scheduler.core import Scheduler
from dibs.scheduler.eviction import candidates, victim_search
from dibs.scheduler.messages import RestoreReservation, Slot
from dibs.scheduler.placement import cards, cluster, machine
from dibs.scheduler.quota import entitlements, queue_usage, tree
from tests.unit.scheduler.worlds import WindowedWorld, World

# Worlds with rare turns of events, and then as many others as there is time for.
RARE = [119, 137, 272, 360, 362, 844, 953, 1321, 1836, 2732, 2849, 2903, 2987, 3281, 3623, 3736]
RARE += [132, 294, 477, -1, -2, -3, -4, -5, -7, -111, -173, -189, -531]
RARE_WITH_WINDOWS = [88, 18, -11]
WORLDS = int(os.environ.get("DIBS_TEST_WORLDS", "100"))
STEPS = 25


def decisions(world):
    for _ in range(STEPS):
        world.something_happens()
        before = dict(world.running)
        world.decide()
        yield before


def no_node_is_exceeded(seed):
    for _ in decisions(world := World(seed)):
        assert not world.overfull(world.running)


def no_card_is_promised_past_one(seed):
    for _ in decisions(world := World(seed)):
        assert not world.overpromised(world.running)


def no_capability_is_exceeded(seed):
    for _ in decisions(world := World(seed)):
        assert not world.over_capability(world.running)


def idle_guarantees_stay_free(seed):
    for _ in decisions(world := World(seed)):
        assert not world.eats_a_guarantee(world.running)


def jobs_that_cannot_be_evicted_leave_what_is_promised(seed):
    for _ in decisions(world := World(seed)):
        assert list(world.pinned_past_promises(world.running)) == []


def room_is_kept_only_for_a_job_that_is_expected_and_only_until_then(seed):
    world = World(seed)
    for _ in range(STEPS // 4):
        world.something_happens()
        world.something_is_expected()
        fresh = Scheduler.rebuilt_from(world.scheduler.history())
        for after in (0, 5):
            world.decide(after)
            assert after or fresh.decide(world.now) == world.plan
            assert not world.overfull(world.running)
            assert not world.overpromised(world.running)
            for reason in map(world.why, world.scheduler.waiting):
                assert reason.code != "starting"
                if reason.code == "next_step":
                    assert (after, world.tickets[reason.blockers[0]].waiting_since) == (0, None)
                    assert world.scheduler.next_change() <= world.now + 5


def a_gang_starts_whole(seed):
    for _ in decisions(world := World(seed)):
        for job_id, placement in world.running.items():
            job = world.tickets[job_id]
            assert [len(slot.gpus) for slot in placement] == [job.request.gpus] * job.replicas


def each_eviction_is_needed_by_a_job_that_starts(seed):
    for before in decisions(world := World(seed)):
        plan = world.plan
        starting = {start.job_id: start.placement for start in (*plan.starts, *plan.promises)}
        staying = {job: at for job, at in before.items() if job not in world.leaving}
        for each in plan.evictions:
            assert (each.job_id in before, each.for_job in starting) == (True, True)
            assert world.tickets[each.job_id].preemptible
            if world.allowed(staying | starting | {each.job_id: before[each.job_id]}):
                # Then it only kept a job that may not borrow from what their queue deserves.
                assert world.tickets[each.job_id].queue == world.tickets[each.for_job].queue


def decisions_settle_and_stay_still(seed):
    for _ in decisions(world := World(seed)):
        pass
    for _ in range(20):
        if world.end(" ".join(world.leaving)).decide() == ("", ""):
            break
    assert [world.end(" ".join(world.leaving)).decide() for _ in range(5)] == [("", "")] * 5


def deciding_again_with_no_new_event_moves_nothing(seed):
    for _ in decisions(world := World(seed)):
        if world.plan.starts or world.plan.evictions:
            again = Scheduler.rebuilt_from(world.scheduler.history()).decide(world.now)
            assert (again.starts, again.evictions) == ([], [])


def nothing_that_could_start_waits_except_behind_a_reservation(seed):
    for _ in decisions(world := World(seed)):
        for job_id in list(world.scheduler.waiting):
            code = world.why(job_id).code
            assert code != "starting"
            if world.tickets[job_id].replicas == 1 and not world.leaving:
                opening = next(world.openings(job_id, world.running), None)
                assert opening is None or code in ("reserved", "no_preempt")


def the_order_of_listing_changes_nothing_but_ties(seed):
    worlds = World(seed, shuffle=1), World(seed, shuffle=2)
    for _ in zip(*map(decisions, worlds), strict=True):
        assert worlds[0].plan == worlds[1].plan


def a_scheduler_that_is_kept_up_agrees_with_one_built_afresh(seed):
    world = World(seed)
    for _ in range(STEPS):
        world.something_happens()
        fresh = Scheduler.rebuilt_from(world.scheduler.history())
        world.decide()
        assert fresh.decide(world.now) == world.plan
        assert fresh.queue_numbers() == world.scheduler.queue_numbers()
        assert list(fresh.waiting) == list(world.scheduler.waiting)


def nothing_runs_in_a_window(seed):
    for _ in decisions(world := WindowedWorld(seed)):
        assert not world.overfull(world.running)
        assert not world.overpromised(world.running)
        for placement in world.running.values():
            assert all(window.starts > world.now for window in world.windows_over(placement))


def no_job_starts_too_late_for_a_window_or_evicts_in_vain(seed):
    for before in decisions(world := WindowedWorld(seed)):
        starting = {s.job_id: s.placement for s in (*world.plan.starts, *world.plan.promises)}
        assert not any(world.is_too_late(*start) for start in starting.items())
        for each in world.plan.evictions:
            wanted = {uuid for slot in starting[each.for_job] for uuid in slot.gpus}
            for slot in before[each.job_id]:
                if taken := tuple(wanted.intersection(slot.gpus)):
                    room, grace = [Slot(slot.node, taken)], world.tickets[each.job_id].grace
                    assert not world.is_too_late(each.for_job, room, grace)


def a_window_holds_back_only_what_runs_into_it(seed):
    world = WindowedWorld(seed)
    for _ in range(STEPS):
        world.something_happens()
        fresh = Scheduler.rebuilt_from(world.scheduler.history())
        world.decide()
        assert fresh.decide(world.now) == world.plan
        for job_id in list(world.scheduler.waiting):
            reason = world.why(job_id)
            assert reason.code != "starting"
            if world.tickets[job_id].replicas == 1 and not world.leaving:
                slots = world.openings(job_id, world.running)
                has_room = any(not world.is_too_late(job_id, [slot]) for slot in slots)
                # A closed node's GPUs count in no share, so guarantees then take more of the rest.
                assert not has_room or reason.code in ("reserved", "no_preempt", "guarantee")
        for kept in world.scheduler.history():
            for name in kept.nodes if isinstance(kept, RestoreReservation) else ():
                assert not world.is_too_late(kept.job_id, [Slot(name)])


def capabilities_of_ancestors_are_ignored(self, resource):
    return self._headroom(resource, [self, self.lineage[-1]])


def guarantees_are_not_held(self, resource, lineage):
    stated = [a for a in lineage if resource in a.capability]
    return min(
        ((a.capability[resource] - a.used[resource], a) for a in stated),
        key=lambda p: p[0],
        default=(2**99, self),
    )


def any_replicas_will_do(
    allocations, job, gpu_quota=None, reserved=fitting.nothing_reserved, avoid=()
):
    machines = allocations.machines_for(job)
    return tuple(fitting.slots_for(allocations, job, machines, gpu_quota, reserved, avoid)) or None


def no_victim_is_put_back(self):
    placement = (
        self._policy.queues and self._evict_for_machines() and self._evict_for_capabilities()
    )
    self._allocations.swap((), self._removed)
    victims = [victim_search.Victim(victim, "") for victim in self._removed]
    return victim_search.VictimChoice(placement, victims) if placement and victims else None


def first_listed_first(self, request, among):
    return iter(among.values())


def stale_demand(self, queue, amounts, sign):
    for each in self.by_name[queue].lineage:
        for resource, amount in amounts.items():
            each.demand[resource] += sign * amount


BREAKAGES = {
    nothing_runs_in_a_window: (blackouts.Blackouts, "close", lambda self, node: node),
    no_job_starts_too_late_for_a_window_or_evicts_in_vain: (
        blackouts.Blackouts,
        "is_too_slow",
        lambda self, victim, claimant: False,
    ),
    a_window_holds_back_only_what_runs_into_it: (
        blackouts.Blackouts,
        "has_edge_by",
        lambda self, now: False,
    ),
    no_node_is_exceeded: (machine.Machine, "free", lambda self, resource: 10**9),
    no_card_is_promised_past_one: (cards.Cards, "with_room", lambda self, request: self.usable),
    no_capability_is_exceeded: (
        queue_usage.QueueUsage,
        "headroom",
        capabilities_of_ancestors_are_ignored,
    ),
    idle_guarantees_stay_free: (queue_usage.QueueUsage, "_headroom", guarantees_are_not_held),
    jobs_that_cannot_be_evicted_leave_what_is_promised: (
        entitlements.Entitlements,
        "headroom",
        lambda self, queue, resource: (queue_usage.UNLIMITED, queue),
    ),
    room_is_kept_only_for_a_job_that_is_expected_and_only_until_then: (
        followers.Followers,
        "expire",
        lambda self, now: False,
    ),
    a_gang_starts_whole: (fitting, "room_for", any_replicas_will_do),
    each_eviction_is_needed_by_a_job_that_starts: (
        victim_search.VictimSearch,
        "run",
        no_victim_is_put_back,
    ),
    deciding_again_with_no_new_event_moves_nothing: (decision, "_MOST_REPEATS", 0),
    decisions_settle_and_stay_still: (
        candidates.Preemption,
        "may_evict",
        lambda self, victim, claim: True,
    ),
    nothing_that_could_start_waits_except_behind_a_reservation: (
        decision.Decision,
        "_add_untried",
        lambda self, key, queue: None,
    ),
    the_order_of_listing_changes_nothing_but_ties: (
        cluster.Cluster,
        "best_first",
        first_listed_first,
    ),
    a_scheduler_that_is_kept_up_agrees_with_one_built_afresh: (
        tree.QuotaTree,
        "add_demand",
        stale_demand,
    ),
}


def failures(holds, worlds):
    rare = RARE
    if "window" in holds.__name__:  # these worlds cost more
        rare, worlds = RARE_WITH_WINDOWS, worlds // 5
    for seed in [*rare, *(-n if n % 2 else n for n in range(worlds))]:
        try:
            holds(seed)
        except AssertionError as failure:
            yield f"seed {seed}: {failure}"


@pytest.mark.parametrize("holds", BREAKAGES)
def test_it_holds(holds):
    assert list(failures(holds, WORLDS)) == []


@pytest.mark.parametrize("holds", BREAKAGES)
def test_it_fails_when_its_rule_is_broken(holds, monkeypatch):
    monkeypatch.setattr(*BREAKAGES[holds])
    assert any(failures(holds, max(WORLDS, 100)))


def test_a_preemption_is_refused_if_two_reclaims_would_bring_its_victim_back(monkeypatch):
    """In this world one job reclaims GPUs, its victim CPUs, and that victim preempts the first."""

    def comes_to_rest():
        world = World(294)
        for _ in islice(decisions(world), 16):
            pass
        return any(world.end(" ".join(world.leaving)).decide() == ("", "") for _ in range(20))

    assert comes_to_rest()
    monkeypatch.setattr(tentative_plan.TentativePlan, "_comes_round", lambda *_: False)
    assert not comes_to_rest()
