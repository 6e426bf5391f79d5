"""A team's chain of steps with and without GPUs, beside a borrower, with real processes."""

from tests.support.lab import ROOT


def test_no_borrower_is_evicted_in_short_gaps_and_a_long_step_lends(lab):
    lab.limits(polling_enabled=False)
    lab.dibs("queue", "apply", "-f", ROOT / "examples" / "two-teams.yaml")
    lab.gated("never", queue="speech", gpus=2)
    steps = [lab.gated("first", queue="vision", gpus=2)]
    for gpus in (0, 2, 0, 0, 2):
        steps.append(lab.submit("true", queue="vision", gpus=gpus, after=steps[-1:]))
    long = lab.gated("long", queue="vision", after=steps[-1:])
    last = lab.submit("true", queue="vision", gpus=2, after=[long])
    borrower = lab.gated("never", queue="speech", gpus=2)

    lab.open_gate("first")
    (attempt,) = lab.wait(borrower, "running")["attempts"]
    assert attempt["started_at"] > lab.wait(long, "running")["started_at"]
    lab.open_gate("long")
    lab.wait(last, "completed")
    assert lab.job(borrower)["attempts"][0]["outcome"] == "evicted"


def test_no_preempt_stays_off_the_teams_shares_by_edit_and_by_booking(lab):
    lab.dibs("queue", "apply", "-f", ROOT / "examples" / "two-teams.yaml")
    running, waiting = lab.gated(gpus=4), lab.submit("true", gpus=4)
    assert "only its time limit" in lab.dibs("edit", running, "--no-preempt", code=1).stderr
    lab.dibs("edit", waiting, "--no-preempt")
    booking = lab.post("/api/v1/jobs", {"booking": True, "gpus": 1, "time_limit": "1h"})["job_id"]
    lab.open_gate()
    lab.wait(running)
    assert [lab.reason(job) for job in (waiting, booking)] == ["no_preempt"] * 2
    lab.dibs("edit", booking, "--queue", "vision")
    assert lab.status(booking) == "running"
