"""The storm is too long for CI, but its verdict must be able to fail."""

import pytest

from tests.checks.storm.client import Submission
from tests.checks.storm.verdict import disagreements, miscounts, misreports, out_of_turn, overlaps


@pytest.mark.parametrize(
    ("ledger", "faults"),
    [
        ("began n a 1 0,1; exit0 n a 1 0,1; began n b 1 1; began n c 1 -; began n d 1 -", []),
        ("began n a 1 0,1; began n b 1 1", ["GPU 1"]),
        ("began n a 1 0; began n a 2 1", ["job a"]),
        ("began n a 1 0; stopped n a 1 0; began n a 1 0", ["attempt 1"]),
    ],
)
def test_it_finds_what_overlaps_in_the_ledger(ledger, faults):
    found = overlaps(line.split() for line in ledger.split(";"))
    assert [" ".join(fault.split()[:2]) for fault in found] == faults


@pytest.mark.parametrize(
    ("status", "code", "outcomes", "wrote", "fault"),
    [
        ("failed", 3, ["evicted", "failed"], {1: "stopped", 2: "exit3"}, None),
        ("completed", 0, ["completed"], {}, "is completed with exit code 0"),
        ("failed", 7, ["failed"], {1: "exit3"}, "is failed with exit code 7"),
        ("cancelled", None, [], {}, "is cancelled, and was not cancelled"),
        ("completed", 0, ["completed"], {1: "exit0", 2: "exit0"}, "ran more often than dibs knows"),
        (
            "completed",
            0,
            ["lost", "completed"],
            {1: "exit0", 2: "exit0"},
            "ran again without cause",
        ),
    ],
)
def test_it_finds_where_dibs_and_a_job_disagree(status, code, outcomes, wrote, fault):
    attempts = [{"number": nth, "outcome": outcome} for nth, outcome in enumerate(outcomes, 1)]
    job = {"status": status, "exit_code": code, "attempts": attempts, "error_message": ""}
    assert list(disagreements(job, wrote, was_cancelled=False)) == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("first", "wrote", "was_cancelled", "fault"),
    [
        ("evicted", {1: "stopped"}, False, None),
        ("evicted", {1: "stopped"}, True, "is failed, and was cancelled"),
        ("evicted", {1: "stopped", 2: "exit0"}, False, "ran, and is said to have had no room"),
        ("lost", {1: "exit0"}, False, "ran again without cause"),
    ],
)
def test_a_lack_of_room_for_a_tree_excuses_only_the_last_attempt(
    first, wrote, was_cancelled, fault
):
    attempts = [{"number": 1, "outcome": first}, {"number": 2, "outcome": "launch_failed"}]
    job = {"status": "failed", "attempts": attempts}
    job["error_message"] = "it could not start: the snapshot needs 4 KiB"
    assert list(disagreements(job, wrote, was_cancelled)) == ([fault] if fault else [])


def test_it_finds_a_cancel_that_was_lost():
    job = {
        "status": "completed",
        "exit_code": 0,
        "attempts": [{"number": 1, "outcome": "completed"}],
    }
    found = disagreements(job, {1: "exit0"}, was_cancelled=True)
    assert list(found) == ["is completed, and was cancelled"]


@pytest.mark.parametrize(
    ("ledger", "fault"),
    [
        ("released s; began s.2; began o.1; began o.1; began o.2", None),
        ("began s.1; released s", "s.1 began while it was held"),
        ("began o.1; began o.3", "o.3 began out of its order, after index 1"),
    ],
)
def test_it_finds_a_job_that_began_out_of_turn(ledger, fault):
    submissions = {"s": Submission("sweep", 2), "o": Submission("short", 3, in_order=True)}
    found = out_of_turn([line.split() for line in ledger.split(";")], submissions)
    assert list(found) == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("acknowledged", "stored", "is_fault"),
    [
        (["a", "b"], {"n": ["a", "b"]}, False),
        (None, {"n": ["a", "b"]}, False),
        (None, {}, False),
        (["a", "b"], {}, True),
        (["a", "b"], {"n": ["a", "b", "c", "d"]}, True),
        (None, {"n": ["a"]}, True),
        (None, {"stray": ["a"]}, True),
    ],
)
def test_it_finds_a_submission_that_is_lost_doubled_or_in_part(acknowledged, stored, is_fault):
    assert any(miscounts(stored, {"n": Submission("batch", 2, acknowledged)})) == is_fault


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"result": None}, "wrote the result"),
        ({"attempts": [{}, {}]}, "wrote the result"),
        ({"error_line": "exit code 3"}, "has the error"),
        ({"error_line": "exit code 3", "events": [{"kind": "output_lost"}]}, None),
    ],
)
def test_it_finds_a_wrong_result_or_error_line(change, fault):
    job = {"status": "failed", "attempts": [{}], "error_line": "ValueError: in n.0"}
    job |= {"result": {"by": "n.0", "attempt": 1, "word": "w"}, "result_error": None, "events": []}
    found = misreports(job | change, "n.0", Submission("sweep", env_word="w"))
    assert [" ".join(each.split()[:3]) for each in found] == ([fault] if fault else [])
