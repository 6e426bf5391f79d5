"""The storm is too long for CI, but its verdict must be able to fail."""

import pytest

from tests.checks.storm.verdict import disagreements, overlaps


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
    job = {"status": status, "exit_code": code, "attempts": attempts}
    assert list(disagreements(job, wrote, was_cancelled=False)) == ([fault] if fault else [])


def test_it_finds_a_cancel_that_was_lost():
    job = {
        "status": "completed",
        "exit_code": 0,
        "attempts": [{"number": 1, "outcome": "completed"}],
    }
    found = disagreements(job, {1: "exit0"}, was_cancelled=True)
    assert list(found) == ["is completed, and was cancelled"]
