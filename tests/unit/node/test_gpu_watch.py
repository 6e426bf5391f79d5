"""What is concluded from samples of a card: overuse, free room, trespass and idleness."""

import random

import pytest

from dibs.model.backend_messages import AttemptRef, GpuPart, Holding, Overuse
from dibs.model.node import Device
from dibs.node.gpus.sharing import SharedCard
from dibs.node.gpus.source import GpuProcess, Sample
from dibs.node.gpus.survey import Reading, find_occupant
from dibs.node.gpus.watch import GpuWatch, steadied

GIB = 2**30
CARD = 80 * GIB


def part(amount, **more):
    return Holding(("GPU-0",), GpuPart(amount, None), **more)


def own(owner, gib, pid=None):
    return GpuProcess(pid or ord(owner), gib and int(gib * GIB), name="python", owner=owner)


def stranger(gib, name="python", computes=True):
    return GpuProcess(999, int(gib * GIB), computes, name)


def sample(*processes, unlisted=0, busy=0, activity=None):
    used = sum(process.memory or 0 for process in processes) + int(unlisted * GIB)
    return Sample(processes, busy, used, activity=activity)


def card(parts, *processes, **more):
    sharers = {h: each if isinstance(each, Holding) else part(each) for h, each in parts.items()}
    return SharedCard(CARD, sample(*processes, **more), sharers)


def going(shared, leaving=()):
    return {handle for handle, overuse in shared.overuse(leaving).items() if overuse.must_go}


def outsider(shared):
    return find_occupant(shared.without_sharers(), CARD, ())


def test_a_job_over_its_part_may_stay_while_the_card_has_room_for_every_promise():
    shared = card({"a": 250, "b": 500}, own("a", 30), own("a", 10, pid=1), own("b", 1))
    assert shared.overuse(()) == {"a": Overuse(40 * GIB, 20 * GIB)}
    assert shared.overdrawn() == 250
    assert going(card({"a": 250, "b": 500}, own("a", 40.1), own("b", 1))) == {"a"}


def test_only_as_many_go_as_the_promises_need_and_none_for_one_that_is_leaving():
    parts = {"a": 250, "b": 250, "c": 500}
    assert going(card(parts, own("a", 30), own("b", 25))) == {"a"}
    assert going(card(parts, own("a", 22), own("b", 25)), leaving={"a"}) == set()


def test_a_context_too_much_is_warned_of_and_stops_nobody():
    shared = card({"a": 500, "b": 500}, own("a", 40.6))
    assert (set(shared.overuse(())), going(shared)) == ({"a"}, set())


def test_nobody_goes_for_an_outsider_who_is_noticed_even_if_unlisted():
    listed = card({"a": 250, "b": 250}, own("a", 25), stranger(50))
    unlisted = card({"a": 250, "b": 250}, own("a", 25), unlisted=50)
    assert going(listed) == going(unlisted) == set()
    assert outsider(listed).description == "process 999 (python)"
    assert outsider(unlisted).description == "an unseen process that holds 50Gi"


@pytest.mark.parametrize(
    ("processes", "unlisted"),
    [([stranger(60, name=None)], 0), ([], 60), ([own("a", None), own("b", None)], 60)],
    ids=["another namespace's ids", "no list", "no figures"],
)
def test_memory_of_unknown_owners_is_blamed_on_nobody_and_not_granted(processes, unlisted):
    shared = card({"a": 250, "b": 250}, *processes, unlisted=unlisted)
    assert (shared.overuse(()), outsider(shared), shared.overdrawn()) == ({}, None, 250)
    assert card({"a": 250, "b": 500}, *processes, unlisted=unlisted).overdrawn() == 0


def test_a_small_desktop_keeps_no_part_from_being_granted_and_a_large_one_does():
    assert card({"a": 500}, own("a", 40), stranger(1, computes=False)).overdrawn() == 0
    assert card({}, stranger(8, computes=False)).overdrawn() == 100


def test_programs_started_by_hand_count_against_a_booking_which_is_never_stopped():
    parts = {"a": part(250, booking=True), "b": 750}
    within, over = card(parts, stranger(20), own("b", 1)), card(parts, stranger(40), own("b", 1))
    assert (outsider(within), within.overdrawn(), within.overuse(())) == (None, 0, {})
    assert (over.overdrawn(), over.overuse(())) == (250, {"a": Overuse(40 * GIB, 20 * GIB)})


def test_whatever_is_held_the_innocent_stay_and_the_rest_leave_room_for_their_parts():
    rng, stops = random.Random(1), 0
    for _ in range(2000):
        parts = {h: rng.choice([100, 200, 250]) for h in "abcd"[: rng.randint(1, 4)]}
        held = {h: rng.choice([1, 7, 16, 19, 27, 45]) for h in parts}
        if sum(held.values()) > 80:
            continue
        shared = card(parts, *(own(h, gib) for h, gib in held.items()), unlisted=rng.random())
        claims = {h: max(held[h], parts[h] * 80 / 1000) for h in parts}
        gone = going(shared)
        assert all(held[h] > parts[h] * 80 / 1000 for h in gone)
        assert bool(gone) == (sum(claims.values()) > 80)
        assert sum(claim for h, claim in claims.items() if h not in gone) <= 80
        free = 1000 - sum(parts.values()) - shared.overdrawn()
        assert free * 80 / 1000 <= 80 - sum(claims.values()) + 1e-9
        stops += len(gone)
    assert stops > 20


@pytest.mark.parametrize(
    ("others", "busy", "activity", "expected"),
    [
        ([], 90, {ord("a"): 90}, [90, 0]),
        ([], 0, {ord("a"): 4}, [4, 0]),  # between two samples of the whole card
        ([], 0, None, [0, 0]),
        ([], 90, None, [None, None]),
        ([], 90, {}, [None, None]),
        ([], None, None, [None, None]),
        ([], 90, {12345: 90}, [None, None]),  # a process that has ended since
        ([stranger(1, "nvidia-cuda-mps")], 90, {ord("a"): 90}, [90, None]),
    ],
)
def test_a_sharer_is_idle_only_if_all_work_is_surely_its_neighbours(
    others, busy, activity, expected
):
    processes = own("a", 1), own("b", 1), *others
    shared = card({"a": 500, "b": 500}, *processes, busy=busy, activity=activity)
    assert [shared.utilization_of(handle) for handle in "ab"] == expected


def test_overdrawn_rises_at_once_ignores_small_falls_and_clears():
    published, seen = 0, []
    for figure in (101, 96, 108, 92, 111, 60, 1, 0):
        seen.append(published := steadied(figure, published))
    assert seen == [110, 110, 110, 110, 120, 60, 10, 0]


def watching(**holdings):
    watch = GpuWatch()
    for handle, holding in holdings.items():
        watch.add(AttemptRef(handle, 1, handle), holding)
    return watch


def survey(watch, now, *samples):
    devices = (Device(uuid=f"GPU-{n}", index=n, name="H100", memory=CARD) for n in range(8))
    readings = [Reading(d, each, False) for d, each in zip(devices, samples, strict=False)]
    return {finding.ref.handle: finding for finding in watch.take(readings, now)}


def test_a_card_is_published_with_who_has_overdrawn_it_and_not_anew_for_a_small_change():
    watch, seen = watching(a=part(250), b=part(250)), []
    published = device = Device(uuid="GPU-0", index=0, name="H100", memory=CARD)
    for held in (30, 29, 20):
        each = sample(own("a", held), own("b", 1), stranger(8, computes=False))
        published = watch.with_overdrawn(
            device, watch.card(Reading(device, each, False)), published
        )
        seen.append((published.overdrawn, published.overdrawn_by))
    assert seen == [(230, (("a", 130),))] * 2 + [(100, ())]


def test_one_sample_blames_nobody_and_the_end_of_a_fault_is_told_once():
    watch = watching(a=part(250), b=part(750), c=Holding())
    bad, good = sample(own("a", 30), own("c", 1), busy=9), sample(own("a", 3), busy=9)
    assert [survey(watch, now, each) for now, each in enumerate([bad, good, bad])] == [{}] * 3
    found = survey(watch, 3, bad)
    assert (found["a"].overuse.must_go, found["c"].trespassed) == (True, ("GPU-0",))
    found = survey(watch, 4, good)
    assert (found["a"].overuse, found["c"].trespassed) == (None, ())
    assert survey(watch, 5, good) == {}


def test_idle_time_is_counted_by_card_and_by_part_and_told_seldom():
    two = Holding(("GPU-1", "GPU-2"), idle_gpu_seconds=100)
    watch, samples = watching(a=part(250), b=two), (sample(), sample(), sample(busy=50))
    told = [found["b"] for now in range(0, 3605, 5) if (found := survey(watch, now, *samples))]
    assert 120 <= len(told) < 140
    assert list(told[-1].idle) == ["GPU-1"]
    assert [watch.use[f"GPU-{n}"].idle_seconds for n in range(3)] == [3600, 3600, None]
    assert [watch.remove(handle).idle_gpu_seconds for handle in "ab"] == [900, 3700]


@pytest.mark.parametrize("between", [[sample(busy=1)], [Sample()], [], None])
def test_work_or_a_time_that_is_not_known_starts_the_idle_time_afresh(between):
    watch = watching(a=Holding(("GPU-0",)))
    survey(watch, 0, sample()), survey(watch, 5, sample())
    if between is not None:
        assert survey(watch, 10, *between)["a"].idle == {}
    resumed = 1000 if between is None else 15
    survey(watch, resumed, sample())
    found = survey(watch, resumed + 5, sample())["a"]
    assert (found.idle, found.idle_gpu_seconds) == ({"GPU-0": 5}, 10)
