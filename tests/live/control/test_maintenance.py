"""Maintenance windows and bookings for later, with real processes on a server and a worker."""

import time
from datetime import datetime

import httpx

from tests.support.lab import eventually
from tests.support.workers import join

# It notes when it runs, so that the test can see that this was never within the window.
TICKING = """trap "echo saved; exit 0" TERM; echo "stop at $DIBS_STOP_AT"
while :; do date +%s.%N; sleep 0.1; done"""


def seconds(moment):
    return datetime.fromisoformat(moment).timestamp()


def test_a_window_empties_every_node_even_while_the_server_is_dead(team):
    join(team, "w")
    early = team.shell(TICKING, target="worker", gpus=1, grace=1)
    team.wait(early, "running")
    made = team.json("node", "drain", "--all", "--at", "+8s", "--for", "2s", "--reason", "power")
    starts, ends = (seconds(made["drain"][edge]) for edge in ("starts_at", "ends_at"))
    late = team.shell(TICKING, target="local", gpus=1, grace=1)
    long = team.submit("true", gpus=1, time_limit="1h")
    assert (made["interrupted"], team.reason(long)) == ([early], "maintenance")
    assert [node["drains"][0]["reason"] for node in team.get("/api/v1/nodes")["nodes"]] == [
        "power"
    ] * 2
    eventually(lambda: "stop at" in team.log(late).decode())
    port = httpx.URL(team.url).port
    team.kill()
    eventually(lambda: time.time() > starts)
    team.start("--port", port)
    assert seconds(team.wait(long)["started_at"]) >= ends
    for job in (early, late):
        eventually(lambda job=job: len(team.job(job)["attempts"]) == 2)
        first, second = team.job(job)["attempts"]
        assert (first["outcome"], seconds(second["started_at"]) >= ends) == ("requeued", True)
        lines = team.log(job, attempt=1).decode().splitlines()
        assert "saved" in lines
        assert max(float(line) for line in lines if line[0].isdigit()) < starts
    assert f"stop at {starts - 2:.0f}" in team.log(late, attempt=1).decode()
    assert team.get("/api/v1/status")["drains"] == []


def test_the_commands_drain_a_card_book_ahead_and_call_both_off(lab):
    name = lab.get("/api/v1/status")["local"]["node"]
    assert "is in the past" in lab.dibs("node", "drain", name, "--at", "2020-01-01", code=1).stderr
    assert f"GPU 0 of {name} is draining" in lab.dibs("node", "drain", name, "--gpu", 0).stdout
    booking = lab.json("book", "-g", 3, "--at", "+1h", "--for", "1h", "--detach")
    assert "GPU 1,2,3" in booking["reason"]
    shown = lab.dibs("status").stdout
    assert ("drain of GPU 0" in shown, "GPU 1,2,3 booked from" in shown) == (True, True)
    assert lab.reason(job := lab.submit("true", gpus=1, time_limit="2h")) == "booked"
    assert "takes jobs" in lab.dibs("node", "resume", name, "--gpu", 0).stdout
    assert lab.wait(job)["allocated_gpus"] == [0]
    submitted = [lab.dibs("submit", "-g", 1, "--", "sleep", 60).stderr for _ in range(2)]
    assert ["it will be stopped, with" in each for each in submitted] == [False, True]
    lab.cancel(booking["job_id"])
    assert lab.get("/api/v1/nodes")["nodes"][0]["booked"] == []
