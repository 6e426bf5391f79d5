import pytest

from dibs.control.jobs import actions, admission, previews
from dibs.control.jobs.admission import Idempotency
from dibs.control.policy import server_settings
from dibs.control.state import effects
from dibs.control.state.bulk.steps import at_once
from dibs.model.backend_messages import Ending, FilesErased
from dibs.model.errors import Rejected, Unavailable
from dibs.model.settings import QuotaMode, Visibility
from tests.support.rig import ALICE, BOB, Rig
from tests.support.sql import locked

HOUR = 3600


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def cancel(rig, job_id):
    rig.do(lambda state: actions.cancel(state, ALICE, [state.find(job_id)]))


def rank(rig, job_id):
    return rig.controller.state.scheduler.rank(job_id)


@pytest.mark.parametrize(
    ("facts", "status", "outcome"),
    [
        ({"exit_code": 0}, "completed", "completed"),
        ({"exit_code": 2}, "failed", "failed"),
        ({"signal": 11}, "failed", "failed"),
        ({"exit_code": 0, "timed_out": True}, "failed", "timed_out"),
        ({"ending": Ending.LOST, "timed_out": True}, "failed", "timed_out"),
        ({"ending": Ending.LAUNCH_FAILED}, "failed", "launch_failed"),
        ({"ending": Ending.LOST}, "running", "lost"),
    ],
)
def test_how_an_attempt_ends_decides_the_job_unless_it_was_cancelled(rig, facts, status, outcome):
    plain, cancelled = rig.submit(gpus=0, time_limit=9), rig.submit(gpus=0, time_limit=9)
    cancel(rig, cancelled)
    rig.do(lambda state: actions.process(state, ALICE))
    for job_id in (plain, cancelled):
        rig.end(job_id, **facts)
    assert rig.statuses(plain, cancelled) == [status, "cancelled"]
    assert rig.job(plain).attempts[0].outcome == outcome


def test_losses_and_failures_are_counted_apart(rig):
    job_id = rig.submit(retries=1)
    for facts in ({"ending": Ending.LOST}, {"exit_code": 1}, {"ending": Ending.LOST}):
        rig.end(job_id, **facts)
        assert rig.statuses(job_id) == ["running"]
    rig.end(job_id, Ending.LOST, detail="gone")
    assert rig.statuses(job_id) == ["failed"]
    assert rig.job(job_id).error == "lost: gone (3 of max_attempts 3)"


def test_a_launch_that_never_began_is_no_attempt(rig):
    job_id = rig.submit()
    stale = rig.end(job_id, Ending.UNSTARTED, detail="interrupted")
    assert [attempt.number for attempt in rig.job(job_id).attempts] == [1]
    rig.controller.turn([], [stale])
    assert rig.job(job_id).attempts[0].handle == rig.backend.launches[job_id].ref.handle
    assert rig.job(job_id).attempts[0].handle != stale.ref.handle


def test_nothing_is_launched_or_released_unless_it_was_committed(rig):
    first, second = rig.submit(), rig.submit()
    with locked(rig.db):
        rig.end(first, exit_code=7)
        with pytest.raises(Unavailable, match=r"locked|lock timeout"):
            rig.submit()
        assert (list(rig.backend.launches), rig.backend.released) == ([first], [])
        assert [job.status for job in rig.controller.state.jobs.values()] == [
            "running",
            "pending",
        ]
    rig.wait(1)
    assert rig.job(first).attempts[0].exit_code == 7
    assert (list(rig.backend.launches), rig.backend.released) == ([first, second], [first])


def test_a_command_that_breaks_half_way_spoils_nothing_else_in_its_turn(rig):
    def broken(state):
        rig.submission()(state)
        raise ZeroDivisionError

    before, fault, after = rig.controller.turn([rig.submission(), broken, rig.submission()])
    assert isinstance(fault, ZeroDivisionError)
    assert list(rig.controller.state.jobs) == [before, after]


def test_a_key_that_comes_twice_in_one_turn_is_one_job(rig):
    once = Idempotency("key", "digest")
    first, second = rig.controller.turn([rig.submission(once=once) for _ in range(2)])
    assert first == second
    assert list(rig.controller.state.jobs) == [first]


def test_of_racing_no_wait_jobs_only_those_that_start_exist(rig):
    started, refused = rig.controller.turn([rig.submission(no_wait=True) for _ in range(2)])
    assert isinstance(refused, Rejected)
    assert list(rig.controller.state.jobs) == [started]


def test_an_id_is_never_given_out_again(rig):
    first = rig.submit()
    rig.end(first)
    rig.do(lambda state: actions.delete(state, ALICE, first))
    rig.restart()
    assert rig.submit() != first
    assert len({rig.controller.state.job_id_for(n) for n in range(200_000)}) == 200_000


def test_a_cancel_that_was_committed_is_sent_again_after_a_restart(rig):
    job_id = rig.submit()
    cancel(rig, job_id)
    rig.restart()
    assert (rig.backend.adopted, rig.backend.stops) == ([job_id], [job_id, job_id])


def test_files_of_a_deleted_job_are_erased_even_after_a_crash(rig):
    job_id = rig.submit()
    rig.end(job_id)
    rig.do(lambda state: actions.delete(state, ALICE, job_id))
    rig.backend.erased = None
    rig.restart()
    assert rig.backend.erased == [(job_id, 1)]
    rig.controller.turn([], [FilesErased((job_id,))])
    rig.backend.erased = None
    rig.restart()
    assert rig.backend.erased is None


class TestSettling:
    def test_a_rejected_submission_does_not_lift_it(self, tmp_path):
        rig = Rig(tmp_path, cancel_settle_seconds=None)
        running, waiting = rig.submit(), rig.submit()
        cancel(rig, running)
        rig.end(running, signal=15)
        with pytest.raises(Rejected):
            rig.submit(no_wait=True)
        assert rig.statuses(waiting) == ["pending"]

    def test_it_counts_from_when_the_gpus_are_free_and_each_cancel_starts_it_over(self, rig):
        running, doomed, kept = rig.submit(), rig.submit(), rig.submit()
        cancel(rig, running)
        rig.wait(20)
        rig.end(running, signal=9)
        rig.wait(1.9)
        cancel(rig, doomed)
        rig.wait(1.9)
        assert rig.statuses(kept) == ["pending"]
        assert rig.controller.seconds_to_next_turn(5) == pytest.approx(0.1, abs=0.001)
        rig.wait(0.2)
        assert rig.statuses(kept) == ["running"]

    def test_it_does_not_hold_up_other_people(self, rig):
        running, own, theirs = rig.submit(), rig.submit(), rig.submit(BOB)
        cancel(rig, running)
        rig.end(running, signal=15)
        assert rig.statuses(own, theirs) == ["pending", "running"]

    def test_it_does_not_hold_up_a_replacement_when_nothing_else_waits(self, rig):
        running = rig.submit()
        cancel(rig, running)
        replacement = rig.submit()
        rig.end(running, signal=15)
        assert rig.statuses(replacement) == ["running"]

    @pytest.mark.parametrize(
        "lift",
        [
            lambda b: b.do(lambda state: actions.process(state, ALICE)),
            lambda b: b.submit(),
            Rig.restart,
        ],
    )
    def test_with_none_it_lasts_until_it_is_lifted(self, tmp_path, lift):
        rig = Rig(tmp_path, cancel_settle_seconds=None)
        running, waiting = rig.submit(), rig.submit()
        cancel(rig, running)
        rig.end(running, signal=15)
        rig.wait(HOUR)
        assert rig.statuses(waiting) == ["pending"]
        lift(rig)
        assert rig.statuses(waiting) == ["running"]


class TestTime:
    @pytest.mark.parametrize("jump", [-99 * HOUR, 99 * HOUR])
    def test_a_jump_of_the_wall_clock_changes_neither_order_nor_boost(self, rig, jump):
        running, first = rig.submit(), rig.submit(priority=0)
        rig.clock.wall_time += jump
        second = rig.submit(priority=0)
        rig.restart()
        assert (rank(rig, first), rank(rig, second)) == (0, 0)
        rig.end(running)
        assert rig.statuses(first, second) == ["running", "pending"]
        assert rig.job(running).completed_at >= rig.job(running).started_at

    def test_the_wait_carries_on_across_a_reboot(self, rig):
        rig.submit()
        waiting = rig.submit(priority=0)
        rig.clock.advance(1.5 * HOUR)
        rig.clock.boot, rig.clock.uptime = "second", 3.0
        rig.restart()
        assert rank(rig, waiting) == 10
        rig.wait(0.5 * HOUR)
        assert rank(rig, waiting) == 20

    def test_a_held_job_earns_no_boost(self, rig):
        rig.submit()
        waiting = rig.submit(priority=0)
        rig.wait(0.75 * HOUR)
        rig.do(lambda state: actions.set_held(state, ALICE, waiting, True))
        rig.wait(9 * HOUR)
        rig.do(lambda state: actions.set_held(state, ALICE, waiting, False))
        assert rank(rig, waiting) == 0
        rig.wait(0.25 * HOUR)
        assert rank(rig, waiting) == 10

    def test_the_slow_tick_follows_polling_enabled(self, rig):
        assert rig.controller.seconds_to_next_turn(5) == 5
        rig.do(
            lambda state: server_settings.change_settings(state, ALICE, {"polling_enabled": False})
        )
        assert rig.controller.seconds_to_next_turn(5) is None


def test_a_setting_that_is_a_choice_holds_after_a_restart(tmp_path):
    rig = Rig(tmp_path)
    chosen = {"job_visibility": Visibility.TEAM, "quota_mode": QuotaMode.CAPACITY}
    rig.run(server_settings.change_settings, {name: str(value) for name, value in chosen.items()})
    rig.restart()
    assert all(getattr(rig.state.settings, name) is value for name, value in chosen.items())


def test_a_dry_run_gives_the_gpus_in_the_order_that_the_job_would_get_them(tmp_path):
    rig = Rig(tmp_path, "a100:4")
    drafts = rig.drafts(command=["true"], devices=[3, 1])
    previewed = at_once(previews.preview(rig.state, ALICE, drafts)).gpus
    (job,) = rig.run(admission.admit, drafts, None).jobs
    assert previewed == rig.job(job.id).attempts[0].gpus == (3, 1)


def test_every_kind_of_effect_has_its_place_in_the_order():
    kinds = {*effects.Effect.__subclasses__(), *effects.ReplicaEffect.__subclasses__()}
    assert kinds - {effects.ReplicaEffect} == set(effects.RUN_ORDER)
