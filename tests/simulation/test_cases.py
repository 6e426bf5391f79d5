"""Faults in an order that chance seldom finds. The judge checks these runs too."""

import math
from asyncio import get_running_loop

import pytest

from dibs.backends.local import LocalBackend
from dibs.control.loop import commands
from dibs.control.nodes import worker_admin
from dibs.model.errors import Unavailable
from dibs.node.runner import Runner
from tests.simulation.errors import Injected
from tests.simulation.features.trees import SNAPSHOT_SENT, Trees
from tests.simulation.timeline import Violation


def test_a_fenced_job_is_gone_before_it_restarts_or_the_judge_says_so(play, monkeypatch):
    def script(case):
        job = case.submit(20, gpus=2, fence=True)
        case.cut_off(case.holder(), 10)
        return job

    assert play(script) == ["lost", "completed"]
    monkeypatch.setattr("dibs.node.keeper.lease._KILL_AT", 2)
    with pytest.raises(Violation, match="runs twice at once"):
        play(script)


def test_an_attempt_that_is_given_up_and_adopted_back_in_one_turn_still_ends(play):
    def script(case):
        job = case.submit(2, gpus=3, fence=True)
        case.cut_off(case.w1, 6)
        case.world.unwritable_until = math.inf
        case.wait(5)
        case.wait_for("w1's link: Hello")
        case.world.unwritable_until = 0
        return job

    assert play(script) == ["completed"]


def test_a_worker_is_not_silent_while_its_welcome_cannot_be_committed(play):
    def script(case):
        gang = case.submit(20, gpus=2, nodes=2)
        case.submit(1, target="local")  # so that each turn has something to commit
        case.world.unwritable_until = case.world.timeline.now + 12
        case.cut_off(case.w1, 1)
        return gang

    assert play(script) == ["completed"]


def test_an_attempt_is_not_adopted_back_past_a_capability(play):
    def script(case):
        job = case.submit(2, gpus=3, fence=True)
        case.cut_off(case.w1, 7)
        case.submit(10, gpus=2)
        return job

    assert play(script) == ["lost", "completed"]


def test_an_attempt_is_not_adopted_back_past_max_parallel(play):
    def script(case):
        job = case.submit(2.5, gpus=3, array="1-2", max_parallel=1, fence=True)
        case.edit([*case.world.judge.jobs][1], gpus=1)
        case.cut_off(case.w1, 6)
        case.wait(5)
        case.hold(job, True)  # which lets the second through
        case.hold(job, False)
        return job

    assert play(script) == ["lost", "completed"]


def test_an_attempt_is_not_adopted_back_once_its_job_is_to_follow_another(play):
    def script(case):
        job, failing = case.submit(2, gpus=3, fence=True), case.submit(12, 1, target="local")
        case.cut_off(case.w1, 7)
        case.wait(5)
        case.edit(job, after=[failing])
        return job

    assert play(script) == ["lost"]


def test_an_attempt_that_was_told_to_stop_is_not_adopted_on_a_later_return(play):
    def script(case):
        job = case.submit(2, gpus=3, fence=True)
        case.cut_off(case.w1, 6)
        case.wait(5)
        case.hold(job, True)
        case.wait_for("w1's link: Welcome")
        case.cut_off(case.w1, 2)
        case.hold(job, False)
        return job

    assert play(script) == ["lost", "completed"]


def test_a_restarted_agent_offers_no_gpu_until_it_has_read_all_its_records(play):
    def script(case):
        case.ask(lambda service: service.do(worker_admin.drain, case.owner, "w2", None))
        job = case.submit(30, gpus=3)
        case.submit(2, array="1-7")  # their ends are found first, or at least one is
        case.w1.program.kill()
        case.wait(6)
        case.requeue(job, force=True)
        case.hold(job, True)
        case.submit(1, gpus=3)
        (stale,) = case.w1.runs.values()
        stale.terminate = lambda grace: None  # it is slow to die
        case.w1.start()
        case.wait(2)
        case.hold(job, False)
        return job

    assert play(script) == ["requeued", "completed"]


def test_a_job_that_is_queued_again_obeys_a_max_parallel_that_was_lowered_meanwhile(play):
    def script(case):
        job = case.submit(3, 1, retries=1, array="1-2", max_parallel=2)
        case.edit(f"g{job}", max_parallel=1)
        return job

    assert play(script) == ["failed", "failed"]


@pytest.mark.parametrize("jump", [-86400, 86400])
def test_a_silent_worker_is_given_up_in_its_time_whatever_the_wall_clock_does(play, jump):
    def script(case):
        job = case.submit(40, gpus=2, fence=True)
        case.cut_off(case.holder(), 20)
        case.wait(1)
        case.world.server.wall_offset += jump
        case.wait(1)
        assert len(case.world.server.loop.state.jobs[job].attempts) == 1
        case.wait(15)
        assert len(case.world.server.loop.state.jobs[job].attempts) == 2
        return job

    assert play(script) == ["lost", "completed"]


@pytest.mark.parametrize("target", ["local", "worker"])
def test_a_running_jobs_new_time_limit_reaches_its_keeper(play, target):
    def script(case):
        job = case.submit(20, target=target, time_limit=5)
        case.edit(job, time_limit=60)
        return job

    assert play(script) == ["completed"]


def test_an_agent_that_dies_while_it_erases_a_log_erases_it_on_its_return(play, monkeypatch):
    def script(case):
        def die_first(backend, jobs):
            monkeypatch.setattr(LocalBackend, "erase", erase)
            case.world.crash(get_running_loop().machine, "before it erases a log")

        monkeypatch.setattr(LocalBackend, "erase", die_first)
        return case.submit(1)

    erase = LocalBackend.erase
    assert play(script) == ["completed"]


@pytest.mark.parametrize("target", ["local", "worker"])
def test_a_launch_that_raises_on_its_machine_fails_that_job_alone(play, monkeypatch, target):
    def order(runner, launch, order=Runner._order):
        if launch.command[1] == "7":
            raise Injected("in the runner")
        return order(runner, launch)

    def script(case):
        other, job = case.submit(3, target=target), case.submit(7, target=target)
        case.wait(4)
        assert case.job(other).status == "completed"
        return job

    monkeypatch.setattr(Runner, "_order", order)
    assert play(script) == ["launch_failed"]


def test_a_part_is_adopted_back_beside_a_job_that_kept_the_rest_of_its_card(play):
    def script(case):
        case.submit(30, gpus=0.5, devices=[2])
        job = case.submit(2, gpus=0.5, devices=[2], fence=True)
        case.cut_off(case.w1, 7)
        return job

    assert play(script) == ["completed"]


def test_a_large_sweep_that_failed_writes_keep_overtaking_is_told_to_try_again(play, monkeypatch):
    """A client repeats a request after an outage, but not after a refusal."""

    def script(case):
        async def after_a_failed_write(steps, between_turns=commands.between_turns):
            case.world.server.loop.reload()
            return await between_turns(steps)

        monkeypatch.setattr(commands, "between_turns", after_a_failed_write)
        with pytest.raises(Unavailable, match="writes keep failing"):
            case.submit(1, array="1-300")
        return case.submit(1)

    assert play(script) == ["completed"]


def with_trees_and_an_ephemeral_worker(case):
    """Returns the options that give a job a snapshot."""
    case.world.features = [Trees(case.world)]
    case.w2._persistent = False
    case.world.crash(case.w2, "to start again as an ephemeral worker")
    case.wait(9)
    return {"snapshot_of": "/work", "snapshot_sent": SNAPSHOT_SENT, "cwd": "/copy"}


def test_the_server_rests_while_one_of_a_gangs_trees_is_out_of_reach(play):
    def script(case):
        snapshot = with_trees_and_an_ephemeral_worker(case)
        gang = case.submit(20, traits=["writes"], gpus=2, nodes=2, **snapshot)
        case.wait(1)
        case.cut_off(case.w1, 12)
        case.wait(5)
        case.cancel(gang)
        case.requeue(gang, force=True)
        case.wait(3)
        return gang

    assert play(script) == ["cancelled"]


def test_a_job_returns_to_its_files_on_an_ephemeral_worker_that_another_job_took_first(play):
    def script(case):
        snapshot = with_trees_and_an_ephemeral_worker(case)
        job = case.submit(11, traits=["writes"], gpus=2, node=["w2"], **snapshot)
        other = case.submit(3, gpus=2, node=["w2"], priority=40, no_preempt=True)
        case.wait(1)
        case.requeue(job)
        case.wait(8)
        assert (case.job(other).status, case.job(job).status) == ("completed", "running")
        return job

    assert play(script) == ["requeued", "completed"]
