"""The routes of `/api/v1` that do what SimpleTuner's do, and agree with them."""

import shlex

import pytest

from tests.support.team import team_lab

APPROVALS, RULES, WORKERS = "/api/v1/approvals", "/api/v1/approval-rules", "/api/v1/workers"


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        lab.start()
        lab.ada, lab.lead = lab.add_user("ada"), lab.add_user("lin", "lead")
        yield lab


def ids(jobs):
    return [job["job_id"] for job in jobs]


def test_jobs_come_in_the_queues_order_and_unstarted_cancels_only_what_waits(lab):
    ended = lab.wait(lab.submit("true"))["job_id"]
    lab.wait(running := lab.gated(gpus=4), "running")
    second, first = lab.gated(gpus=1), lab.gated(gpus=1, priority=50)
    page = lab.get("/api/v1/queue-order")
    assert ids(page["jobs"]) == [running, first, second]
    assert (page["total_running"], page["total_pending"]) == (1, 2)
    assert ids(lab.get("/api/queue")["entries"]) == ids(page["jobs"])
    some = lab.get("/api/v1/queue-order", status=["pending", "completed"], offset=1, limit=2)
    assert ids(some["jobs"]) == [second, ended]
    assert "no status" in lab.get("/api/v1/queue-order", status="asleep", expect=400)["detail"]

    assert lab.get("/api/v1/jobs", provider="local")["total"] == lab.get("/api/v1/jobs")["total"]
    assert lab.get("/api/v1/jobs", provider="replicate") == {"jobs": [], "total": 0}

    refusal = lab.post(f"/api/v1/jobs/{running}/cancel?unstarted=true", expect=400)
    assert ("has started" in refusal["detail"], lab.status(running)) == (True, "running")
    assert lab.post(f"/api/v1/jobs/{second}/cancel?unstarted=true")["status"] == "cancelled"
    lab.post("/api/v1/cancel", {"all": True})
    lab.wait(running)


def test_dispatching_ends_the_pause_after_a_cancel(lab):
    lab.limits(cancel_settle_seconds=60)
    lab.wait(running := lab.gated(gpus=4), "running")
    waiting = lab.gated(gpus=4)
    lab.cancel(running)
    lab.wait(running)
    assert lab.reason(waiting) == "cancel_settle"
    assert lab.post("/api/v1/dispatch", expect=(200,)) == {"job_ids": [waiting]}
    lab.limits(cancel_settle_seconds=0)
    lab.cancel(waiting)
    lab.wait(waiting)


def test_requests_are_listed_for_whom_they_concern_and_answered_by_either_id(lab):
    ada, lead = lab.ada, lab.lead
    yes, no, by_job = (ada.submit("true", requires_approval=True) for _ in range(3))
    own = lead.submit("true", requires_approval=True)
    page = lead.get(APPROVALS, status="pending")
    assert (ids(page["approvals"]), page["pending_count"]) == ([own, by_job, no, yes], 4)
    assert lead.get("/api/approvals")["requests"] == page["approvals"]
    assert ids(ada.get(APPROVALS)["approvals"]) == [by_job, no, yes]
    assert ids(lead.get(APPROVALS, mine=True)["approvals"]) == [own]
    assert ids(lead.get("/api/approvals/me")["approvals"]) == [own]

    path_of = {each["job_id"]: f"{APPROVALS}/{each['id']}" for each in page["approvals"]}
    assert lead.post(path_of[yes] + "/approve")["status"] == "approved"
    assert lead.post(path_of[no] + "/reject", {"reason": "too big"})["job_id"] == no
    assert lead.post(f"/api/v1/jobs/{by_job}/reject", {"reason": "twice"})["status"] == "rejected"
    assert lab.wait(yes)["status"] == "completed"
    assert "too big" in lab.job(no)["error_message"]
    assert "twice" in lab.job(by_job)["error_message"]
    assert "no longer pending" in lead.post(path_of[no] + "/approve", expect=400)["detail"]
    assert "it is approved by" in lead.post(f"/api/v1/jobs/{yes}/reject", expect=400)["detail"]
    plain = lab.submit("true")
    assert "awaits no approval" in lab.post(f"/api/v1/jobs/{plain}/reject", expect=400)["detail"]
    lead.post(path_of[own] + "/approve", expect=403)
    lead.post(path_of[own] + "/reject", {"notes": "a field of SimpleTuner's"}, expect=422)
    lead.cancel(own)


def test_a_rule_is_added_changed_and_deleted(lab):
    rule = lab.post(RULES, {"condition": "cost_exceeds", "threshold": 50}, expect=(201,))
    path = f"{RULES}/{rule['id']}"
    assert lab.call("PATCH", path, {"is_active": False})["is_active"] is False
    assert lab.get(RULES) == lab.get("/api/approvals/rules") == {"rules": [lab.get(path)]}
    assert lab.call("DELETE", path)["threshold"] == "50"
    lab.get(path, expect=404)
    assert "no condition" in lab.post(RULES, {"condition": "mood"}, expect=400)["detail"]
    lab.post(
        "/api/approvals/rules", {"condition": "provider", "threshold": "replicate"}, expect=200
    )


def test_a_worker_is_added_drained_resumed_given_a_new_token_and_removed(lab):
    added = lab.post(WORKERS, {"name": "box", "labels": {"room": "b12"}}, expect=(201,))
    assert added["token"] in shlex.split(added["connection_command"])
    assert lab.post(f"{WORKERS}/box/drain?reason=driver")["status"] == "draining"
    (view,) = lab.get(WORKERS, status="draining")["workers"]
    assert (view["worker_id"], view["drain_reason"]) == (
        added["worker_id"],
        f"by {lab.get('/api/v1/me')['name']}: driver",
    )
    assert (view["worker_type"], view["connected"]) == ("persistent", False)
    assert view.items() < lab.get("/api/admin/workers")["workers"][0].items()
    assert lab.post(f"{WORKERS}/box/resume")["status"] == "connecting"
    assert lab.get(WORKERS, status="draining") == {"workers": []}
    assert lab.post(f"{WORKERS}/box/token")["token"] != added["token"]
    assert lab.call("DELETE", f"{WORKERS}/{added['worker_id']}")["status"] == "deleted"
    assert lab.get(WORKERS) == {"workers": []}


def test_a_named_config_is_read_and_checked(lab):
    lab.write_config("small", {"--max_train_steps": 5})
    read = lab.get("/api/v1/configs/small")
    assert (read["name"], read["config"]["max_train_steps"]) == ("small", 5)
    assert read == lab.get("/api/configs/small")
    checked = lab.get("/api/v1/configs/small/check")
    assert checked.items() < lab.post("/api/configs/small/validate").items()
    assert checked["valid"] == (checked["errors"] == [])
    lab.get("/api/v1/configs/absent", expect=404)


def test_the_machines_load_is_told(lab):
    load = lab.get("/api/v1/load")
    assert load["load_avg_5min"] >= 0
    assert 0 < load["memory_percent"] <= 100
