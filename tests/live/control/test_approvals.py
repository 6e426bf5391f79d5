"""Approvals over HTTP and on the command line. The rules' own logic is in tests/unit."""


def test_a_blocked_job_waits_through_a_restart_and_runs_once_a_lead_approves(team):
    ada, lead = team.add_user("ada"), team.add_user("lead", "lead")
    team.dibs("approval", "rules", "add", "hardware_type", "a100*", "--name", "big cards")
    assert (
        "needs the approval of a lead"
        in ada.dibs("submit", "-g", 1, "--dry-run", "--", "id").stdout
    )
    assert "cannot start now" in ada.dibs("submit", "-g", 1, "--no-wait", "--", "id", code=1).stderr
    run = ada.popen("run", "-g", 1, "--", "echo", "hi")
    assert "rule 'big cards'" in run.stderr.readline()
    team.restart()
    (request,) = lead.json("approval", "pending")
    assert ada.json("approval", "list") == [request]
    assert ada.get("/api/queue/me")["blocked_count"] == 1
    assert [e["position"] for e in ada.get("/api/queue", status="blocked")["entries"]] == [0]
    assert ada.get("/api/cloud/jobs", status="pending")["total"] == 1
    assert "blocked" in ada.dibs("list").stdout
    assert "dibs approval approve 1" in ada.dibs("why", request["job_id"]).stdout
    lead.dibs("approval", "approve", request["job_id"], "--reason", "fine")
    assert (run.communicate(timeout=60)[0], run.returncode) == ("hi\n", 0)
    (answered,) = lead.get("/api/approvals", status="approved")["approvals"]
    assert (answered["reviewed_by"], answered["review_notes"]) == (lead.id, "fine")
    assert "no longer pending" in lead.dibs("approval", "reject", 1, code=1).stderr


def test_a_sweeps_requests_are_one_row_and_hide_nobody_elses(team):
    ada, bo = team.add_user("ada"), team.add_user("bo")
    single = bo.submit("true", requires_approval=True)
    group = "g" + ada.submit("echo", "{index}", array="1-1100", requires_approval=True)
    _, sweep, other = team.dibs("approval", "pending", env={"COLUMNS": 200}).stdout.splitlines()
    assert sweep.split()[:5] == [group, "pending", "1100", "jobs", "ada"]
    assert other.split()[:4] == ["1", "pending", single, "bo"]
    assert [each["group_id"] for each in ada.json("approval", "list", "-l", 2)] == [group] * 2


def test_a_rejected_job_fails_with_the_reason(team):
    ada = team.add_user("ada")
    reply = ada.post("/api/queue/submit", {"command": ["true"], "for_approval": True})
    assert (reply["status"], reply["requires_approval"]) == ("blocked", True)
    path = f"/api/queue/{reply['job_id']}"
    team.post(f"{path}/reject", expect=422)
    assert team.post(f"{path}/reject?reason=too+big")["reason"] == "too big"
    job = ada.job(reply["job_id"])
    assert (job["status"], job["error_message"].endswith(": too big")) == ("failed", True)
    team.post(f"{path}/approve", expect=400)


def test_a_rule_can_be_read_changed_and_sent_back(team):
    rule = team.post("/api/approvals/rules", {"name": "n", "type": "cost_exceeds", "threshold": 50})
    assert (rule["condition"], rule["threshold"], rule["enabled"]) == ("cost_exceeds", "50", True)
    path = f"/api/approvals/rules/{rule['id']}"
    assert team.call("PATCH", path, rule | {"enabled": False})["is_active"] is False
    for change, cause in [
        ({"threshold": "lots"}, "must be a number"),
        ({"threshold": "nan"}, "must be a number"),
        ({"condition": "cost_exceed"}, "did you mean"),
        ({"condition": "config_pattern", "threshold": "^(a"}, "not a regular expression"),
        ({"condition": "config_pattern", "threshold": "(?a)(?u)x$"}, "not a regular expression"),
        ({"condition": "user_level"}, "no role"),
        ({"required_approver_level": "viewer"}, "lead or admin"),
        ({"applies_to_provider": "aws"}, "no provider"),
    ]:
        assert cause in team.call("PATCH", path, change, expect=400)["detail"]
    assert "it is off" in team.dibs("approval", "rules").stdout
    team.dibs("approval", "rules", "delete", rule["id"])
    team.get(path, expect=404)


def test_no_spelling_of_a_configs_name_gets_round_a_rule_and_others_are_not_told_why(team):
    ada, bob = team.add_user("ada"), team.add_user("bob")
    team.write_config("prod", {"command": ["true"]})
    team.rule("config_pattern", "prod")
    for name in ("prod", "./prod", "prod/", "prod/config", "prod//."):
        assert ada.post("/api/queue/submit", {"config_name": name})["status"] == "blocked", name
    assert {e["waiting"]["message"] for e in bob.get("/api/queue")["entries"]} == {
        "it needs approval"
    }


def test_after_an_edit_each_route_refuses_the_id_that_was_read_and_names_the_new_request(team):
    ada, lead = team.add_user("ada"), team.add_user("lead", "lead")
    small = {"gpus": 1, "time_limit": "10m", "requires_approval": True}
    job, group = ada.submit("true", **small), "g" + ada.submit("true", array="0-2", **small)
    for each in (job, group):
        ada.dibs("edit", each, "--gpus", 4, "--time-limit", "30d")
    for path in (f"/api/queue/{job}", f"/api/v1/jobs/{job}", "/api/approvals/1"):
        assert "2,880 GPU-hours" in team.post(f"{path}/approve", expect=400)["detail"]
    assert "8,640 GPU-hours" in lead.post(f"/api/v1/groups/{group}/approve", expect=400)["detail"]
    assert "2,880 GPU-hours" in lead.get("/api/approvals")["requests"][0]["reason"]
    _, sweep, single = lead.dibs("approval", "pending", env={"COLUMNS": 400}).stdout.splitlines()
    assert sweep.split()[:6] == [f"{group}@8", "pending", "3", "jobs", "ada", "8,640.0"]
    assert "before, the job asked for 1 GPU, up to 10m" in single
    for each in (job, group):
        refusal = lead.dibs("approval", "approve", each, code=1).stderr
        assert "gpus=4" in refusal
        lead.dibs("approval", "approve", refusal.split()[-1])
    assert lead.json("approval", "pending") == []

    ada.submit("true", name="passed-on", requires_approval=True)
    assert "is a name" in lead.dibs("approval", "approve", "passed-on", code=1).stderr
