"""Real agents whose jobs, files or clocks are not as they should be."""

import shutil
import sys

from dibs.model import worker_protocol
from dibs.node.keeper.logs.log import BEGUN_ANEW
from tests.live.backends.test_workers import COUNTING, is_a_count
from tests.support.lab import eventually, read_pid
from tests.support.workers import QUICK, join


def test_a_worker_on_which_jobs_fail_to_launch_is_drained_before_it_eats_the_backlog(team):
    worker = join(team, "w", gpus="a100:1")
    job = {"command": ["true"], "cwd": "/not/mounted", "target": "worker", "gpus": 1}
    jobs = team.post("/api/v1/batches", {"jobs": [job] * 10})["job_ids"]
    worker.until("draining")
    assert [team.status(job) for job in jobs] == ["failed"] * 3 + ["pending"] * 7
    assert "cannot enter the working directory /not/mounted" in team.job(jobs[2])["error_message"]
    assert "--snapshot" in team.job(jobs[2])["error_message"]
    assert f"3 jobs in a row could not start; the last was {jobs[2]}" in worker.view["drain_reason"]

    # That may be one mistake of their owner's, so other jobs still run, and those stay safe.
    assert "dibs node resume w" in team.get(f"/api/v1/jobs/{jobs[3]}/why")["remedy"]
    assert team.output(team.submit("echo", "fine", target="worker", gpus=1)) == "fine\n"
    assert "still takes jobs unlike those" in " ".join(team.dibs("node", "list").stdout.split())
    team.restart()
    assert [team.reason(job) for job in jobs[3:]] == ["nodes_closed"] * 7
    worker.until("draining")
    team.post("/api/admin/workers/w/resume")
    team.wait(jobs[5])
    assert [team.status(job) for job in jobs] == ["failed"] * 6 + ["pending"] * 4
    team.post("/api/v1/cancel", {"all": True})
    team.wait(team.submit("true", target="worker"))
    assert (worker.view["status"], worker.view["drain_reason"]) == ("idle", None)

    # One job counts once, however many replicas and retries it has.
    for program, options in (("a", {"nodes": 4}), ("b", {"retries": 4}), ("c", {})):
        assert worker.view["status"] == "idle"
        team.wait(team.submit(f"no-program-{program}", target="worker", cpus="0.1", **options))
    assert team.reason(team.submit("true", target="worker")) == "nodes_closed"


def test_a_fenced_job_that_finished_unseen_does_not_run_again_and_one_that_was_stopped_does(team):
    team.limits(**QUICK)
    worker = join(team, "w")
    finished = team.shell(
        "echo $$ > pid; until [ -e done ]; do sleep 0.1; done", target="worker", fence=True
    )
    stopped = team.shell(COUNTING, target="worker", fence=True)
    read_pid(team.work / "pid")
    read_pid(team.work / "pid1")
    worker.kill()
    team.open_gate("done")
    team.wait(finished, "pending")
    waiting = team.popen("logs", "-f", stopped)
    assert "waits" in waiting.stderr.readline()
    worker.start()
    read_pid(team.work / "pid2")
    team.open_gate()
    assert waiting.wait(30) == 0
    assert team.json("usage")[0]["jobs"] == 2
    outcomes = [[a["outcome"] for a in team.wait(job)["attempts"]] for job in (finished, stopped)]
    assert outcomes == [["completed"], ["lost", "completed"]]


def test_logs_left_from_before_a_restore_reach_no_job_that_gets_their_id(team):
    join(team, "w")
    for target in ("worker", "local"):
        job = team.submit("echo", "new", target=target, after=[team.gated(target)])
        left = team.home / "logs" / f"{job}.1.log"
        left.write_bytes(b"of another job\n")
        assert team.log(job) + team.log(job, tail=1) == b""
        team.open_gate(target)
        assert team.output(job) == "new\n"
        assert left.with_suffix(".log.old").read_bytes() == b"of another job\n"


def test_an_attempt_is_timed_by_the_servers_clock_though_its_workers_is_a_day_ahead(team):
    # Keepers are interpreters of their own, so the end that one notes is moved as it is read.
    ahead = (
        "import time, dibs.node.runner as r; now, read = time.time, r._ended;"
        "time.time = lambda: now() + 86400;"
        "moved = lambda s: s | {k: s[k] + 86400 for k in s if k.endswith('_at')};"
        "r._ended = lambda ref, status, result: read(ref, moved(status), result);"
        "from dibs.cli.main import main; main()"
    )
    worker = join(team, "w", program=[sys.executable, "-c", ahead])
    job = team.wait(team.submit("true", target="worker", nodes=2))
    assert (job["status"], job["duration_seconds"] < 60) == ("completed", True)
    assert "clock is 1d off" in worker.output


def test_trouble_with_files_or_a_huge_launch_strands_no_job(team):
    worker = join(team, "w")
    env = {f"V{n}": "x" * 100_000 for n in range(worker_protocol.LARGEST_MESSAGE // 100_000 + 1)}
    body = {"jobs": [{"command": ["true"], "cwd": "/", "target": "worker", "env": env}]}
    (huge,) = team.post("/api/v1/batches", body)["job_ids"]
    assert "Argument list too long" in team.wait(huge)["error_message"]

    # Root can read any file, so a folder stands in for one that cannot be read.
    swap = f"log=$(echo {worker.home}/workers/*/logs/$DIBS_ATTEMPT_ID.1.log)"
    # The keeper makes a removed log anew, and may get in between the two steps.
    swap += '; until rm "$log" && mkdir "$log"; do :; done; touch "$log/kept"'
    assert "cannot read the rest of this log" in team.output(team.shell(swap, target="worker"))

    job = team.shell(COUNTING, target="worker")
    eventually(lambda: team.log(job))
    worker.kill()
    logs = team.home / "logs"
    away = logs.rename(team.home / "away")
    logs.touch()
    worker.start()
    logs.unlink()
    away.rename(logs)
    size = len(team.log(job))
    eventually(lambda: len(team.log(job)) > size)

    (folder,) = worker.home.glob("workers/*")
    for part in ("logs", "run"):
        # In one step, since the keeper may make its log anew while a folder is being emptied.
        shutil.rmtree((folder / part).rename(folder / "cleared"))
    team.open_gate()
    outcomes = [attempt["outcome"] for attempt in team.wait(job)["attempts"]]
    # The keeper may have begun its log anew, and then says so: what was unsent went with the old.
    count = team.log(job, attempt=1).partition(BEGUN_ANEW)[0]
    assert (outcomes, is_a_count(count)) == (["lost", "completed"], True), count
