"""Bookings for a stated time, turn by turn."""

import json

import pytest
from msgspec.structs import replace

from dibs.control.jobs import actions, admission, approvals
from dibs.control.queues import apply
from dibs.manifests.queues import read_manifests
from dibs.model.backend_messages import NodeChanged
from dibs.model.errors import DibsError, Invalid, Rejected
from tests.support.rig import ALICE, BOB, Rig
from tests.unit.control.execution.test_maintenance import drain, sleep, story, why
from tests.unit.control.jobs.test_edits import edit

GPU = "nvidia.com/gpu"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "a100:2")


def booking(rig, at="+10m", gpus=1, time_limit="5m", caller=ALICE, **options):
    options |= {"at": at, "timezone": "UTC"} if at else {}
    drafts = rig.drafts(booking=True, gpus=gpus, time_limit=time_limit, **options)
    return rig.run(admission.admit, drafts, None, caller=caller)


def book(*args, **options):
    return booking(*args, **options).jobs[0].id


def cards(rig, job):
    booked = rig.state.closures.set_aside.get(job)
    return booked and [card.index for card in booked.cards]


def set_queues(rig, **specs):
    manifests = [{"kind": "Queue", "metadata": {"name": n}, "spec": s} for n, s in specs.items()]
    rig.run(apply.apply, read_manifests(json.dumps(manifests), "the queues"), False)


def test_a_booking_has_its_cards_at_its_time_whatever_came_since(rig):
    job = book(rig, gpus=2)
    long, unlimited = rig.submit(BOB, time_limit="1h", priority=40), rig.submit(BOB, priority=40)
    short = rig.submit(BOB, time_limit="9m")
    assert rig.statuses(long, unlimited, short) == ["pending", "running", "running"]
    assert (why(rig, long).code, why(rig, long).blockers) == ("booked", (job,))
    rig.restart()
    sleep(rig, 570)
    assert rig.backend.stops == [unlimited]
    rig.end(unlimited, signal=15)
    rig.end(short)
    sleep(rig, 29)
    assert rig.statuses(job, long, unlimited) == ["pending"] * 3
    sleep(rig, 1.1)
    assert rig.statuses(job, long, unlimited) == ["running", "pending", "pending"]
    assert (rig.job(job).spec.time_limit, rig.state.closures.blackouts) == (300, ())


def test_it_takes_a_card_that_is_free_anyway_and_never_someone_elses_running_job(rig):
    rig.submit(BOB)
    rig.submit(BOB, time_limit="20m")
    with pytest.raises(Rejected, match=r"0 of 2 are free.*earliest time .* 08:21 UTC"):
        book(rig)
    assert cards(rig, book(rig, "08:21")) == [1]
    with pytest.raises(Rejected, match="no later time is known"):
        book(rig, "+1d", gpus=2)


def test_ones_own_job_is_stopped_only_if_nothing_else_will_do(rig):
    own = rig.submit()
    assert (booking(rig).warnings, story(rig, own, "warning")) == ([], [])
    assert booking(rig).warnings == [f"job {own} will be stopped for it, and queued again"]


def test_two_bookings_never_share_card_time_but_may_follow_each_other(rig):
    first, beside = book(rig), book(rig, "+12m", caller=BOB)
    for at in ("+9m", "+13m"):
        with pytest.raises(Rejected, match="cannot be promised"):
            book(rig, at)
    second = book(rig, "+15m")
    assert [cards(rig, job) for job in (first, beside, second)] == [[0], [1], [0]]
    sleep(rig, 900.5)
    assert rig.statuses(first, beside, second) == ["running", "running", "pending"]
    rig.end(first, signal=15, timed_out=True)
    assert rig.statuses(first, second) == ["completed", "running"]
    assert (rig.backend.stops, story(rig, first, "warning"), story(rig, second, "warning")) == (
        [],
        [],
        [],
    )


def test_bookings_of_parts_share_a_card_and_stop_only_what_does_not_fit(tmp_path):
    rig = Rig(tmp_path, "a100:1")
    later, sooner = book(rig, "+11m", gpus=0.25), book(rig, gpus=0.25)
    with pytest.raises(Rejected, match="cannot be promised"):
        book(rig, "+9m", gpus=0.6)
    older = rig.submit(BOB, gpus=0.5)
    rig.wait(1)
    newer = rig.submit(BOB, gpus=0.5)
    sleep(rig, 590)
    assert rig.backend.stops == [newer]
    rig.end(newer, signal=15)
    sleep(rig, 80)
    assert rig.statuses(older, sooner, later) == ["running"] * 3


def test_a_booking_of_a_part_spares_those_that_fit_once_a_larger_job_has_gone(tmp_path):
    rig = Rig(tmp_path, "a100:1")
    book(rig, gpus=0.5)
    large, _small = rig.submit(BOB, gpus=0.75), rig.submit(BOB, gpus=0.25)
    sleep(rig, 590)
    assert rig.backend.stops == [large]


@pytest.mark.parametrize("older", [{"caller": ALICE, "queue": "a"}, {"caller": BOB, "queue": "c"}])
def test_a_booking_of_a_part_stops_the_bookers_job_or_the_borrower_whatever_its_age(
    tmp_path, older
):
    rig = Rig(tmp_path, "a100:1", min_runtime_seconds=0)
    set_queues(rig, a={"deserved": {GPU: "500m"}}, b={"deserved": {GPU: "500m"}}, c={})
    victim = rig.submit(gpus=0.5, **older)
    rig.wait(1)
    innocent = rig.submit(BOB, gpus=0.5, queue="b")
    book(rig, gpus=0.5, queue="a")
    rig.restart()
    sleep(rig, 590)
    assert (rig.backend.stops, story(rig, innocent, "warning")) == ([victim], [])


def test_a_booking_can_be_edited_after_a_job_has_started_that_will_make_way_for_it(rig):
    job = book(rig, gpus=2)
    unlimited = rig.submit(BOB)
    with pytest.raises(Rejected, match="cannot be promised"):
        edit(rig, job, at="+5m", timezone="UTC")
    edit(rig, job, time_limit="4m")
    edit(rig, job, at="+20m", timezone="UTC")
    sleep(rig, 1100)
    assert (cards(rig, job), rig.backend.stops) == ([0, 1], [])
    sleep(rig, 90)
    assert rig.backend.stops == [unlimited]


def test_a_booking_that_loses_a_card_keeps_the_one_that_a_job_will_leave_for_it(tmp_path):
    rig = Rig(tmp_path, "a100:3")
    job = book(rig, gpus=2)
    rig.submit(BOB, devices=[0])
    drain(rig, gpu=1)
    assert cards(rig, job) == [0, 2]


def test_bookings_at_one_time_count_together_against_a_cap(tmp_path):
    rig = Rig(tmp_path, "a100:4", user_max_gpus=2)
    book(rig, gpus=2)
    for at in ("+8m", "+12m"):
        with pytest.raises(Rejected, match=r"cannot be promised.*earliest time .* 08:15 UTC"):
            book(rig, at)
    assert cards(rig, book(rig, caller=BOB)) == [2]


def test_it_keeps_within_deserved_and_may_take_back_what_is_borrowed(rig):
    set_queues(rig, a={"deserved": {GPU: 1}}, b={"deserved": {GPU: 1}})
    with pytest.raises(Rejected):
        book(rig, gpus=2, queue="a")
    borrowers = [rig.submit(BOB, queue="b") for _ in range(2)]
    book(rig, queue="a")
    with pytest.raises(Rejected, match="cannot be promised"):
        book(rig, queue="a")
    assert sorted(len(story(rig, job, "warning")) for job in borrowers) == [0, 1]


def test_a_later_job_that_uses_its_capability_is_evicted_for_it(rig):
    set_queues(rig, a={"capability": {GPU: 1}})
    job, later = book(rig, queue="a"), rig.submit(BOB, queue="a")
    sleep(rig, 610)
    assert rig.backend.stops == [later]
    rig.end(later, signal=15)
    assert rig.statuses(job, later) == ["running", "pending"]
    assert rig.job(job).spec.time_limit in (289, 290)  # it still ends on time


def test_it_is_no_way_to_hold_more_than_is_deserved(rig):
    set_queues(rig, a={"deserved": {GPU: 1}}, b={"deserved": {GPU: 1}})
    job, _ = book(rig, queue="a"), book(rig, None, time_limit="1h", queue="a")
    sleep(rig, 601)
    assert (why(rig, job).code, cards(rig, job)) == ("no_preempt", None)
    assert "cannot start on time" in story(rig, job, "warning")[0]


def test_cancelling_holding_and_editing_release_or_move_its_cards(rig):
    job, waiting = book(rig, gpus=2), rig.submit(BOB, time_limit="1h")
    edit(rig, job, at="+2h", timezone="UTC")
    assert rig.statuses(waiting) == ["running"]
    with pytest.raises(Rejected, match="cannot be promised"):
        edit(rig, job, at="+30m", timezone="UTC")
    assert rig.state.closures.set_aside[job].starts == rig.clock.wall() + 7200
    rig.run(actions.set_held, job, True)
    assert cards(rig, job) is None
    rig.run(actions.set_held, job, False)
    assert cards(rig, job) == [0, 1]
    rig.run(actions.cancel_named, [job])
    assert (cards(rig, job), rig.state.closures.blackouts) == (None, ())


def test_it_has_no_cards_until_it_is_approved(rig):
    admitted = booking(rig, requires_approval=True)
    job = admitted.jobs[0].id
    assert (cards(rig, job), "once it is approved" in admitted.warnings[0]) == (None, True)
    rig.run(approvals.approve, rig.job(job).approval_id, None, caller=BOB)
    assert cards(rig, job) == [0]


def test_a_card_that_fails_or_is_drained_is_replaced_while_there_is_another(rig):
    job, (first, second) = book(rig), rig.backend.node.devices
    rig.backend.node = replace(rig.backend.node, devices=(replace(first, fault="lost"), second))
    rig.controller.turn([], [NodeChanged(rig.backend.node)])
    sleep(rig, 11)
    assert cards(rig, job) == [1]
    (warning,) = drain(rig, gpu=1, at="+12m", duration="1h").warnings
    assert f"booking {job}" in warning
    sleep(rig, 900)
    assert (rig.statuses(job), len(story(rig, job, "warning"))) == (["failed"], 1)


def test_a_window_ends_a_running_booking_and_refuses_one_that_would_meet_it(rig):
    job = book(rig, None, time_limit="1h")
    assert "bookings will be ended" in drain(rig, at="+12m", duration="10m").warnings[0]
    with pytest.raises(Rejected, match=r"runs into maintenance of box.*earliest time .* 08:22 UTC"):
        book(rig)
    with pytest.raises(DibsError, match="at most 30d ahead"):
        book(rig, "+31d")
    sleep(rig, 721)
    rig.end(job, signal=15)
    assert rig.statuses(job) == ["cancelled"]


def test_a_booking_that_ends_as_a_window_starts_completes(rig):
    job = book(rig)
    assert drain(rig, at="+15m", duration="1h").warnings == []
    rig.wait(600.5)
    sleep(rig, 300)
    rig.end(job, signal=15, timed_out=True)
    assert (rig.statuses(job), story(rig, job, "warning")) == (["completed"], [])


def test_a_booking_for_a_time_that_has_passed_is_refused(rig):
    with pytest.raises(Invalid, match="is in the past"):
        book(rig, at="2020-01-01")


def test_a_job_that_must_be_stopped_for_a_window_still_keeps_off_a_booked_card(rig):
    drain(rig, at="+2h", duration="1h")
    booked = cards(rig, book(rig, at="+4h"))
    assert list(rig.job(rig.submit()).attempts[0].gpus) != booked


def test_a_booking_is_given_remedies_in_its_own_flags(rig):
    drain(rig, at="+10m", duration="5m")
    with pytest.raises(Rejected, match="a --for of at most 9m"):
        book(rig, at=None, time_limit="1h", no_wait=True)
