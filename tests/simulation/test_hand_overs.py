"""Seeds of nothing but short jobs, in which faults strike hand-overs often."""

import fcntl
import os
from collections import Counter

import pytest

from dibs.control.execution import successors
from dibs.control.loop.controller import Controller
from dibs.control.state.prerequisites.tracking import Prerequisites
from dibs.node.keeper.hand_over import HandOver, JournalEntry
from dibs.node.lineup import Lineup
from tests.simulation.features import HandOvers, hand_overs
from tests.simulation.people import People
from tests.simulation.timeline import Violation

SEEDS = max(2, int(os.environ.get("DIBS_TEST_SEEDS", 240)) // 10)


@pytest.fixture
def rush(simulate, monkeypatch):
    def come(people, within):
        for request, share in people._world.features[0].errands():
            people.begin(people._at(people._chance.uniform(0.1, within * share), request))

    monkeypatch.setattr(People, "come", come)
    monkeypatch.setattr(hand_overs, "BLOW_CHANCE", 0.03)
    return lambda seed: simulate(seed, lambda world: world.storm([HandOvers]))


def test_order_and_never_twice_hold_through_faults_in_hand_overs(rush):
    seen = sum((rush(seed).judge.seen for seed in range(SEEDS)), Counter())
    assert seen["hand-over"] > 5 * SEEDS
    if SEEDS >= 24:
        rare = {f"{blow} in a hand-over" for blow in hand_overs.BLOWS}
        rare.add("successor withdrawn at the last moment")
        # Each blow strikes about one seed in seven, so chance may spare the first seeds of one.
        for seed in range(SEEDS, 2 * SEEDS):
            if not rare <= seen.keys():
                seen += rush(seed).judge.seen
        assert rare <= seen.keys()


def forget_the_journal_at_a_restart(patch):
    patch.setattr(Lineup, "_left_entries", lambda _: {})


def leave_the_predecessors_end_out_of_an_entry(patch):
    patch.setattr(JournalEntry, "status", lambda _: {})
    patch.setattr(hand_overs, "BLOWS", ["power cut"])
    patch.setattr(hand_overs, "BLOW_CHANCE", 0.2)


def take_every_successor_for_started_at_a_restart(patch):
    patch.setattr(Lineup, "_withdraw_unclaimed", lambda *_: False)


def leave_the_permits_out_for_a_request(patch):
    def take(controller, state, may_be_quiet, take=Controller._take_hand_overs):
        return take(controller, state, True)

    def extend(state, lineup, extend=successors.extend):
        review_at = state.successors.review_at
        extend(state, lineup)
        state.successors.review_at = review_at

    patch.setattr(Controller, "_take_hand_overs", take)
    patch.setattr(successors, "extend", extend)


def line_up_behind_a_job_that_another_follows(patch):
    patch.setattr(Prerequisites, "is_awaited", lambda *_: False)


def go_on_after_a_failure(patch):
    def after(record, status, has_server, after=HandOver.after):
        return after(record, status | {"exit_code": 0}, has_server)

    patch.setattr(HandOver, "after", after)


def let_keepers_lock_their_records_in_any_order(patch):
    def take_permit(hand_over, take_permit=HandOver.take_permit):
        permit = take_permit(hand_over)
        fcntl.flock(hand_over._journal, fcntl.LOCK_UN)
        return permit

    patch.setattr(HandOver, "take_permit", take_permit)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (forget_the_journal_at_a_restart, "in no job's story|a successor followed|no such attempt"),
        (leave_the_predecessors_end_out_of_an_entry, "though a successor followed it"),
        (take_every_successor_for_started_at_a_restart, "no keeper claimed it"),
        (leave_the_permits_out_for_a_request, "has passed|held or cancelled|no such successor"),
        (line_up_behind_a_job_that_another_follows, "has passed|never finished"),
        (go_on_after_a_failure, "did not complete"),
        (let_keepers_lock_their_records_in_any_order, "behind it was not"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_catches_a_bug_that_is_planted_in_hand_overs(rush, monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(Violation, match=symptom):
        all(map(rush, range(25)))
