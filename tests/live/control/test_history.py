"""`wait --all`, and what commands and programs see of deleted jobs and of other people's."""

import pytest

from dibs import Client, JobFailed


def test_wait_all_counts_a_failure_that_came_before_it_once_even_if_purged(shared):
    lab = shared
    lab.dibs("wait", "--all", code=None)
    bad = lab.wait(lab.submit("false"))["job_id"]
    lab.post("/api/v1/purge", {})
    assert f"{bad} ended as failed" in lab.dibs("wait", "--all", code=1).stdout
    lab.submit("true")
    lab.dibs("wait", "--all")


def test_wait_all_follows_a_retry_that_is_made_while_it_waits(shared):
    lab = shared
    lab.dibs("wait", "--all", code=None)
    bad = lab.wait(lab.shell("test -e mended"))["job_id"]
    lab.gated("slow")
    waiting = lab.popen("wait", "--all")
    assert waiting.stdout.readline() == f"{bad} failed: exit code 1\n"
    lab.open_gate("mended")
    again = lab.post(f"/api/v1/jobs/{bad}/retry")["job_id"]
    lab.open_gate("slow")
    assert f"{again} completed" in waiting.communicate()[0]
    assert waiting.returncode == 0


def test_wait_all_reports_once_the_failure_of_a_retry_that_it_followed(shared):
    lab = shared
    lab.dibs("wait", "--all", code=None)
    bad = lab.wait(lab.submit("false"))["job_id"]
    lab.gated("slower")
    waiting = lab.popen("wait", "--all")
    assert waiting.stdout.readline() == f"{bad} failed: exit code 1\n"
    again = lab.post(f"/api/v1/jobs/{bad}/retry")["job_id"]
    lab.open_gate("slower")
    assert f"{again} failed" in waiting.communicate()[0]
    assert waiting.returncode == 1
    lab.dibs("wait", "--all")


def test_waiting_for_a_deleted_job_or_sweep_gives_its_result(shared, monkeypatch):
    lab = shared
    monkeypatch.setenv("DIBS_HOME", str(lab.home))
    client = Client()
    good, bad = client.submit(["true"], name="good"), client.submit(["false"])
    scan = client.sweep(["test", "{index}", "=", "0"], array="0-1", name="mixed").wait()
    lab.wait(good.id), lab.wait(bad.id)
    lab.post("/api/v1/purge", {})
    lab.dibs("wait", "good")
    assert "1 of 2 completed, 1 failed (2 deleted)" in lab.dibs("wait", "mixed", code=1).stdout
    good.wait(check=True)
    for failure in (bad, scan):
        with pytest.raises(JobFailed, match="failed"):
            failure.wait(check=True)


@pytest.mark.parametrize("route", ["/api/v1/jobs", "/api/queue/submit"])
def test_a_sweeps_idempotency_key_outlives_its_jobs(shared, route):
    def send():
        body = {"command": ["true"], "cwd": "/", "array": "0-1"}
        return shared.post(route, body, headers={"Idempotency-Key": route})

    ids = send()["job_ids"]
    for job in ids:
        shared.wait(job)
    for job in ids:
        shared.call("DELETE", f"/api/v1/jobs/{job}")
        again = send()
        assert (again["job_ids"], again["status"]) == (ids, "completed")
        assert "has been deleted" in again["warnings"][-1]


@pytest.mark.parametrize("kind", ["jobs", "groups"])
def test_a_repeated_retry_gets_the_same_jobs_by_name_and_after_a_purge(team, kind):
    ada = team.add_user("ada")
    body = {"command": ["false"], "cwd": "/", "name": "train"}
    made = ada.post("/api/v1/jobs", body | {"array": "0-1"} if kind == "groups" else body)
    its_id = made["group_id"] or made["job_id"]

    def retry(who, reference, key, **expected):
        ada.dibs("wait", "--all", code=None)
        path = f"/api/v1/{kind}/{reference}/retry"
        return who.post(path, {}, headers={"Idempotency-Key": key}, **expected)

    requests = [(ada, "train", "by-name"), (ada, its_id, "by-id"), (team, its_id, "by-admin")]
    first = [retry(*each)["job_ids"] for each in requests]
    assert [retry(*each)["job_ids"] for each in requests] == first
    ada.post("/api/v1/purge", {})
    assert [retry(*each)["job_ids"] for each in requests] == first
    retry(ada, its_id, "unused", expect=404)
    retry(team.add_user("ben"), its_id, "by-id", expect=404)


def test_a_sweep_is_not_retried_after_a_namesake_that_would_wait_for_it(shared):
    body = {"command": ["false"], "cwd": "/", "name": "circle"}
    path = "/api/v1/groups/" + shared.post("/api/v1/jobs", body | {"array": "0-1"})["group_id"]
    shared.get(path + "/wait")
    later = shared.post("/api/v1/jobs", body | {"one_at_a_time": True, "at": "+1h"})["job_id"]
    refusal = shared.post(path + "/retry", {"after": [later]}, expect=400)
    shared.dibs("cancel", later)
    assert "each would wait for the other" in refusal["detail"]


def test_retrying_a_sweep_says_that_its_deleted_failures_stay(shared):
    reply = shared.post("/api/v1/jobs", {"command": ["false"], "cwd": "/", "array": "0-1"})
    path = f"/api/v1/groups/{reply['group_id']}"
    shared.get(path + "/wait")
    shared.call("DELETE", f"/api/v1/jobs/{reply['job_id']}")
    assert "1 deleted job cannot run again" in shared.post(path + "/retry")["warnings"][-1]
    shared.get(path + "/wait")


def test_an_admins_bulk_commands_say_what_they_left_and_can_take_it(team):
    ada, ben = team.add_user("ada"), team.add_user("ben")
    for person in (ada, ada, ben):
        person.submit("true", at="+1h")
    assert ada.post("/api/v1/purge", {"status": ["pending"], "user": "ben"}, expect=403)
    assert ada.post("/api/v1/cancel", {"all": True, "all_users": True}, expect=403)
    assert "Left 3 jobs of other people" in team.dibs("purge", "--status", "pending").stdout
    assert "3 waiting jobs" in team.dibs("purge", "--all", "--all-users", code=1).stderr
    assert "Left 3 jobs of other people" in team.dibs("cancel", "--all").stdout
    assert len(team.json("cancel", "--all", "--user", "ada")["jobs"]) == 2
    assert len(team.post("/api/v1/cancel", {"all": True, "all_users": True})["jobs"]) == 1

    assert team.dibs("purge", "--older-than", "0.001s").stdout == (
        "Deleted 0 jobs.\nLeft 3 jobs of other people: add --all-users, or --user NAME.\n"
    )
    assert "did you mean 'ben'" in team.post("/api/v1/purge", {"user": "bem"}, expect=404)["detail"]
    assert team.json("purge", "--older-than", "0.001s", "--user", "ben") == {"deleted": 1}
    assert ben.post("/api/v1/purge", {}) == {"deleted": 0}
    assert team.json("purge", "--older-than", "0.001s", "--all-users") == {"deleted": 2}


def test_a_wait_that_times_out_while_the_server_is_away_says_so(lab):
    ended = [lab.wait(lab.submit(word))["job_id"] for word in ("true", "false")]
    waiting = lab.popen("wait", ended[0], slow := lab.gated("slow"), ended[1], "--timeout", "3s")
    assert waiting.stdout.readline() == f"{ended[0]} completed\n"
    lab.kill()
    said, remarks = waiting.communicate()
    assert (said, waiting.returncode) == (f"{ended[1]} failed\n", 1)
    assert remarks.endswith(f"still waiting for {slow}\n")
