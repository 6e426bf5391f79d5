import os
import subprocess
import sys
from contextlib import suppress

import pytest

from dibs.control.execution import attempts, containment, interruptions
from dibs.control.loop import deferred_errors
from dibs.control.nodes import lost_workers
from dibs.control.state.effects import RUN_ORDER
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.errors import Unavailable
from dibs.model.job import live_refs
from dibs.scheduler.blackouts import Blackouts
from dibs.scheduler.messages import Slot
from dibs.scheduler.placement.cards import Cards
from dibs.scheduler.placement.packing import Losses
from dibs.store import Store
from tests.simulation.errors import IN_AN_EFFECT
from tests.simulation.judge import Judge
from tests.simulation.timeline import Violation
from tests.simulation.world import RATES
from tests.support.lab import ROOT

ENOUGH = 240  # seeds in which every fault and rare event comes up
SEEDS = int(os.environ.get("DIBS_TEST_SEEDS", ENOUGH))


def simulation(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_promise_holds_through_random_faults():
    counted = simulation("--seeds", str(SEEDS))
    blows = ["kill", "freeze", "reboot", "partition", "killed keeper", "clock jump"]
    rare = ["adopted back", "attempt evicted", "attempt requeued", "attempt error"]
    rare += ["event unwatched", "event given_up"]
    rare += ["shared GPU", "window began", "stopped for a window"]
    rare += ["start of a booking made ahead", "start after a failure", "start after a namesake"]
    rare += ["run on a chosen node", "deletion", "broken GPU", "rested GPU", "stop of an idle job"]
    rare += ["edit of a whole group", "notice of an eviction", "result", "error line"]
    rare += ["run in an earlier attempt's tree", "removal of a tree", "timeout after a warning"]
    rare += ["requeue at a job's own request", "hand-over"]
    if SEEDS >= ENOUGH:
        for what in (*RATES, *blows, "database outage", *rare):
            assert f" {what}\n" in counted


def test_a_seed_tells_the_same_story_each_time(simulate):
    first, second = (simulate(3).timeline.story for _ in range(2))
    assert first == second != simulate(4).timeline.story


def answer_though_the_commit_failed(patch):
    def commit(store, changes, commit=Store.commit):
        with suppress(Unavailable):
            commit(store, changes)

    patch.setattr(Store, "commit", commit)


def forget_at_a_restart_which_gpus_are_held(patch):
    patch.setattr("dibs.control.state.live.Slot", lambda node, *_: Slot(node, ()))
    # The bug breaks quotas too, which would be seen before the cards that this case is about.
    patch.setattr(Judge, "_check_quotas", lambda *_: None)


def take_any_part_to_fit(patch):
    def with_room(self, request):
        return self.usable if request.shares_gpu else self.free

    patch.setattr(Cards, "with_room", with_room)
    patch.setattr(Losses, "best_first", lambda self, request, cards, fitting: list(fitting))


def start_jobs_with_no_regard_to_windows(patch):
    patch.setattr(Blackouts, "mark", lambda self, job: job)


def plan_no_stop_for_a_window(patch):
    patch.setattr(interruptions, "_plan_stop", lambda *_: None)


def stop_nothing_for_a_window(patch):
    def avoid_nothing(self, *args, set_blackouts=Blackouts.set):
        set_blackouts(self, *args)
        self._allocations.best_avoided = []

    patch.setattr(interruptions, "_stop", lambda *_: None)
    patch.setattr(interruptions, "_KEEPER_DELAY_SECONDS", 3600)
    patch.setattr(Blackouts, "set", avoid_nothing)  # or few jobs would be there to be stopped


def take_a_stop_for_a_window_for_a_timeout(patch):
    patch.setattr(interruptions, "cause_of_timeout", lambda *_: None)


def take_a_failed_commit_for_undone(patch):
    for effect in RUN_ORDER:
        patch.setattr(effect, "still_due", lambda *_: False)
    patch.setitem(RATES, "write in doubt", 0.3)


def give_up_an_unfenced_job_for_its_workers_silence(patch):
    def give_up(state, worker, cause, fenced, give_up=lost_workers.give_up):
        give_up(state, worker, cause, fenced)
        give_up(state, worker, cause, fenced=False)

    patch.setattr(lost_workers, "give_up", give_up)


def take_every_error_for_an_outage(patch):
    for module in ("loop.controller", "execution.dispatch", "state.job_errors"):
        patch.setattr(f"dibs.control.{module}.is_outage", lambda _: True)


def drop_a_report_that_raised(patch):
    patch.setattr(deferred_errors, "take", lambda *_: None)


def fail_the_oldest_job_for_any_error(patch):
    def fail(state, job, cause, fail=containment.fail):
        fail(state, next(iter(state.jobs.values())), cause)
        if not job.ended:
            fail(state, job, cause)

    patch.setattr(containment, "fail", fail)


def leave_the_job_out_of_its_error(patch):
    patch.setattr(
        "dibs.control.execution.dispatch.log_cause", lambda *_: "dibs could not launch a job"
    )


def end_a_job_that_erred_before_its_processes_are_gone(patch):
    def fail(state, job, cause, fail=containment.fail):
        fail(state, job, cause)
        for ref in live_refs(job, job.attempts[-1]) if job.running_attempt else ():
            attempts.end(state, AttemptEnded(ref=ref, ending=Ending.LOST))

    patch.setattr(containment, "fail", fail)
    patch.setitem(RATES, IN_AN_EFFECT, 0.5)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (answer_though_the_commit_failed, "is not stored|no such attempt"),
        (forget_at_a_restart_which_gpus_are_held, "GPU is promised past its whole"),
        (take_any_part_to_fit, "GPU is promised past its whole"),
        (start_jobs_with_no_regard_to_windows, "started though it runs into a window"),
        (plan_no_stop_for_a_window, "no stop is planned"),
        (stop_nothing_for_a_window, "runs in a window"),
        (take_a_stop_for_a_window_for_a_timeout, "timed out, and has no time limit"),
        (take_a_failed_commit_for_undone, "never finished"),
        (
            give_up_an_unfenced_job_for_its_workers_silence,
            "written off|lost without cause|no such attempt",
        ),
        (take_every_error_for_an_outage, "the whole queue is held up"),
        (drop_a_report_that_raised, "never finished"),
        (fail_the_oldest_job_for_any_error, "not its own"),
        (leave_the_job_out_of_its_error, "does not name it"),
        (end_a_job_that_erred_before_its_processes_are_gone, "written off|no such attempt"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_catches_a_planted_bug_and_names_the_seed(simulate, monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(Violation, match=symptom) as caught:
        all(simulate(seed, lambda world: world.storm(features=())) for seed in range(60))
    assert "--seed" in caught.value.__notes__[0]
