"""How the states of dibs's jobs, and amounts, are put in Slurm's words."""

import pytest

from dibs.model.errors import Invalid
from dibs.model.reasons import ReasonCode
from dibs.slurm.queries import jobs, notation
from dibs.slurm.queries.arguments import Arguments, Syntax
from dibs.slurm.queries.fetching import BadJobId, read_ids
from dibs.slurm.queries.jobs import SlurmJob


def job(status, attempt=None, **brief):
    attempts = [{"started_at": 1, "nodes": ["a"], **attempt}] if attempt is not None else []
    return SlurmJob({"number": 1, "status": status, "attempts": attempts, **brief})


@pytest.mark.parametrize(
    ("status", "attempt", "state", "reason"),
    [
        ("failed", {"outcome": "timed_out", "signal": 15}, "TIMEOUT", "TimeLimit"),
        ("failed", {"outcome": "lost"}, "NODE_FAIL", "NodeDown"),
        ("failed", {"outcome": "stopped", "out_of_memory": True}, "OUT_OF_MEMORY", "OutOfMemory"),
        ("failed", {"outcome": "failed", "out_of_memory": True}, "OUT_OF_MEMORY", "OutOfMemory"),
        ("completed", {"outcome": "completed", "out_of_memory": True}, "COMPLETED", "None"),
        ("failed", {"outcome": "launch_failed"}, "FAILED", "JobLaunchFailure"),
        ("failed", {"outcome": "evicted"}, "FAILED", "JobLaunchFailure"),
        ("failed", None, "FAILED", "JobLaunchFailure"),
        ("pending", {"outcome": "evicted"}, "PENDING", "Priority"),
        ("cancelled", {"outcome": "requeued"}, "CANCELLED", "None"),
    ],
)
def test_a_jobs_state_follows_its_status_and_then_its_last_outcome(status, attempt, state, reason):
    assert (job(status, attempt).state, job(status, attempt).reason) == (state, reason)


def test_a_job_that_stops_is_completing_and_one_that_needs_approval_is_held():
    assert job("running", {}, stopping=True).state == "COMPLETING"
    assert job("blocked", reason="approval").reason == "JobHeldAdmin"


def test_each_reason_that_is_translated_is_one_of_dibss():
    assert set(jobs._REASON_OF_WAIT) <= set(ReasonCode)


def test_ids_are_split_at_the_commas_outside_brackets():
    ids = [each[1:] for each in read_ids(["7,8_2 9_[1-3,6].batch", "10_*"])]
    assert ids == [(7, None, None), (8, {2}, None), (9, {1, 2, 3, 6}, "batch"), (10, None, None)]


@pytest.mark.parametrize(
    "word", ["0", "7_", "7_[", "7_[]", "7_[3-1]", "7x", "-7", "\u0667", "7_[1]2"]
)
def test_a_word_that_is_no_id_never_stands_for_a_whole_array(word):
    with pytest.raises(BadJobId):
        read_ids([word])


def test_amounts_are_written_as_slurm_writes_them():
    assert [notation.size(n) for n in (0, 100, 1536, 2048, 8000)] == [
        "0",
        "100M",
        "1.50G",
        "2G",
        "8000M",
    ]
    assert [notation.cpu_time(n) for n in (0, 61.25, 90061)] == [
        "00:00:00",
        "01:01.250",
        "1-01:01:01",
    ]


def test_an_option_that_is_refused_is_named_even_in_its_short_form():
    syntax = Syntax("", "-a --all", {"-s --steps[=]": "there are none"})
    with pytest.raises(Invalid, match="--steps is not supported: there are none"):
        Arguments(syntax, ["-as"])
