"""Cloud jobs, against a stand-in for Replicate."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fakes.replicate import TOKEN, the_prediction
from tests.support.lab import eventually
from tests.support.programs.predictor import CLOUD_CONFIG, PHOTOS

HOUR_OF_H100 = 5.49
WEBHOOK = "/api/cloud/webhook/replicate"


def watched(lab, job):
    return eventually(lambda: lab.job(job)["attempts"][-1]["prediction_id"], "it to be recorded")


def test_a_config_is_sent_run_followed_and_billed(cloudy, replicate):
    hf = {"HF_TOKEN": "hf_the_users_own"}
    flags = ("--target", "cloud", "--hardware-profile", "l40s-x2", "--time-limit", "90m")
    run = cloudy.add_user("ada").popen("run", "train", *flags, env=hf)
    prediction = the_prediction(replicate)
    inputs = prediction["input"]
    assert prediction["version"] == "simpletuner/advanced-trainer-l40s-x2:newest"
    assert (prediction["deadline"], inputs["hf_token"]) == ("5400s", hf["HF_TOKEN"])
    assert (inputs["hub_model_id"], json.loads(inputs["config_json"])["num_processes"]) == (
        "lab/model",
        2,
    )
    assert json.loads(inputs["dataloader_json"]) == [PHOTOS]

    (job,) = [each["job_id"] for each in cloudy.json("list")]
    replicate.advance(prediction, "queued-in-a-new-way", logs="step 1\ntoken hf_the_us")
    eventually(lambda: b"step 1" in cloudy.log(job))
    replicate.finish(prediction, "ers_own\ndone\n", 100)
    out, _ = run.communicate(timeout=60)
    assert run.returncode == 0
    assert out.endswith(f"step 1\ntoken {'*' * 16}\ndone\n")
    shown = cloudy.get(f"/api/cloud/jobs/{job}")["job"]
    assert shown["cost_usd"] == pytest.approx(200 * 0.000972222, abs=1e-6)
    assert shown["estimated_cost"] == pytest.approx(2 * 5400 * 0.000972222)
    facts = [shown[key] for key in ("job_type", "provider", "hardware_type", "output_url")]
    assert facts == ["cloud", "replicate", "l40s-x2", "https://huggingface.co/lab/model"]
    assert "$0.19" in cloudy.dibs("show", job).stdout
    assert cloudy.json("usage")[0]["usd"] == shown["cost_usd"]
    assert cloudy.get("/api/cloud/jobs", job_type="cloud")["total"] == 1
    assert cloudy.get("/api/cloud/jobs", provider="local")["total"] == 0


def test_the_6_2_3_example(cloudy, replicate):
    caps = {"max_concurrent": 6, "user_max_concurrent": 2, "team_max_concurrent": 3}
    cloudy.post("/api/queue/concurrency", caps | {"enable_fair_share": True})
    ada, bob, eve = (
        cloudy.add_user(n, team=t) for n, t in (("ada", "t"), ("bob", "t"), ("eve", None))
    )
    replies = [person.in_cloud() for person in (ada, ada, bob, bob, eve, eve, eve)]
    assert [r["waiting"] and r["waiting"]["code"] for r in replies] == [
        *(None, None, None, "team_cloud_limit"),
        *(None, None, "user_cloud_limit"),
    ]
    assert [p.get("/api/queue/me")["running_count"] for p in (ada, bob, eve)] == [2, 1, 2]
    stats = cloudy.get("/api/queue/stats")
    assert (stats["running"], stats["queue_depth"], stats["local"]["running_jobs"]) == (5, 2, 0)
    eventually(lambda: len(replicate.live()) == 5)
    cloudy.post("/api/queue/concurrency", {"enable_fair_share": False})
    assert cloudy.status(replies[3]["job_id"]) == "running"
    assert cloudy.reason(replies[6]["job_id"]) == "cloud_limit"


@pytest.mark.parametrize("action", ["block", "approve"])
def test_fifty_racing_submissions_against_room_for_three_admit_exactly_three(
    cloudy, replicate, action
):
    people = [cloudy.add_user(f"u{n}", team="vision") for n in range(5)]
    cloudy.dibs(
        "budget", "set", "--team", "vision", "--usd", round(3 * HOUR_OF_H100, 2), "--action", action
    )
    with ThreadPoolExecutor(50) as pool:
        replies = list(pool.map(lambda n: people[n % 5].in_cloud(), range(50)))
    turned_away = "rejected" if action == "block" else "blocked"
    assert sum(reply["status"] in ("running", "queued") for reply in replies) == 3
    assert sum(reply["status"] == turned_away for reply in replies) == 47
    eventually(replicate.live)
    assert {p["deadline"] for p in replicate.live()} == {"3600s"}
    (budget,) = people[0].json("budget", "list")
    assert (budget["reserved"], budget["left"]) == (16.47, 0)


FAULTS = {
    "timeout": {"answer": "hold"},
    "429": {"answer": 429},
    "500": {"answer": 500},
    "503": {"answer": 503},
    "dropped": {"answer": "drop"},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_every_step_makes_one_prediction_and_still_cancels_it(cloudy, replicate, fault):
    cloudy.restart("--cloud-timeout", "1s")
    steps = ["account", "versions", "poll", "cancel"]
    steps += [] if fault == "429" else ["list"]
    faults = [replicate.inject(step, **FAULTS[fault]) for step in steps]
    faults.append(replicate.inject("create", **FAULTS[fault], done=fault != "429"))
    job = cloudy.in_cloud()["job_id"]
    assert watched(cloudy, job) == the_prediction(replicate)["id"]
    replicate.advance(the_prediction(replicate), logs="working\n")
    eventually(lambda: b"working" in cloudy.log(job))
    cloudy.cancel(job)
    assert cloudy.wait(job)["status"] == "cancelled"
    assert all(each.reached.is_set() for each in faults)
    assert (len(replicate.predictions), replicate.live()) == (1, [])
    assert replicate.count("create") == (2 if fault == "429" else 1)


def test_a_429_is_waited_out_for_as_long_as_it_asks(cloudy, replicate):
    replicate.inject("create", 429, headers={"retry-after": 2})
    watched(cloudy, cloudy.in_cloud()["job_id"])
    first, second = (at for step, at in replicate.calls if step == "create")
    assert second - first >= 2


@pytest.mark.parametrize("step", ["account", "versions", "create", "list", "poll", "cancel"])
def test_a_server_that_is_killed_at_any_step_carries_on_with_one_prediction(
    cloudy, replicate, step
):
    if step == "list":
        replicate.inject("create", 502, done=True)
    held = replicate.inject(step, "hold", done=step != "cancel")
    job = cloudy.in_cloud()["job_id"]
    if step == "cancel":
        watched(cloudy, job)
        cloudy.cancel(job)
    assert held.reached.wait(40)
    cloudy.restart()
    if step != "cancel":
        replicate.advance(the_prediction(replicate), "succeeded", "all of it\n", 10)
    ended = cloudy.wait(job)
    assert ended["status"] == ("cancelled" if step == "cancel" else "completed")
    assert (replicate.count("create"), replicate.live(), len(ended["attempts"])) == (1, [], 1)
    assert cloudy.log(job).count(b"all of it") == (step != "cancel")


def test_output_is_whole_and_once_across_a_kill_and_an_end_while_the_server_is_down(
    cloudy, replicate
):
    job = cloudy.in_cloud()["job_id"]
    replicate.advance(prediction := the_prediction(replicate), logs="één\n")
    eventually(lambda: "één".encode() in cloudy.log(job))
    cloudy.kill()
    replicate.advance(prediction, "failed", "two\n", 60, error=f"CUDA out of memory, {TOKEN}")
    ended = cloudy.restart().wait(job)
    assert ended["error_message"] == "the prediction failed: CUDA out of memory, ***"
    assert ended["error_line"] == ended["error_message"]
    assert cloudy.log(job).decode().endswith("Replicate\néén\ntwo\n")
    assert ended["cost_usd"] == 0.0915


@pytest.mark.parametrize("kill", [False, True])
@pytest.mark.parametrize("step", ["versions", "create"])
def test_a_cancel_during_creation_cancels_it(cloudy, replicate, step, kill):
    held = replicate.inject(step, "hold", done=True)
    job = cloudy.in_cloud()["job_id"]
    assert held.reached.wait(40)
    cloudy.cancel(job)
    if kill:
        cloudy.restart()
    held.released.set()
    assert cloudy.wait(job)["status"] == "cancelled"
    assert (len(replicate.predictions), replicate.live()) == (step == "create", [])


def test_it_is_adopted_from_behind_other_predictions_of_the_same_config(cloudy, replicate):
    cloudy.limits(user_max_concurrent=5)
    held = replicate.inject("create", "hold", done=True)
    job = cloudy.in_cloud()["job_id"]
    own = the_prediction(replicate)["id"]
    for _ in range(4):
        watched(cloudy, cloudy.in_cloud()["job_id"])
    cloudy.restart()
    held.released.set()
    assert watched(cloudy, job) == own


def test_an_unknown_outcome_is_never_sent_again_and_a_latecomer_is_cancelled(cloudy, replicate):
    late = replicate.inject("create", "hold")
    cloudy.budget(user=cloudy.json("whoami")["name"], usd=100)
    job = cloudy.in_cloud(retries=3)["job_id"]
    assert late.reached.wait(40)
    ended = cloudy.restart().wait(job)
    assert (ended["status"], "outcome is unknown" in ended["error_message"]) == ("failed", True)
    cloudy.call("DELETE", f"/api/v1/jobs/{job}")
    assert cloudy.json("budget", "list")[0]["reserved"] == HOUR_OF_H100
    cloudy.kill()
    late.released.set()
    replicate.advance(the_prediction(replicate), seconds=100)
    cloudy.restart()
    eventually(lambda: cloudy.json("usage")[0]["usd"] == 0.1525)
    assert (the_prediction(replicate)["status"], replicate.count("create")) == ("canceled", 1)


def test_each_end_at_replicate_is_told_apart(cloudy, replicate):
    cloudy.limits(user_max_concurrent=5)
    jobs = [cloudy.in_cloud(time_limit="10m")["job_id"] for _ in range(4)]
    made = [replicate.predictions[watched(cloudy, job)] for job in jobs]
    replicate.advance(made[0], "canceled", seconds=600)
    replicate.advance(made[1], "canceled", seconds=5)
    replicate.advance(made[2], "aborted")
    del replicate.predictions[made[3]["id"]]
    cloudy.cancel(jobs[3])
    expected = [
        ("failed", "reached its time limit of 10m", 0.915),
        ("cancelled", "cancelled on Replicate", 0.007625),
        ("failed", "aborted", 0),
        ("cancelled", "cancelled by", pytest.approx(0, abs=0.1)),
    ]
    for job, (status, cause, cost) in zip(map(cloudy.wait, jobs), expected, strict=True):
        assert (job["status"], cause in job["error_message"], job["cost_usd"]) == (
            status,
            True,
            cost,
        )


def test_a_spell_of_404s_or_a_wrong_token_shows_on_the_job_and_starts_no_second(cloudy, replicate):
    misses = [replicate.inject("poll", 404) for _ in range(6)]
    job = cloudy.in_cloud(retries=1)["job_id"]
    eventually(lambda: "does not know it" in str(cloudy.job(job)["unwatched"]))
    assert misses[-1].reached.wait(40)
    eventually(lambda: not cloudy.job(job)["unwatched"])
    cloudy.restart(env={"REPLICATE_API_TOKEN": "r8_wrong"})
    eventually(lambda: "401" in str(cloudy.job(job)["unwatched"]))
    assert "may run on" in cloudy.dibs("cancel", job).stderr
    assert cloudy.restart().wait(job)["status"] == "cancelled"
    assert (replicate.count("create"), replicate.live()) == (1, [])


def test_only_a_job_that_is_out_of_sight_can_be_requeued_and_only_by_force(cloudy, replicate):
    job = cloudy.in_cloud()["job_id"]
    eventually(replicate.live)
    assert "each run is paid for" in cloudy.dibs("requeue", job, "--force", code=1).stderr
    cloudy.restart(env={"REPLICATE_API_TOKEN": "r8_wrong"})
    eventually(lambda: "401" in str(cloudy.job(job)["unwatched"]))
    cloudy.cancel(job)
    assert "is cancelled" in cloudy.dibs("requeue", job, "--force").stdout
    assert (cloudy.job(job)["cost_usd"] > 0, replicate.count("create")) == (True, 1)


def test_one_that_stays_missing_is_billed_for_its_time_and_not_retried(cloudy, replicate):
    job = cloudy.in_cloud(retries=1)["job_id"]
    del replicate.predictions[watched(cloudy, job)]
    ended = cloudy.restart("--cloud-timeout", "0.2s").wait(job)
    assert ("no longer knows" in ended["error_message"], len(ended["attempts"])) == (True, 1)
    assert ended["cost_usd"] >= 6 * 0.001525


def test_dibs_itself_cancels_a_prediction_that_outlives_its_deadline(cloudy, replicate):
    job = cloudy.wait(cloudy.in_cloud(time_limit=5)["job_id"])
    assert (job["attempts"][0]["outcome"], replicate.live()) == ("timed_out", [])


def test_a_refusal_fails_the_job_with_the_cause_and_no_secret(cloudy, replicate, hooks):
    replicate.inject("create", 402, detail="Insufficient credit for hf_secret")
    job = cloudy.wait(cloudy.in_cloud(env={"HF_TOKEN": "hf_secret"})["job_id"])
    assert "402: Insufficient credit for ***" in job["error_message"]
    cloudy.restart(env={"REPLICATE_API_TOKEN": "r8_wrong"})
    job = cloudy.wait(cloudy.in_cloud()["job_id"])
    assert "check REPLICATE_API_TOKEN" in job["error_message"]
    everything = [cloudy.get(p) for p in ("/api/v1/jobs", "/api/v1/audit", "/api/v1/server")]
    everything += [
        cloudy.log(job["job_id"]),
        cloudy.server_output,
        cloudy.dibs("server", "unit").stdout,
    ]
    assert not [s for s in ("r8_wrong", TOKEN, "hf_secret") if s in str(everything)]
    assert "REPLICATE_API_TOKEN" not in cloudy.environment_of()
    assert replicate.predictions == {}

    cloudy.restart()
    cloudy.in_cloud(notify=hooks.url("cloud"))
    replicate.advance(the_prediction(replicate), "failed", "out of memory\n", 100, error="OOM")
    assert hooks.one("cloud")["message"].endswith("\nout of memory")


def test_what_would_fail_after_it_was_paid_for_is_refused(cloudy, replicate):
    local = json.dumps([{"id": "photos", "type": "local", "instance_data_dir": str(cloudy.work)}])
    cloudy.write_config("local", CLOUD_CONFIG | {"data_backend_config": "d.json"}, d_json=local)
    refused = cloudy.dibs("submit", "local", "--target", "cloud", code=None)
    assert (refused.returncode != 0, "aws, huggingface and webshart" in refused.stderr) == (
        True,
        True,
    )
    for config, options, cause in [
        ("train", {"hardware_profile": "h100-x3"}, "no hardware profile"),
        ("train", {"gpus": 2}, "hardware_profile chooses"),
        ("train", {"time_limit": 2}, "at least 5s"),
        (None, {"command": ["true"]}, "not commands"),
    ]:
        assert cause in cloudy.in_cloud(config, **options)["error"]
    assert (cloudy.get("/api/v1/jobs")["total"], replicate.calls) == (0, [])


def test_a_default_time_limit_is_said_at_submission_and_sent(cloudy, replicate):
    for flags in (["--dry-run"], []):
        said = cloudy.dibs("submit", "train", "--target", "cloud", *flags).stderr
        assert "default time limit of 1h, and so costs at most $5.49" in said
        assert "has run for 30 minutes" in said
    assert the_prediction(replicate)["deadline"] == "3600s"
    assert cloudy.in_cloud(time_limit="30m")["warnings"] == []


def test_a_lycoris_config_arrives_or_nothing_is_paid_for(cloudy, replicate):
    lycoris = {"algo": "lokr", "multiplier": 1, "linear_dim": 8, "linear_alpha": 1}
    config = CLOUD_CONFIG | {"lora_type": "lycoris", "lycoris_config": "l.json"}
    cloudy.write_config("lokr", config, l_json=json.dumps(lycoris))
    cloudy.in_cloud("lokr")
    prediction = the_prediction(replicate)
    assert (json.loads(prediction["input"]["lycoris_config"]), prediction["error"]) == (
        lycoris,
        None,
    )
    del replicate.inputs["lycoris_config"]
    job = cloudy.wait(cloudy.in_cloud("lokr")["job_id"])
    assert ("takes no lycoris_config" in job["error_message"], replicate.count("create")) == (
        True,
        1,
    )


def test_without_its_token_a_server_keeps_cloud_jobs_and_reads_it_from_its_home(cloudy, replicate):
    cloudy.limits(user_max_concurrent=1)
    running, waiting = (cloudy.in_cloud()["job_id"] for _ in range(2))
    watched(cloudy, running)
    cloudy.restart(env={"REPLICATE_API_TOKEN": None})
    cloudy.limits(user_max_concurrent=2)
    assert "may be running unwatched" in cloudy.server_output
    assert "UNWATCHED" in cloudy.dibs("list").stdout
    assert running in cloudy.dibs("status").stdout
    assert (cloudy.reason(waiting), cloudy.in_cloud()["success"]) == ("no_provider", False)
    (cloudy.home / "cloud.env").write_text(f"REPLICATE_API_TOKEN={TOKEN}\n")
    watched(cloudy.restart(env={"REPLICATE_API_TOKEN": None}), waiting)


def test_a_webhook_must_be_signed_and_fresh_and_is_never_believed(cloudy, replicate):
    cloudy.add_user("ada")
    cloudy.restart("--public-url", "https://lab.example/dibs")
    job, sender = cloudy.in_cloud()["job_id"], cloudy.holding(None).http
    assert the_prediction(replicate)["webhook"] == f"https://lab.example/dibs{WEBHOOK}"
    body = json.dumps({"id": watched(cloudy, job), "status": "succeeded"}).encode()
    for headers, status in [
        ({}, 401),
        (replicate.signed(body, key=b"another"), 401),
        (replicate.signed(body + b" "), 401),
        (replicate.signed(body, age=310), 401),
        (replicate.signed(body, age=-310), 401),
        (replicate.signed(body, age=200), 200),
        (replicate.signed(body), 200),
    ]:
        assert sender.post(WEBHOOK, content=body, headers=headers).status_code == status
    polls = replicate.count("poll")
    eventually(lambda: replicate.count("poll") > polls + 1)
    assert (cloudy.status(job), replicate.count("secret")) == ("running", 1)
