"""A worker that is cut off past the timeout, which is 4 seconds here."""

import pytest

from dibs.control.nodes import worker_admin
from dibs.model.errors import WrongState
from dibs.model.submission import JobOptions
from tests.simulation.judge import Judge
from tests.simulation.machines import Keeper
from tests.simulation.timeline import Violation

EPHEMERAL_SEED = 6  # in its world, w2 is not persistent


def test_a_job_stays_as_it_is_through_a_restart_and_its_story_says_so_once(play):
    def script(case):
        job = case.submit(40, gpus=2)
        case.cut_off(case.holder(), 25)
        case.wait(6)
        case.world.crash(case.world.server, "between two steps")
        case.wait(15)
        assert case.story(job) == ["submitted", "started", "unwatched"]
        case.wait(10)
        assert case.story(job)[3:] == ["watched"]
        return job

    assert play(script) == ["completed"]


def test_a_job_runs_again_once_its_worker_is_back_from_a_reboot(play):
    def script(case):
        job, worker = case.submit(20, gpus=2), case.holder()
        case.world.judge.excuse_losses(worker)
        worker.cut_power()
        case.wait(10)
        assert case.story(job)[-1] == "unwatched"
        worker.start()
        return job

    assert play(script) == ["lost", "completed"]


def test_an_ephemeral_worker_fences_its_job(play):
    def script(case):
        case.ask(lambda service: service.do(worker_admin.drain, case.owner, "w1", None))
        job = case.submit(20, gpus=2)
        case.ask(lambda service: service.do(worker_admin.resume, case.owner, "w1"))
        case.cut_off(case.w2, 15)
        case.wait(6)
        assert (len(case.w1.runs), len(case.w2.runs)) == (1, 0)
        return job

    assert play(script, EPHEMERAL_SEED) == ["lost", "completed"]


def test_only_force_gives_a_job_up_and_that_is_never_counted_as_a_loss(play):
    def script(case):
        job = case.submit(60, gpus=2)
        for _ in range(4):  # more than max_attempts
            worker = case.holder()
            case.cut_off(worker, 6)
            case.wait(5)
            with pytest.raises(WrongState, match=f"{worker.name} is away.*--force"):
                case.requeue(job)
            case.requeue(job, force=True)
            case.wait(6)
            assert not worker.runs
        return job

    assert play(script) == ["requeued"] * 4 + ["completed"]


def test_force_neither_gives_up_what_can_be_reached_nor_cuts_a_fence_short(play):
    def script(case):
        job = case.submit(30, gpus=2, fence=True)
        case.requeue(job, force=True)
        case.wait(2)
        case.holder().program.kill()
        case.wait(0.1)
        case.requeue(job, force=True)
        assert (len(case.job(job).attempts), "given_up" in case.story(job)) == (2, False)
        case.wait(5)
        for worker in (each for each in case.world.workers if not each.program.alive):
            worker.start()
        return job

    assert play(script) == ["requeued", "requeued", "completed"]


def cancel_while_away(case):
    job = case.submit(30, gpus=2)
    follower = case.submit(1, after_any=[job], target="local")
    case.cut_off(case.holder(), 15)
    case.cancel(job)
    case.wait(8)
    return job, follower


def retry(case, job):
    def send(service):
        return service.retries.retry(case.owner, job, JobOptions(), None)

    case.world.judge.acknowledged(case.ask(send).result[0].id)


@pytest.mark.parametrize("force", [False, True])
def test_a_cancelled_job_ends_only_when_its_worker_is_back_or_by_force(play, force):
    def script(case):
        job, follower = cancel_while_away(case)
        assert (case.job(job).status, case.job(follower).status) == ("running", "pending")
        with pytest.raises(WrongState):
            retry(case, job)
        if force:
            case.requeue(job, force=True)
            case.wait(3)
            assert (case.job(job).status, case.job(follower).status) == ("cancelled", "completed")
        return job

    assert play(script) == ["cancelled"]


def test_a_time_limit_that_passes_unseen_is_the_jobs_outcome(play):
    def script(case):
        job = case.submit(30, gpus=2, time_limit=3)
        case.cut_off(case.holder(), 12)
        case.wait(10)
        assert case.job(job).status == "running"
        return job

    assert play(script) == ["timed_out"]


def test_a_gang_with_a_silent_node_runs_on(play):
    def script(case):
        gang = case.submit(20, gpus=2, nodes=2)
        case.cut_off(case.w2, 10)
        return gang

    assert play(script) == ["completed"]


def test_a_gang_that_fails_for_a_silent_node_frees_its_other_gpus_and_counts_as_lost(play):
    def script(case):
        gang = case.submit(30, gpus=2, nodes=2)
        case.cut_off(case.w2, 15)
        (rank,) = case.w1.runs.values()
        rank.end("itself", exit_code=1)
        case.wait(0.5)
        other = case.submit(2, gpus=2, queue="b")
        case.wait(8)
        assert (case.job(other).status, len(case.job(gang).attempts)) == ("completed", 1)
        return gang

    assert play(script) == ["lost", "completed"]


def test_a_claimant_turns_to_another_victim_when_the_first_is_silent(play):
    def script(case):
        reachable, silent = case.submit(60, gpus=2, target="local"), case.submit(60, gpus=2)
        case.submit(60, gpus=3, queue="default")
        case.w2.program.freeze()
        claimant = case.submit(2, gpus=2, target="auto", queue="b")
        assert case.story(silent)[-1] == "evicted"
        case.wait(12)
        assert case.job(claimant).status == "completed"
        case.w2.program.thaw()
        return reachable

    assert play(script) == ["evicted", "completed"]


def test_a_connected_worker_that_is_removed_keeps_its_job_until_that_has_stopped(play):
    def script(case):
        job, worker = case.submit(30, gpus=2), case.holder()
        (run,) = worker.runs.values()
        run.terminate = lambda grace: None  # it is slow to die
        case.world.judge.excused.add(run.handle)  # it may be lost, but may not overlap
        case.ask(lambda service: service.do(worker_admin.remove, case.owner, worker.name, True))
        case.wait(10)
        assert len(case.job(job).attempts) == 1
        run.end("stop", signal=9)
        return job

    assert play(script) == ["lost", "completed"]


def test_a_fenced_job_dies_with_its_keeper_or_the_judge_says_so(play, monkeypatch):
    def script(case):
        job, worker = case.submit(20, gpus=2, fence=True), case.holder()
        worker.program.kill()
        case.world.kill_keeper(*worker.keepers.values())
        case.wait(8)
        worker.start()
        return job

    assert play(script) == ["lost", "completed"]
    monkeypatch.setattr(Keeper, "die", Keeper.let_go)
    with pytest.raises(Violation, match="runs twice at once"):
        play(script)


@pytest.mark.parametrize(
    ("has_follower", "symptom"), [(False, "a retry runs beside"), (True, "it is to follow")]
)
def test_the_judge_notices_a_job_beside_one_that_it_comes_after(
    play, monkeypatch, has_follower, symptom
):
    def script(case):
        job, follower = cancel_while_away(case)
        if not has_follower:
            case.cancel(follower)
        case.requeue(job, force=True)
        retry(case, job)

    def write_off_with_no_excuse(judge, handle):
        judge._given_up.add(handle)

    monkeypatch.setattr(Judge, "_replica_ended", write_off_with_no_excuse)
    with pytest.raises(Violation, match=symptom):
        play(script)
