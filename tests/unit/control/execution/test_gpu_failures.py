"""A card on which jobs keep failing is passed over or rested, and people's mistakes rest none."""

import signal

import pytest

from dibs.control.execution import gpu_failures
from dibs.model.backend_messages import Ending
from dibs.model.errors import NotFound
from tests.support.rig import ALICE, BOB, Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, gpus="a100:2", local_job_max_concurrent=1)


def unlike(rig, count, **options):
    """Submits jobs that each have a directory of their own."""
    return [rig.submit(cwd=f"/project-{n}", **options) for n in range(count)]


def work_off(rig, fails_on=(0,), **failure):
    """Ends the jobs as they start. Returns the first GPU of each."""
    used = []
    while running := [job for job in rig.state.jobs.values() if job.running_attempt]:
        gpus = running[0].attempts[-1].gpus
        used.append(gpus[0])
        rig.clock.advance(3)
        broken = set(gpus) & set(fails_on)
        rig.end(running[0].id, **((failure or {"exit_code": 1}) if broken else {}))
    return used


def faults(rig):
    return [device.fault for device in rig.state.fleet.local.devices]


@pytest.mark.parametrize("failure", [{"exit_code": 1}, {"signal": signal.SIGABRT}])
def test_a_card_on_which_unlike_jobs_fail_is_rested_with_the_reason(rig, failure):
    jobs = unlike(rig, 20)
    assert work_off(rig, **failure) == [0] * 3 + [1] * 17
    why = f"rested for 10m: 3 unlike jobs in a row failed fast on it; the last was {jobs[2]}"
    rig.restart()
    assert faults(rig) == [why, None]
    assert f"GPU 0: {why}" in rig.state.scheduler.explain(rig.submit(gpus=2)).message


def test_it_is_rested_while_the_other_cards_are_busy_too(rig):
    rig.do(lambda state: state.store_settings({"local_job_max_concurrent": None}))
    rig.submit(devices=[1])
    jobs = unlike(rig, 5)
    for job in jobs[:3]:
        rig.end(job, exit_code=1)
    assert rig.statuses(*jobs[3:]) == ["pending"] * 2


def test_a_rest_ends_by_itself_and_doubles_until_a_job_runs_well(rig):
    for rest, seconds in (("10m", 600), ("20m", 1200)):
        unlike(rig, 3, devices=[0])
        work_off(rig)
        assert faults(rig)[0].startswith(f"rested for {rest}")
        assert rig.controller.seconds_to_next_turn(poll_seconds=1e6) == pytest.approx(seconds)
        rig.wait(seconds)
        assert faults(rig) == [None, None]
    rig.submit(), rig.submit(devices=[0]), rig.submit()
    assert work_off(rig, fails_on=()) == [1, 0, 0]
    assert not rig.state.gpu_health


def test_an_admin_ends_a_rest(rig):
    unlike(rig, 3)
    work_off(rig)
    both = rig.submit(gpus=2)
    with pytest.raises(NotFound, match="box has no GPU 2"):
        rig.run(gpu_failures.resume, "box", 2)
    assert rig.statuses(both) == ["pending"]
    assert rig.run(gpu_failures.resume, "box", 0) is None
    assert rig.statuses(both) == ["running"]


def test_jobs_of_several_gpus_move_off_the_cards_that_they_fail_on(tmp_path):
    rig = Rig(tmp_path, gpus="a100:4", local_job_max_concurrent=1)
    unlike(rig, 6, gpus=2)
    assert work_off(rig, fails_on=(1,)) == [0] * 3 + [2] * 3


def test_a_sweep_moves_off_a_broken_card_without_resting_it(rig):
    rig.sweep(gpus=1, array="0-19")
    assert work_off(rig) == [0] * 3 + [1] * 17
    assert faults(rig) == [None, None]


@pytest.mark.parametrize("sweepers", [[ALICE], [ALICE, BOB]])
def test_sweeps_with_a_typo_rest_no_card(rig, sweepers):
    for caller in sweepers:
        rig.sweep(caller, gpus=1, array="0-9")
    work_off(rig, fails_on=(0, 1))
    assert faults(rig) == [None, None]


def test_one_persons_jobs_that_fail_on_every_card_leave_none_rested(tmp_path):
    rig = Rig(tmp_path, gpus="a100:4", local_job_max_concurrent=1)
    unlike(rig, 20)
    assert set(work_off(rig, fails_on=range(4))) == {0, 1, 2, 3}
    assert faults(rig) == [None] * 4


def test_a_person_who_tries_one_thing_after_another_rests_no_card(rig):
    for nth in range(5):
        rig.submit(cwd=f"/try-{nth}", devices=[0])
        work_off(rig)
        rig.wait(30)
    assert faults(rig) == [None, None]


@pytest.mark.parametrize(
    "failure",
    [
        {"exit_code": 2},
        {"exit_code": 127},
        {"signal": signal.SIGKILL},
        {"ending": Ending.LAUNCH_FAILED, "detail": "no such file"},
    ],
)
def test_failures_that_a_card_does_not_cause_are_not_held_against_it(rig, failure):
    unlike(rig, 5)
    assert work_off(rig, **failure) == [0] * 5


def test_a_job_that_runs_for_a_while_clears_its_cards_name(rig):
    for job, seconds in zip(unlike(rig, 5), (1, 1, 300, 1, 1), strict=True):
        rig.clock.advance(seconds)
        rig.end(job, exit_code=1)
    assert faults(rig) == [None, None]


@pytest.mark.parametrize(
    "setup", [{"gpus": "a100:1"}, {"gpus": "a100:2", "drain_after_launch_failures": None}]
)
def test_the_only_card_is_never_rested_nor_any_with_the_setting_off(tmp_path, setup):
    rig = Rig(tmp_path, **setup, local_job_max_concurrent=1)
    unlike(rig, 5)
    assert work_off(rig) == [0] * 5


def test_jobs_that_fail_beside_an_older_one_that_runs_on_rest_no_shared_card(rig):
    rig.do(lambda state: state.store_settings({"local_job_max_concurrent": None}))
    rig.submit(gpus=0.5, devices=[0])
    for job in unlike(rig, 5, gpus=0.5, devices=[0]):
        rig.clock.advance(3)
        rig.end(job, exit_code=1)
    assert not rig.state.gpu_health


def test_a_shared_card_on_which_every_job_fails_is_rested(rig):
    rig.do(lambda state: state.store_settings({"local_job_max_concurrent": None}))
    unlike(rig, 20, gpus=0.5, devices=[0])
    assert len(work_off(rig)) == 5
    assert faults(rig)[0].startswith("rested for 10m")
