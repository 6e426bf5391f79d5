"""An evening's sweep, from the command line."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from zoneinfo import ZoneInfo


def test_a_sweep_is_one_row_and_its_failures_are_retried_and_followed(roomy):
    script = 'echo "$0"; test "$0" != "it\'s, bad" -o -e mended'
    sweep = ("--sweep", "v=a b,it's\\, bad,c", "--", "sh", "-c", script, "{v}")
    reply = roomy.json("submit", "-n", "scan", *sweep)
    group, ids = reply["group_id"], reply["job_ids"]
    ended = roomy.dibs("wait", "scan", code=1).stdout
    assert ended.startswith(f"{group} has ended: 2 of 3 completed, 1 failed\n")
    assert [roomy.log(job) for job in ids] == [b"a b\n", b"it's, bad\n", b"c\n"]
    (row,) = roomy.dibs("list").stdout.splitlines()[1:]
    assert row.split()[:3] == [group, "failed", "scan"]
    assert "completed  a b  " in roomy.dibs("list", "scan").stdout.splitlines()[1]
    assert f"dibs retry {group} --failed" in roomy.dibs("show", "scan").stdout
    assert "is a group" in roomy.dibs("requeue", "scan", code=1).stderr
    refused = roomy.dibs("submit", "--after", "scan", "--", "true", code=1).stderr
    assert f"to follow {group}, which has 1 failed job" in refused

    roomy.open_gate("mended")
    again = roomy.json("retry", "scan", "--failed")
    assert (again["group_id"], again["count"]) == (group, 1)
    assert roomy.dibs("run", "--after", "scan", "--", "echo", "next").stdout == "next\n"
    assert [job["status"] for job in roomy.json("list", "scan")] == ["completed"] * 3
    assert "has no failed jobs" in roomy.dibs("retry", "scan", "--failed", code=1).stderr
    roomy.dibs("delete", "scan")
    assert roomy.get("/api/v1/jobs", group=group)["total"] == 0


def test_cleaning_up_changes_no_sweeps_result_and_a_retry_renames_all_of_it(roomy):
    reply = roomy.json("submit", "--array", "0-2", "--", "test", "{index}", "=", "0")
    group, ids = reply["group_id"], reply["job_ids"]
    roomy.dibs("wait", group, code=1)
    roomy.dibs("delete", ids[1])
    (again,) = roomy.json("retry", group, "-n", "anew", "--at", "+1h")["job_ids"]
    assert f"give notify to {group}" in roomy.dibs("edit", again, "--notify", "none", code=1).stderr
    roomy.dibs("edit", "anew", "--at", "none")
    roomy.dibs("wait", "anew", code=1)
    roomy.dibs("purge", "--status", "failed", "--force")
    ended = roomy.dibs("wait", "anew", code=1).stdout
    assert ended == f"{group} has ended: 1 of 3 completed, 2 failed (2 deleted)\n"
    assert "no failed jobs but deleted" in roomy.dibs("retry", group, "--failed", code=1).stderr


def test_a_sweep_that_is_purged_while_it_is_awaited_has_not_completed(lab):
    group = lab.json("submit", "--array", "0-1", "--at", "+1h", "--", "true")["group_id"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lab.http.get, f"/api/v1/groups/{group}/wait?timeout=30")
        lab.dibs("purge", "--all", "--force")
        assert waiting.result().status_code == 404


def test_the_retry_of_a_job_whose_edit_was_rejected_needs_a_yes(roomy):
    job = roomy.submit("sh", "-c", "until test -e go; do sleep .05; done; false", retries=1, gpus=4)
    other = roomy.gated(gpus=4, priority=50)
    roomy.open_gate("go")
    roomy.wait(other, "running")
    roomy.dibs("edit", job, "--for-approval")
    roomy.dibs("approval", "reject", job)
    assert roomy.json("retry", job)["status"] == "blocked"


def test_a_waiting_array_is_held_approved_explained_and_cancelled_as_one(shared):
    zone = {"TZ": "America/St_Johns"}
    hour = (datetime.now(ZoneInfo(zone["TZ"])).hour + 3) % 24
    options = ("--array", "1-60", "--at", f"{hour}:00", "--for-approval")
    reply = shared.json("submit", *options, "--", "true", env=zone)
    group = reply["group_id"]
    assert f"dibs approval approve {group}" in reply["waiting"]["remedy"]
    assert "60 jobs of" in (said := shared.dibs("approval", "approve", group).stdout)
    assert "each with 0 GPUs, no time limit" in said
    why = shared.dibs("why", group).stdout
    assert (f"{hour:02}:00 N" in why, "That is in " in why) == (True, True)
    shared.dibs("hold", group[:5])
    assert shared.reason(reply["job_ids"][-1]) == "held"
    shared.post(f"/api/v1/groups/{group}/release")
    shared.post(f"/api/v1/groups/{group}/priority", {"priority": 7})
    job = shared.job(reply["job_ids"][-1])
    assert (job["waiting"]["code"], job["effective_priority"]) == ("not_before", 7)
    late = shared.dibs("wait", group, "--timeout", "0.01", "--format", "json", code=1)
    assert json.loads(late.stdout)[0]["counts"]["pending"] == 60
    assert shared.dibs("cancel", group).stdout == f"60 jobs of {group} are cancelled.\n"


def test_a_slip_in_the_options_queues_nothing(shared):
    before = shared.get("/api/v1/jobs")["total"]
    for words, complaint in [
        (("submit", "--sweep", "lr=1,", "2"), "no space after one"),
        (("submit", "--after", ""), "it is empty"),
        (("run", "--array", "0-3"), "give --array to `dibs submit`"),
    ]:
        assert complaint in shared.dibs(*words, "--", "echo", "{lr}", code=2).stderr
    assert shared.json("submit", "--dry-run", "--array", "0-3", "--", "true")["count"] == 4
    batch = {"jobs": [{"command": ["true"], "array": "0-1"}]}
    assert "of its own" in shared.post("/api/v1/batches", batch, expect=400)["detail"]
    assert shared.get("/api/v1/jobs")["total"] == before


def test_a_colleague_sees_a_sweeps_progress_but_not_its_values(team):
    ada, bob = team.add_user("ada"), team.add_user("bob")
    team.limits(default_unix_user="nobody")
    first = ada.submit("secret-program", "{k}", sweep={"k": ["secret-value"]}, at="+1h")
    (entry,) = bob.get("/api/v1/jobs-and-groups")["entries"]
    assert (entry["group"]["counts"]["pending"], "secret" in str(entry)) == (1, False)
    follower = bob.submit("true", after=[f"g{first}"])
    assert bob.reason(follower) == "dependency"
    team.limits(job_visibility="own")
    bob.post("/api/v1/jobs", {"command": ["true"], "after": [first]}, expect=404)
