"""`dibs replay` with a server, and on a terminal."""

import csv
import os
import pty

from tests.support.lab import ROOT


def test_the_servers_history_replays_under_its_own_limits_or_on_another_cluster(lab):
    assert "no finished jobs" in lab.dibs("replay", "--history", code=1).stderr
    lab.limits(local_job_max_concurrent=1)
    # At one moment, so that the second arrives before the first ends, however short that is.
    both = [{"command": ["sleep", "0.05"], "cwd": "/", "gpus": gpus} for gpus in (1, 2)]
    first, second = lab.post("/api/v1/batches", {"jobs": both})["job_ids"]
    lab.cancel(lab.submit("true", target="worker"))
    lab.wait(second, "completed")
    result = lab.json("replay", "--history", "--attempts=a.csv")
    assert (result["gpus"], result["completed"], list(result["queues"])) == (4, 2, ["default"])
    one, two = csv.DictReader((lab.work / "a.csv").read_text().splitlines())
    assert [(row["job"], row["gpus"]) for row in (one, two)] == [(first, "1"), (second, "2")]
    assert two["start"] == one["end"]  # one GPU job at a time, as on the server
    larger = lab.json("replay", "--history", "--cluster", ROOT / "examples/lab-cluster.yaml")
    assert (larger["completed"], larger["mean_wait_seconds"]) == (2, 0)
    assert "with --since" in lab.dibs("replay", "--history", "--since=2999-01-01", code=1).stderr


def test_a_terminal_shows_progress(idle):
    screen, terminal = pty.openpty()
    files = ROOT / "examples/lab-trace.csv", "--cluster", ROOT / "examples/lab-cluster.yaml"
    assert idle.popen("replay", *files, stderr=terminal).wait() == 0
    assert b"100%" in os.read(screen, 10_000)
    os.close(screen)
    os.close(terminal)
