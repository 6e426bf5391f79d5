"""What becomes of a job that someone sits at."""

import pytest

from dibs.control.jobs.requeue import requeue
from dibs.model.backend_messages import Ending
from dibs.model.errors import Invalid, WrongState
from tests.support.rig import Rig
from tests.unit.control.execution.test_maintenance import drain, sleep

TERMINAL = {"interactive": True, "terminal": [24, 80]}


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, preemption=True)


@pytest.mark.parametrize(("grace", "notice"), [(30, 30), (600, 60)])
@pytest.mark.parametrize(("retries", "status"), [(0, "cancelled"), (1, "pending")])
def test_an_eviction_comes_with_notice_and_is_the_end(rig, grace, notice, retries, status):
    job = rig.submit(grace=grace, retries=retries, **TERMINAL)
    urgent = rig.submit(priority=50)
    assert "save your work" in rig.job(job).attempts[0].parts[0].warnings["eviction"]
    sleep(rig, notice - 1)
    assert rig.backend.stops == []
    sleep(rig, 2)
    assert rig.backend.stops == [job]
    rig.end(job, signal=1)
    assert rig.statuses(job, urgent) == [status, "running"]


@pytest.mark.parametrize(("grace", "notice"), [(880, 20), (900, 0)])
def test_notice_and_grace_together_stay_within_max_grace(rig, grace, notice):
    job = rig.submit(grace=grace, caller=rig.add_user("ada"), **TERMINAL)
    rig.submit(priority=50)
    sleep(rig, notice)
    assert rig.backend.stops == [job]


@pytest.mark.parametrize("is_planned_first", [True, False])
def test_a_notice_leaves_time_for_the_grace_before_a_window(rig, is_planned_first):
    job = rig.submit(grace=60, **TERMINAL)
    steps = [lambda: drain(rig, at="+90s", duration="5m"), lambda: rig.submit(priority=50)]
    for step in steps if is_planned_first else reversed(steps):
        step()
    sleep(rig, 20)
    assert (rig.job(job).attempts[0].stopping, rig.backend.stops) == ("evicted", [])
    sleep(rig, 9)
    assert rig.backend.stops == [job]


def test_a_notice_does_not_cost_the_claimant_its_start_before_a_window(rig):
    job = rig.submit(grace=60, **TERMINAL)
    drain(rig, at="+1h", duration="5m")
    urgent = rig.submit(priority=50, time_limit=3500, grace=10)
    sleep(rig, 28.5)
    assert rig.backend.stops == [job]
    sleep(rig, 60)
    rig.end(job, signal=9)
    assert rig.statuses(urgent) == ["running"]


def test_a_maintenance_window_is_announced_and_is_the_end(rig):
    job = rig.submit(**TERMINAL)
    drain(rig, at="+10m", duration="5m")
    (warning,) = rig.job(job).attempts[0].parts[0].warnings.values()
    assert ("will be stopped" in warning, "queued again" in warning) == (True, False)
    sleep(rig, 590)
    rig.end(job, signal=1)
    assert (rig.backend.stops, rig.statuses(job)) == ([job], ["cancelled"])


def test_a_restart_during_the_notice_still_stops_the_job(rig):
    job = rig.submit(**TERMINAL)
    rig.submit(priority=50)
    rig.restart()
    rig.wait(30)
    assert job in rig.backend.stops


def test_a_job_that_reads_a_pipe_is_evicted_at_once(rig):
    job = rig.submit(interactive=True)
    rig.submit(priority=50)
    assert rig.backend.stops == [job]


def test_it_is_not_requeued_by_hand_or_after_a_loss_but_is_if_it_never_began(rig):
    job = rig.submit(**TERMINAL)
    with pytest.raises(WrongState, match="would not start again"):
        rig.run(requeue, job, False, None)
    rig.end(job, Ending.UNSTARTED)
    assert rig.statuses(job) == ["running"]
    rig.end(job, Ending.LOST, detail="the machine rebooted")
    assert rig.statuses(job) == ["failed"]


def test_its_launch_names_a_terminal_and_no_fixed_size(rig):
    job = rig.submit(inherited_env={"COLUMNS": "80", "LINES": "24"}, env={"LINES": "9"}, **TERMINAL)
    launch = rig.backend.launches[job]
    shown = [launch.env.get(name) for name in ("TERM", "COLUMNS", "LINES")]
    assert (shown, launch.idle_timeout) == (["xterm-256color", None, "9"], 7200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"array": "0-1"}, "single jobs"), ({"target": "cloud"}, "interactive is not for cloud")],
)
def test_it_is_refused_where_nobody_could_sit_at_it(rig, options, cause):
    with pytest.raises(Invalid, match=cause):
        rig.submit(**TERMINAL, **options)
