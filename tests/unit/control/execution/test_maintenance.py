"""Drains and maintenance windows, turn by turn."""

import pytest

from dibs.control.execution import interruptions
from dibs.control.jobs import actions, admission
from dibs.control.nodes import drains, node_status
from dibs.control.nodes.drains import NewDrain, Resumption
from dibs.model.backend_messages import Ending
from dibs.model.errors import DibsError, Rejected
from dibs.model.reasons import Basis
from dibs.sim.forecast import Forecaster
from tests.support.rig import ALICE, Rig
from tests.unit.control.jobs.test_edits import edit

HOUR = 3600


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "a100:2")


def drain(rig, node="box", **form):
    return rig.run(drains.drain, NewDrain(node=node, all=not node, timezone="UTC", **form))


def resume(rig, node="box", **form):
    return rig.run(drains.resume, Resumption(node=node, **form))


def why(rig, job):
    return rig.state.scheduler.explain(job, rig.state.now())


def story(rig, job, kind):
    with rig.store.read() as reader:
        return [event.cause for event in reader.events(rig.job(job)) if event.kind == kind]


def sleep(rig, seconds):
    """Lets time pass, with a turn only when the controller asks for one."""
    while seconds > 0:
        step = min(seconds, max(rig.controller.seconds_to_next_turn(1e9) or 1e9, 0.001))
        rig.clock.advance(step)
        if (seconds := seconds - step) > 0 or rig.controller.seconds_to_next_turn(1e9) <= 0:
            rig.controller.turn()


def test_a_limit_that_ends_in_time_starts_and_one_that_does_not_waits_until_after(rig):
    drain(rig, at="+10m", duration="5m", reason="new driver")
    long, tight = rig.submit(time_limit="1h"), rig.submit(time_limit="9m45s", grace=20)
    short = rig.submit(time_limit="9m")
    assert rig.statuses(long, tight, short) == ["pending", "pending", "running"]
    reason = why(rig, long)
    assert (reason.code, reason.numbers["longest_time_limit"]) == ("maintenance", 598)
    assert "maintenance of box from Fri 2027-01-15 08:10 UTC until" in reason.message
    assert "new driver" in reason.message
    assert "at most 9m would let it start now" in reason.remedy
    assert "with its grace" in why(rig, tight).message
    rig.end(short)
    sleep(rig, 899)
    assert (why(rig, long).code, why(rig, long).numbers["ends_in"]) == ("maintenance", 1)
    assert node_status.named(rig.state, ALICE, "box").status == "draining"
    sleep(rig, 2)
    assert rig.statuses(long, tight) == ["running", "running"]
    assert not rig.state.closures.drains
    assert rig.controller.seconds_to_next_turn(1e9) > HOUR  # it has no more timers


def test_a_job_without_a_limit_is_told_stopped_a_grace_ahead_and_queued_again_for_free(rig):
    drain(rig, at="+10m", duration="5m")
    job = rig.submit(grace=60)
    launch = rig.backend.launches[job]
    assert int(launch.env["DIBS_STOP_AT"]) == rig.clock.wall() + 539
    assert launch.options.time_limit == 539.5
    (warning,) = story(rig, job, "warning")
    assert "it will be stopped, with its grace of 1m, and queued again before maint" in warning
    sleep(rig, 538)
    assert rig.backend.stops == []
    sleep(rig, 1.1)
    assert rig.backend.stops == [job]
    rig.end(job, exit_code=143)
    assert (rig.job(job).attempts[0].outcome, why(rig, job).code) == ("requeued", "maintenance")
    sleep(rig, 362)
    assert rig.statuses(job) == ["running"]
    assert "DIBS_STOP_AT" not in rig.backend.launches[job].env
    assert rig.backend.launches[job].options.time_limit is None
    assert len(story(rig, job, "warning")) == 1


def test_the_default_grace_shrinks_rather_than_keep_a_job_from_starting(rig):
    drain(rig, at="+20s", duration="5m")
    limited, unlimited = rig.submit(time_limit="5s"), rig.submit()
    options = [rig.backend.launches[job].options for job in (limited, unlimited)]
    assert [(each.time_limit, each.grace) for each in options] == [(5, 13.9), (10.1, 9.4)]
    assert story(rig, limited, "warning") == []
    rig.restart()
    sleep(rig, 9)
    assert rig.backend.stops == []
    sleep(rig, 1)
    assert rig.backend.stops == [unlimited]
    rig.end(unlimited, exit_code=143)
    assert rig.statuses(unlimited) == ["pending"]  # it is not started again for its last seconds
    sleep(rig, 311)
    assert rig.backend.launches[unlimited].options.grace == 30


def test_a_keeper_that_stops_a_job_while_the_server_is_down_costs_it_nothing(rig):
    job = rig.submit(time_limit="2h")
    drain(rig, at="+10m", duration="5m")
    assert rig.backend.time_limits[job] == 569.5
    rig.clock.advance(HOUR)
    rig.clock.boot, rig.clock.uptime = "second", 20
    rig.restart()
    rig.end(job, signal=15, timed_out=True, ended_at=rig.clock.wall() - HOUR + 570)
    assert [each.outcome for each in rig.job(job).attempts] == ["requeued", None]


def test_a_job_that_reaches_its_own_limit_after_a_window_was_called_off_has_timed_out(rig):
    job = rig.submit(time_limit="1h")
    drain(rig, at="+10m", duration="5m")
    resume(rig)
    assert rig.backend.time_limits[job] == HOUR
    assert rig.job(job).attempts[0].parts[0].warnings == {}
    assert "need no longer stop" in story(rig, job, "reprieved")[0]
    rig.wait(HOUR)
    assert rig.backend.stops == []
    rig.end(job, signal=15, timed_out=True)
    assert rig.job(job).attempts[0].outcome == "timed_out"


def test_the_admin_and_the_owners_hear_of_running_jobs_that_a_window_will_stop(tmp_path):
    rig = Rig(tmp_path, "a100:5")
    kinds = [{"time_limit": "2h"}, {"no_preempt": True}, {}, {"time_limit": "1m"}]
    *stopped, short = (rig.submit(**options) for options in kinds)
    done = drain(rig, at="+1h")
    assert [job.id for job in done.interrupted] == stopped
    for job, words in zip(stopped, ("time limits", "--no-preempt", "no time limit"), strict=True):
        assert any(job in line and words in line for line in done.warnings)
    rig.restart()
    assert [len(story(rig, job, "warning")) for job in (*stopped, short)] == [1, 1, 1, 0]


def test_a_job_that_may_not_be_stopped_and_has_no_limit_waits(rig):
    drain(rig, at="+20d", duration="1h")
    assert "--no-preempt" in why(rig, rig.submit(no_preempt=True)).message


def test_a_waiting_job_is_barred_once_its_limit_no_longer_fits(rig):
    first, second = rig.submit(gpus=2, time_limit="2m"), rig.submit(time_limit="8m", grace=31)
    drain(rig, at="+10m", duration="5m")
    assert why(rig, second).code == "gpus_busy"
    sleep(rig, 100)
    rig.end(first)
    assert why(rig, second).code == "maintenance"


def test_one_card_is_drained_and_jobs_without_a_limit_prefer_the_other(rig):
    drain(rig, gpu=0, at="+10m", duration="5m")
    first, both, second = rig.submit(), rig.submit(gpus=2, time_limit="1h"), rig.submit()
    assert [rig.job(job).attempts[0].gpus for job in (first, second)] == [(1,), (0,)]
    plain = rig.submit(gpus=0, time_limit="1h")
    sleep(rig, 601)
    assert (rig.backend.stops, rig.statuses(plain)) == ([second], ["running"])
    rig.end(second, exit_code=1)
    assert (why(rig, both).code, why(rig, second).code) == ("maintenance", "gpus_busy")
    assert "maintenance of GPU 0 of box" in why(rig, both).message
    assert [gpu.device.usable for gpu in node_status.local_gpus(rig.state, ALICE)] == [False, True]


@pytest.mark.parametrize("node", ["box", None])
def test_without_a_start_running_jobs_finish_and_a_duration_ends_the_drain(rig, node):
    running = rig.submit()
    drain(rig, node, duration="2m", reason="dusty")
    waiting = rig.submit(time_limit=1)
    assert (why(rig, waiting).code, "dusty" in why(rig, waiting).message) == ("nodes_closed", True)
    sleep(rig, 121)
    assert (rig.backend.stops, rig.statuses(running, waiting)) == ([], ["running", "running"])


@pytest.mark.parametrize("jump", [-HOUR, 300])
@pytest.mark.parametrize("reboots", [False, True])
def test_a_window_goes_by_the_wall_clock_through_a_jump_or_a_reboot(rig, jump, reboots):
    starts = drain(rig, at="+10m", duration="5m").drain.starts
    rig.clock.wall_time += jump
    if reboots:
        rig.clock.boot, rig.clock.uptime = "second", 3
        rig.restart()
    job = rig.submit(time_limit="2h")
    assert why(rig, job).numbers["starts_in"] == 600 - jump
    rig.wait(starts + 299 - rig.clock.wall())
    assert rig.statuses(job) == ["pending"]
    rig.wait(2)
    assert rig.statuses(job) == ["running"]


def test_resuming_ends_what_is_in_force_before_it_calls_off_a_window(rig):
    card, later = drain(rig, gpu=1).drain, drain(rig, at="+2h").drain
    sooner, now = drain(rig, at="+1h", duration="1m").drain, drain(rig, at="now").drain
    assert drain(rig, at="+2h").drain == later  # a repeated request
    assert [resume(rig).ended for _ in range(3)] == [[now], [card], [sooner]]
    assert (resume(rig, None, id=later.id).ended, resume(rig).ended) == ([later], [])
    with rig.store.read() as reader:
        actions_taken = [entry.action for entry in reader.audit(None, "node", 0, 20, 0)]
    assert (actions_taken.count("node.drain"), actions_taken.count("node.resume")) == (5, 4)


def test_one_node_is_resumed_from_a_drain_of_all(rig):
    drain(rig, None)
    job = rig.submit()
    assert resume(rig).left == []
    assert (rig.statuses(job), len(rig.state.closures.drains)) == (["running"], 1)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"at": "2027-01-15 07:59"}, "at: Fri 2027-01-15 07:59 UTC is in the past"),
        ({"at": "+1h", "duration": 0}, "must last longer than 0s"),
        ({"at": "friday"}, "'friday' is not a time"),
        ({"duration": "soon"}, "is not a duration"),
        ({"gpu": 2}, "box has no GPU 2; it has 0, 1"),
        ({"node": "bax"}, "there is no node 'bax'.*box"),
        ({"node": None, "gpu": 0}, "a GPU belongs to one node"),
    ],
)
def test_a_bad_drain_is_refused_with_its_cause(rig, form, cause):
    with pytest.raises(DibsError, match=cause):
        drain(rig, **form)
    assert not rig.state.closures.drains


def test_a_limit_is_not_lengthened_into_a_window_but_may_be_dropped(rig):
    job = rig.submit(time_limit="1m")
    drain(rig, at="+10m", duration="5m")
    with pytest.raises(Rejected, match=r"would run into maintenance of box.*at most 9m29s"):
        edit(rig, job, time_limit="10m")
    edit(rig, job, time_limit="9m29s")
    assert story(rig, job, "warning") == []
    edit(rig, job, time_limit=None)
    assert (len(story(rig, job, "warning")), rig.backend.time_limits[job]) == (1, 569.5)


def test_the_forecast_knows_when_a_window_ends_and_what_it_stops(rig):
    rig.submit()
    drain(rig, at="+10m", duration="5m")
    job, now = rig.submit(gpus=2, time_limit="1h", priority=40), rig.state.now()
    forecaster = Forecaster(now, lambda *_: None)
    list(forecaster.steps(rig.state.scheduler.history()))
    forecast = forecaster.forecasts[job]
    assert (forecast.starts_at - now, forecast.basis) == (900, Basis.CLOSURE)


def test_a_job_that_is_cancelled_or_lost_in_its_last_grace_keeps_a_fair_outcome(rig):
    cancelled, rebooted = rig.submit(), rig.submit()
    drain(rig, at="now", duration="5m")
    rig.run(actions.cancel_named, [cancelled])
    rig.end(cancelled, signal=15, timed_out=True)
    rig.end(rebooted, Ending.LOST, detail="a reboot")
    outcomes = [rig.job(job).attempts[0].outcome for job in (cancelled, rebooted)]
    assert outcomes == ["cancelled", "requeued"]


def test_only_a_job_that_lasts_sends_a_message_about_a_distant_window(rig):
    drain(rig, at="+3d", duration="1h")
    job = rig.submit()
    assert (len(story(rig, job, "stop_planned")), story(rig, job, "warning")) == (1, [])
    sleep(rig, 700)
    assert (len(story(rig, job, "stop_planned")), len(story(rig, job, "warning"))) == (1, 1)


def test_a_job_does_not_start_at_the_very_moment_at_which_it_would_be_stopped(rig):
    drain(rig, at="+10m", duration="5m")
    rig.wait(539)
    assert rig.statuses(rig.submit(grace=60)) == ["pending"]


def test_a_job_that_is_stopped_in_the_turn_of_its_start_has_that_stop_in_its_launch(
    rig, monkeypatch
):
    def review(state, review=interruptions.review):
        rig.clock.advance(1)
        review(state)

    drain(rig, at="+10m", duration="5m")
    rig.wait(538.5)
    monkeypatch.setattr(interruptions, "review", review)
    job = rig.submit(grace=60)
    assert rig.backend.stops == [job]
    assert rig.backend.launches[job].options.time_limit == 0.5


def test_the_follower_of_a_booking_that_misses_its_time_is_freed_in_the_same_commit(rig):
    drafts = rig.drafts(booking=True, gpus=1, at="+10m", time_limit="1m")
    booking = rig.run(admission.admit, drafts, None).jobs[0].id
    follower = rig.submit(gpus=0, after_any=[booking])
    rig.wait(HOUR)
    assert rig.statuses(booking, follower) == ["failed", "running"]
