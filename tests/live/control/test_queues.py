"""Queues on a real server, with real evictions."""

import json
import sys

import pytest

from tests.support.lab import ROOT, eventually, is_alive, read_pid

TEAMS = ROOT / "examples" / "two-teams.yaml"
GPU = "nvidia.com/gpu"

# On SIGTERM it notes that, and exits 0 once the file `exit.ID` is there.
SLOW_TO_STOP = """
trap 'touch "told.$DIBS_JOB_ID"; until [ -e "exit.$DIBS_JOB_ID" ]; do sleep 0.1; done; exit 0' TERM
echo $$ > "pid.$DIBS_JOB_ID"; until [ -e gate ]; do sleep 0.1; done
"""


@pytest.fixture
def teams(roomy):
    roomy.dibs("queue", "apply", "-f", TEAMS)
    return roomy


def borrow_everything(lab, **options):
    jobs = [lab.shell(SLOW_TO_STOP, gpus=1, queue="vision", **options) for _ in range(4)]
    return jobs, [read_pid(lab.work / f"pid.{job_id}") for job_id in jobs]


def outcomes(lab, job_id):
    return [attempt["outcome"] for attempt in lab.wait(job_id)["attempts"]]


def queues(lab):
    return {queue["name"]: queue for queue in lab.json("queue", "list")}


def test_a_borrower_checkpoints_gives_back_just_enough_and_resumes(teams):
    train = (sys.executable, ROOT / "examples" / "train.py", "--checkpoints", "saved")
    borrowers = [teams.submit(*train, "--steps", 700, gpus=1, queue="vision") for _ in range(4)]
    eventually(lambda: all(b"step 20" in teams.log(job_id) for job_id in borrowers))
    owner = teams.submit("true", gpus=2, queue="speech")
    assert [outcomes(teams, job) for job in (owner, *borrowers)] == [
        *[["completed"]] * 3,
        *[["evicted", "completed"]] * 2,
    ]
    for victim in borrowers[2:]:
        step = teams.log(victim, attempt=1).split()[-1].decode()
        assert teams.output(victim).startswith(f"attempt 2 resumes after step {step}\n")
        assert teams.job(victim)["attempts"][0]["ended_at"] <= teams.job(owner)["started_at"]
    story = teams.dibs("show", borrowers[3]).stdout
    assert f"evicted for job {owner}" in story
    assert (
        "queue speech took back what it deserves; vision used 4 nvidia.com/gpu and deserves 2"
        in story
    )


@pytest.mark.parametrize("gone_meanwhile", [0, 1, 2])
def test_an_eviction_carries_on_across_a_kill_of_the_server(teams, gone_meanwhile):
    jobs, pids = borrow_everything(teams)
    owner = teams.gated("owner", gpus=2, queue="speech")
    rival = teams.gated("owner", gpus=1, queue="speech", priority=50)
    eventually(lambda: all((teams.work / f"told.{job_id}").exists() for job_id in jobs[2:]))
    assert teams.reason(owner) == "making_room"
    teams.kill()
    for job_id, pid in list(zip(jobs, pids, strict=True))[2 : 2 + gone_meanwhile]:
        teams.open_gate(f"exit.{job_id}")
        eventually(lambda pid=pid: not is_alive(pid))
    teams.start()
    for job_id in jobs[2:]:
        teams.open_gate(f"exit.{job_id}")
    assert teams.wait(owner, "running")["allocated_gpus"] == [2, 3]
    assert [teams.status(j) for j in (*jobs, rival)] == ["running"] * 2 + ["pending"] * 3
    teams.open_gate("owner")
    teams.open_gate()
    assert [outcomes(teams, j) for j in jobs] == [["completed"]] * 2 + [
        ["evicted", "completed"]
    ] * 2


def test_evictions_use_up_no_attempts_and_the_victim_keeps_its_place(teams):
    teams.limits(max_attempts=1)
    victim = teams.shell("echo $$ > pid.$DIBS_ATTEMPT; sleep 999", gpus=4, queue="vision")
    later = teams.gated(gpus=4, queue="vision")
    for attempt in (1, 2, 3):
        read_pid(teams.work / f"pid.{attempt}")
        teams.wait(teams.submit("true", gpus=1, queue="speech"))
    read_pid(teams.work / "pid.4")
    assert (teams.status(victim), teams.job(later)["attempts"]) == ("running", [])


def test_a_cancel_or_the_time_limit_during_an_eviction_decides_the_outcome(teams):
    teams.dibs("queue", "create", "guest", "--deserved", f"{GPU}=0")
    victim = teams.shell(SLOW_TO_STOP, gpus=2, queue="guest", grace="1h")
    timed = teams.shell(SLOW_TO_STOP, gpus=2, queue="guest", grace=6, time_limit=5)
    for job_id in (victim, timed):
        read_pid(teams.work / f"pid.{job_id}")
    for name in ("speech", "vision"):
        teams.gated(gpus=2, queue=name)
    teams.cancel(victim)
    teams.open_gate(f"exit.{victim}")
    assert [outcomes(teams, job_id) for job_id in (victim, timed)] == [["cancelled"], ["timed_out"]]
    assert "evicted" in [event["kind"] for event in teams.job(timed)["events"]]


def test_dry_runs_and_no_wait_evict_nobody_and_a_change_of_quotas_does_at_once(roomy):
    roomy.dibs("queue", "create", "vision", "--deserved", f"{GPU}=4")
    roomy.dibs("queue", "create", "speech")
    jobs, _ = borrow_everything(roomy)
    waiting = roomy.gated(gpus=1, queue="speech")
    assert "would borrow, and cannot reclaim" in roomy.dibs("why", waiting).stdout
    assert roomy.json("plan", "--live")["evict"] == []

    plan = roomy.json("queue", "apply", "-f", TEAMS, "--dry-run")["plan"]
    assert [(e["job"], e["for"]) for e in plan["evict"]] == [(jobs[3], waiting)]
    assert f"{jobs[3]}  evict" in roomy.dibs("queue", "apply", "-f", TEAMS, "--dry-run").stdout
    assert not any(roomy.job(job_id)["stopping"] for job_id in jobs)

    roomy.dibs("queue", "apply", "-f", "-", input=TEAMS.read_text())
    flags = ("-g1", "-q", "speech", "--", "true")
    assert f"{jobs[2]} would have to be evicted" in roomy.dibs("submit", "--dry-run", *flags).stdout
    roomy.dibs("submit", "--no-wait", *flags, code=1)
    assert [roomy.job(job_id)["stopping"] for job_id in jobs] == [False, False, False, True]


def test_the_list_the_dump_and_the_manifest_describe_the_live_state(teams):
    borrow_everything(teams)
    waiting = teams.gated(gpus=1, queue="vision")
    vision = queues(teams)["vision"]
    assert (vision["parent"], vision["state"], vision["spec"]["deserved"]) == (
        "root",
        "Open",
        {GPU: "2"},
    )
    assert [vision[key][GPU] for key in ("allocated", "deserved", "ceiling")] == [4, 2, 4]
    assert vision["share"] == 2
    row = teams.dibs("queue", "list", env={"COLUMNS": 80}).stdout.splitlines()[-1]
    assert row.split()[1:] == ["vision", "4+1", "gpu", "4", "2", "2", "████▒▒▒▒"]
    assert "nvidia.com/a100" in teams.dibs("queue", "get", "vision").stdout

    dump = teams.dibs("plan", "--live", "--dump").stdout
    replayed = teams.json("plan", "-", input=dump)
    assert [job["job"] for job in replayed["waiting"]] == [waiting]
    assert replayed["queues"] == teams.json("plan", "--live")["queues"]

    manifest = teams.dibs("queue", "get", "vision", "--format", "yaml").stdout
    assert "unchanged" in teams.dibs("queue", "apply", "-f", "-", input=manifest).stdout


def test_closing_drains_a_subtree_and_only_an_idle_leaf_can_be_deleted(roomy):
    roomy.dibs("queue", "create", "dept")
    roomy.dibs("queue", "create", "team", "--parent", "dept")
    assert "exists" in roomy.dibs("queue", "create", "team", code=1).stderr
    assert "only leaves" in roomy.dibs("submit", "-q", "dept", "--", "true", code=1).stderr
    _, waiting = (roomy.gated(gpus=4, queue="team") for _ in range(2))
    assert "Closing, with 2 jobs left" in roomy.dibs("queue", "close", "dept").stdout
    for args, cause in [
        (("submit", "-q", "team", "--", "true"), "'dept' is closed"),
        (("queue", "open", "team"), "while 'dept' is closed"),
        (("queue", "delete", "team"), "unfinished jobs"),
        (("queue", "delete", "dept"), "parent of team"),
        (("queue", "close", "root"), "cannot be closed"),
        (("queue", "get", "teem"), "did you mean 'team'"),
    ]:
        assert cause in roomy.dibs(*args, code=1).stderr
    roomy.kill()
    roomy.start().open_gate()
    assert roomy.wait(waiting)["status"] == "completed"
    assert [queues(roomy)[name]["state"] for name in ("dept", "team")] == ["Closed"] * 2
    roomy.dibs("queue", "open", "dept")
    assert queues(roomy)["team"]["state"] == "Open"
    roomy.dibs("queue", "delete", "team")
    assert roomy.job(waiting)["queue"] == "team"


def test_a_queues_time_limits_capability_and_affinity_apply_at_submission(idle):
    lab = idle.start("--labels", "volcano.sh/nodegroup-name=fast")
    flags = (
        "--default-time-limit",
        "1h",
        "--max-time-limit",
        "2h",
        "--capability",
        "nvidia.com/a100=2",
    )
    lab.dibs("queue", "create", "dept", *flags)
    for name in ("fast", "slow"):
        rule = {"nodeGroupAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [name]}}
        spec = {"parent": "dept", "affinity": rule}
        manifest = json.dumps({"kind": "Queue", "metadata": {"name": name}, "spec": spec})
        lab.post("/api/v1/queues", {"manifest": manifest})
    job = lab.wait(lab.submit("true", queue="fast", gpus=2))
    assert (job["status"], job["time_limit"]) == ("completed", 3600)
    for options, cause in [
        ({"queue": "fast", "time_limit": "3h"}, "max_time_limit of queue 'fast', 2h"),
        ({"queue": "fast", "gpus": 3}, "the capability of queue dept is 2"),
        ({"queue": "slow"}, "node-group affinity"),
    ]:
        assert (
            cause
            in lab.post("/api/v1/jobs", {"command": ["true"], **options}, expect=400)["detail"]
        )


def test_preemption_waits_out_the_shield_even_without_polling(roomy):
    roomy.limits(preemption=True, min_runtime_seconds=2, polling_enabled=False)
    low = roomy.shell("echo $$ > pid; sleep 600", gpus=4, priority=1)
    read_pid(roomy.work / "pid")
    roomy.wait(roomy.submit("true", gpus=1))
    first = roomy.job(low)["attempts"][0]
    assert (first["outcome"], "its priority of 30 is above 1" in first["detail"]) == (
        "evicted",
        True,
    )


def test_a_starving_job_keeps_the_machine_and_a_short_job_backfills(roomy):
    roomy.limits(starvation_threshold_minutes=0.001)
    roomy.gated(gpus=1, time_limit="1h")
    big = roomy.submit("true", gpus=4, priority=20)
    eventually(lambda: roomy.job(big)["rank"] == 30)
    endless = roomy.submit("true", gpus=1)
    said = roomy.dibs("why", endless).stdout
    assert (f"reserved for job {big}" in said, "at most 59m would let it backfill" in said) == (
        True,
        True,
    )
    assert roomy.wait(roomy.submit("true", gpus=1, time_limit="30m"))["status"] == "completed"
    assert roomy.status(endless) == "pending"


def test_the_forecast_says_when_and_by_what_or_that_it_does_not_know(roomy):
    first = roomy.gated("first", gpus=4, time_limit="35m")
    second, third = (roomy.shell("sleep 999", gpus=4) for _ in range(2))
    said = roomy.dibs("why", second).stdout
    assert "It should start in about 3" in said
    assert f"when {first} reaches its time limit." in said
    assert "is not known" in roomy.dibs("why", third).stdout
    waits = [
        roomy.get(f"/api/queue/position/{j}")["estimated_wait_seconds"] for j in (second, third)
    ]
    assert waits == [pytest.approx(2100, abs=120), None]
    assert "in about 3" in roomy.dibs("list").stdout

    roomy.dibs("cancel", "--all")
    script = "until [ -e $0 ]; do sleep 0.1; done; sleep 0.1"
    roomy.wait(roomy.submit("sh", "-c", script, ".", gpus=4))
    roomy.sql("UPDATE attempts SET started_at = ended_at - 7200")
    roomy.submit("sh", "-c", script, "never", gpus=4)
    why = roomy.json("why", roomy.submit("true", gpus=1))
    assert (why["forecast_basis"], why["estimated_wait_seconds"]) == (
        "history",
        pytest.approx(7200, abs=120),
    )


@pytest.mark.sqlite_only
def test_a_waiting_sweep_has_a_forecast_and_a_job_far_behind_it_is_told_why_not(roomy):
    roomy.gated(gpus=4, time_limit="35m")
    roomy.submit("true", gpus=4, time_limit="1h", array="1-2")
    eventually(lambda: "; the next in about 3" in roomy.dibs("list").stdout, "the sweep's forecast")

    roomy.submit("true", gpus=4, time_limit="1h", array="3-2000")
    last = roomy.submit("true", gpus=4)
    why_not = "When it will start is not known: only the first 2,000 are forecast."
    assert roomy.job(last)["no_forecast"] == why_not
    assert why_not in roomy.dibs("why", last).stdout


def test_a_plan_needs_no_server(idle):
    shown = idle.dibs("plan", ROOT / "examples" / "two-teams.scenario.yaml").stdout
    assert "segment     evict  for transcribe" in shown
    assert "cannot read" in idle.dibs("plan", "absent.yaml", code=1).stderr
    assert not idle.home.exists()
