import subprocess
import sys
from contextlib import suppress

import pytest

from dibs.control.state import Effects
from dibs.model.errors import Unavailable
from dibs.scheduler.changes import Slot
from dibs.store import Store
from tests.simulation.timeline import Violation
from tests.simulation.world import RATES
from tests.support.lab import ROOT


def simulation(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_promise_holds_through_random_faults():
    counted = simulation("--seeds", "240")
    blows = ["kill", "freeze", "reboot", "partition", "killed keeper", "clock jump"]
    rare = ["adopted back", "attempt evicted", "unfenced job ran twice at once"]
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
    patch.setattr("dibs.control.state.Slot", lambda node, gpus: Slot(node, ()))


def take_a_failed_commit_for_undone(patch):
    patch.setattr("dibs.control.doubt.still_due", lambda *_: Effects())


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (answer_though_the_commit_failed, "is not stored|no such attempt"),
        (forget_at_a_restart_which_gpus_are_held, "GPU is held twice"),
        (take_a_failed_commit_for_undone, "never finished"),
    ],
    ids=["acknowledgement", "recovery", "doubt"],
)
def test_it_catches_a_planted_bug_and_names_the_seed(simulate, monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(Violation, match=symptom) as caught:
        all(map(simulate, range(60)))
    assert "--seed" in caught.value.__notes__[0]
