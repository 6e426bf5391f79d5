"""The routes: their replies, and their answers to bad requests."""

import json
from collections import defaultdict
from urllib.parse import quote

import pytest

ENTRY = {
    *("id", "job_id", "user_id", "team_id", "provider", "config_name", "job_type", "status"),
    *("position", "priority", "priority_name", "priority_override", "effective_priority"),
    *("queued_at", "started_at", "completed_at", "estimated_cost", "requires_approval"),
    *("approval_id", "attempt", "max_attempts", "error_message", "allocated_gpus"),
    *("num_processes", "metadata"),
}
JOB = ENTRY | {
    *("created_at", "finished_at", "duration_seconds", "queue_position", "cost_usd"),
    *("estimated_wait_seconds", "hardware_type", "output_url", "is_terminal", "is_active"),
}


@pytest.fixture
def busy(lab):
    """A server with a failed job, a running one and two that wait."""
    lab.failed = lab.wait(lab.submit("false"))["job_id"]
    lab.running, lab.first, lab.second = (lab.gated(gpus=n) for n in (2, 3, 3))
    return lab


def ids(jobs):
    return [job["job_id"] for job in jobs]


def test_the_queue_lists_running_then_waiting_then_ended_jobs(busy):
    queue = busy.get("/api/queue")
    assert ids(queue["entries"]) == [busy.running, busy.first, busy.second]
    assert [entry["position"] for entry in queue["entries"]] == [0, 1, 2]
    assert (queue["total_pending"], queue["total_running"]) == (2, 1)
    assert queue["entries"][0].keys() >= ENTRY
    pages = [busy.get("/api/queue", include_completed=True, limit=2, offset=n) for n in (0, 2, 4)]
    assert [ids(page["entries"]) for page in pages] == [
        [busy.running, busy.first],
        [busy.second, busy.failed],
        [],
    ]
    assert ids(busy.get("/api/queue", status="failed")["entries"]) == [busy.failed]


def test_someone_with_no_waiting_job_has_no_position(shared):
    assert shared.get("/api/queue/me")["best_position"] is None


def test_stats_me_position_and_system_agree(busy):
    stats = busy.get("/api/queue/stats")
    assert {k: v for k, v in stats["by_status"].items() if v} == {
        "failed": 1,
        "running": 1,
        "pending": 2,
    }
    assert (stats["queue_depth"], stats["running"], stats["workers"]) == (0, 0, None)
    assert (stats["by_user"], stats["max_concurrent"]) == ({"1": 3}, 5)
    assert stats["avg_wait_seconds"] >= 0
    local = {"running_jobs": 1, "pending_jobs": 2, "allocated_gpus": [0, 1], "total_gpus": 4}
    local |= {"available_gpus": [2, 3], "max_concurrent_gpus": None, "max_concurrent_jobs": 1}
    assert local.items() <= stats["local"].items()

    me = busy.get("/api/queue/me")
    counts = [
        me[key] for key in ("pending_count", "running_count", "blocked_count", "best_position")
    ]
    assert (counts, ids(me["running_jobs"])) == ([2, 1, 0, 1], [busy.running])
    assert ids(busy.get("/api/queue/user/1")["pending_jobs"]) == [busy.first, busy.second]
    assert "no user with the id 2" in busy.get("/api/queue/user/2", expect=404)["detail"]

    place = busy.get(f"/api/queue/position/{busy.second}")
    assert (place["position"], place["status"], place["priority"]) == (2, "pending", "urgent")

    assert "gpu_allocation" not in busy.get("/api/system/status")
    system = busy.get("/api/system/status", include_allocation=True)
    assert (system["gpu_inventory"]["backend"], system["gpu_inventory"]["count"]) == ("cuda", 4)
    assert [(d["job_id"], d["memory_gb"]) for d in system["gpu_allocation"]["devices"][1:3]] == [
        (busy.running, 80),
        (None, 80),
    ]


def test_under_cloud_a_job_is_in_exactly_one_filter_and_pending_reads_queued(busy):
    found = {
        status: ids(busy.get("/api/cloud/jobs", status=status, limit=500)["jobs"])
        for status in ("pending", "queued", "running", "completed", "failed", "cancelled")
    }
    assert {status: jobs for status, jobs in found.items() if jobs} == {
        "queued": [busy.second, busy.first],
        "running": [busy.running],
        "failed": [busy.failed],
    }
    job = busy.get(f"/api/cloud/jobs/{busy.first}")["job"]
    assert (job["status"], job.keys() >= JOB) == ("queued", True)
    assert job["metadata"]["run_name"]
    assert [busy.get("/api/cloud/jobs", job_type=t)["total"] for t in ("local", "cloud")] == [4, 0]


def test_actions_apply_only_in_the_right_state(busy):
    changed = busy.post(f"/api/queue/{busy.second}/priority", {"priority": 45})
    assert (changed["previous_effective_priority"], changed["new_effective_priority"]) == (30, 45)
    assert busy.job(busy.second)["position"] == 1
    cleared = busy.post(f"/api/queue/{busy.second}/priority", {"priority": None})
    assert (cleared["priority_override"], busy.job(busy.second)["position"]) == (None, 2)
    busy.post(f"/api/queue/{busy.second}/priority", {"priority": 51}, expect=400)
    busy.post(f"/api/queue/{busy.running}/priority", {"priority": 1}, expect=400)
    busy.post(f"/api/v1/jobs/{busy.running}/hold", expect=400)
    busy.post(f"/api/queue/{busy.running}/cancel", expect=400)
    busy.post(f"/api/cloud/jobs/{busy.running}/retry", expect=400)
    busy.call("DELETE", f"/api/cloud/jobs/{busy.first}", expect=400)

    bodiless = {"headers": {"content-type": "application/json"}}
    assert busy.post(f"/api/queue/{busy.first}/cancel", **bodiless)["success"]
    ended = busy.post(f"/api/cloud/jobs/{busy.failed}/cancel", **bodiless)
    assert (ended["success"], ended["status"]) == (True, "failed")
    again = busy.post(f"/api/cloud/jobs/{busy.first}/retry", **bodiless)
    assert (again["status"], busy.job(again["job_id"])["retry_of"]) == ("queued", busy.first)
    assert busy.call("DELETE", f"/api/cloud/jobs/{busy.failed}")["success"]
    busy.get(f"/api/cloud/jobs/{busy.failed}", expect=404)


def test_a_submission_says_where_it_runs_or_why_it_waits(lab):
    def submit(**options):
        return lab.post(
            "/api/queue/submit", {"shell": "sleep 999", "cwd": str(lab.work), **options}
        )

    running, queued, refused = submit(gpus=2), submit(gpus=3), submit(gpus=3, no_wait=True)
    assert (running["status"], running["allocated_gpus"], running["queue_position"]) == (
        "running",
        [0, 1],
        None,
    )
    assert (queued["status"], queued["queue_position"]) == ("queued", 1)
    assert (refused["success"], refused["status"], refused["job_id"]) == (False, "rejected", None)
    assert "2 of 4 are free" in queued["reason"]
    assert submit(target="worker", worker_labels={"a": "b*"})["waiting"]["code"] == "no_worker"
    assert lab.get("/api/v1/jobs")["total"] == 3


def test_settings_change_all_together_or_not_at_all(lab):
    defaults = lab.get("/api/queue/concurrency")
    assert (defaults["local_job_max_concurrent"], defaults["cancel_settle_seconds"]) == (1, 2)
    changed = lab.post(
        "/api/queue/concurrency", {"max_concurrent": 6, "local_job_max_concurrent": None}
    )
    assert changed == defaults | {
        "max_concurrent": 6,
        "local_job_max_concurrent": None,
        "success": True,
    }
    for value in (0, -1, 1.5, True, "many", None, [1], 10**30):
        body = {"user_max_concurrent": 9, "max_concurrent": value}
        assert (
            "max_concurrent: must be"
            in lab.post("/api/queue/concurrency", body, expect=400)["detail"]
        )
    assert lab.post("/api/queue/concurrency", changed) == changed
    assert lab.call("PUT", "/api/queue/polling/setting?enabled=false")["success"]
    assert lab.get("/api/queue/polling/status")["polling_enabled"] is False
    assert "every 5 s" in lab.server_output


def test_cleanup_deletes_only_jobs_that_ended_long_ago(busy):
    recent = busy.wait(busy.submit("true"))["job_id"]
    busy.sql("UPDATE jobs SET queued_at = 1")
    busy.sql(f"UPDATE jobs SET completed_at = 2 WHERE id = '{busy.failed}'")
    assert busy.post("/api/queue/cleanup") == {"deleted": 1, "days": 30, "success": True}
    assert ids(busy.get("/api/v1/jobs")["jobs"]) == [recent, busy.second, busy.first, busy.running]


def test_a_batch_goes_in_whole_or_not_at_all_and_pages_come_out_whole(lab):
    jobs = [{"command": ["true"], "target": "worker", "name": "x" * 253}] * 4100
    refusal = lab.post("/api/v1/batches", {"jobs": [*jobs, {"command": []}]}, expect=400)
    assert refusal["detail"] == "jobs[4100]: the command is empty"
    once = {"headers": {"Idempotency-Key": "k"}}
    made = lab.post("/api/v1/batches", {"jobs": jobs}, **once)["job_ids"]
    assert lab.post("/api/v1/batches", {"jobs": jobs}, **once)["job_ids"] == made
    assert ids(lab.json("list", "-l", "5000")) == made[::-1]
    page = lab.get("/api/cloud/jobs", limit=500, offset=500)
    assert (ids(page["jobs"]), page["total"]) == (made[::-1][500:1000], 4100)
    assert lab.json("purge", "--all", "--force") == {"deleted": 4100}


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/api/v1/jobs", b"{", 422, "not valid JSON"),
        ("/api/v1/jobs", b"", 422, "the body is missing"),
        ("/api/v1/jobs", b'{"name": "\xff"}', 422, "not valid JSON"),
        ("/api/v1/jobs", b'{"command": ["\\ud800"]}', 422, "not valid JSON"),
        ("/api/v1/jobs", b'{"command": ["a"], "cpus": 1e999}', 422, "range"),
        ("/api/v1/jobs", b"[" * 100_000, 422, "64 levels"),
        ("/api/v1/jobs", b" " * (2**20 + 1), 413, "1 MiB"),
        ("/api/v1/batches", b" " * (32 * 2**20 + 1), 413, "32 MiB"),
        ("/api/v1/batches", {"jobs": [{}] * 100_001}, 413, "100,000"),
        ("/api/queue/submit", [], 422, "Expected `object`"),
        ("/api/queue/submit", {}, 422, "exactly one of"),
        ("/api/queue/submit", {"command": "ls -l"}, 422, "command: Expected `array"),
        ("/api/queue/submit", {"command": ["ls"], "config_name": "c"}, 422, "exactly one of"),
        ("/api/queue/submit", {"command": ["ls"], "gpu": 1}, 422, "did you mean 'gpus'"),
        ("/api/queue/concurrency", {"max_concurent": 1}, 400, "did you mean 'max_concurrent'"),
        ("/api/queue/concurrency", {"launcher": "a 'b"}, 400, "No closing quotation"),
        ("/api/queue/cleanup?days=0", None, 400, "1 to 365"),
        ("/api/queue/cleanup?days=x", None, 422, "days"),
        ("/api/queue/nope/cancel", None, 404, "no job 'nope'"),
        ("/api/v1/purge", {"status": ["running"]}, 400, "cancel them first"),
        ("/api/v1/cancel", {}, 422, "either jobs"),
        ("/api/nowhere", None, 404, "no route POST '/api/nowhere'"),
        ("/api/queue/stats", None, 405, "no route POST"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_is_told_why(shared, route, body, status, cause):
    content = body if isinstance(body, bytes | None) else json.dumps(body)
    assert cause in shared.post(route, content=content, expect=status)["detail"]


@pytest.mark.parametrize(
    ("method", "route", "cause"),
    [
        ("GET", "/api/v1/jobs?staus=running", "'staus'; did you mean 'status'?"),
        ("GET", "/api/v1/lookup?name=x", "'name'; it takes job"),
        ("POST", "/api/v1/jobs?dry_run=true", "'dry_run'; it takes none"),
        ("POST", "/api/v1/jobs/x/cancel?job=y", "'job'; it takes unstarted"),
    ],
)
def test_an_unknown_query_parameter_is_refused_and_nothing_is_done(shared, method, route, cause):
    before = shared.get("/api/v1/jobs")["total"]
    assert cause in shared.call(method, route, {"command": ["true"]}, expect=400)["detail"]
    assert shared.get("/api/v1/jobs")["total"] == before


def test_simpletuners_routes_ignore_an_unknown_query_parameter(shared):
    assert shared.get("/api/queue", spin=1) == shared.get("/api/queue")


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(shared):
    chunks = (b" " * 2**16 for _ in range(20))
    assert "1 MiB" in shared.post("/api/v1/jobs", content=chunks, expect=413)["detail"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"command": []}, "command is empty"),
        ({"command": ["a\0"]}, "NUL"),
        ({"name": "x" * 254}, "the limit is 253"),
        ({"worker_labels": {"k": "x" * 254}}, "the limit is 253"),
        ({"worker_labels": {"x" * 254: "v"}}, "the limit is 253"),
        ({"gpus": -1}, "gpus: '-1'"),
        ({"gpus": 1, "devices": [0, 1]}, "devices names 2"),
        ({"devices": [1, 1]}, "twice"),
        ({"gpus": 1, "gpu_memory": 80}, "add a unit"),
        ({"gpu_memory": "8GB"}, "asks for no GPUs"),
        ({"resources": {"nvidia.com/gpu": 1.5}}, "must be whole"),
        ({"cpus": 1, "resources": {"CPU": 2}}, "stated twice"),
        ({"memory": 16}, "add a unit"),
        ({"command": ["a", "b"], "shell": True}, "one line"),
        ({"cpus": -1}, "cpus: '-1' is negative"),
        ({"memory": "lots"}, "memory: 'lots' is not a quantity"),
        ({"time_limit": 0}, "longer than 0s"),
        ({"grace": "soon"}, "grace: 'soon' is not a duration"),
        ({"stop_signal": "STAHP"}, "not a signal"),
        ({"priority": 51}, "0 to 50"),
        ({"retries": -1}, "retries must be"),
        ({"cwd": "here"}, "absolute path"),
        ({"queue": "vision"}, "no queue 'vision'"),
        ({"target": "locl"}, "did you mean 'local'"),
        ({"target": "kubeflow"}, "Kubernetes"),
        ({"target": "cloud"}, "cloud"),
    ],
)
def test_a_refused_submission_names_the_cause_and_leaves_nothing(shared, options, cause):
    body = {"command": ["true"], **options}
    assert cause in shared.post("/api/v1/jobs", body, expect=400)["detail"]
    reply = shared.post("/api/queue/submit", body)
    assert (reply["success"], cause in reply["error"]) == (False, True)
    assert shared.get("/api/v1/jobs")["total"] == 0


@pytest.mark.parametrize("route", ["/api/queue", "/api/cloud/jobs", "/api/v1/jobs"])
def test_a_page_has_at_most_a_thousand_rows(shared, route):
    shared.get(route, limit=1000)
    assert "1000" in shared.get(route, limit=1001, expect=400)["detail"]


def test_no_odd_value_in_any_documented_parameter_or_field_is_a_500(lab):
    document = lab.get("/api/v1/openapi.json")
    job_id = lab.wait(lab.submit("false"))["job_id"]
    odd = ["", "-1", "0", "9" * 30, "nan", "\0", "../..", "é\x1b", "%", "x" * 300]
    tried = 0
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            assert "default" in operation["responses"]
            for parameter in operation.get("parameters", []):
                for value in odd:
                    names = defaultdict(lambda: job_id)
                    query = {parameter["name"]: value} if parameter["in"] == "query" else {}
                    if not query:
                        names[parameter["name"]] = quote(value, safe="")
                    reply = lab.http.request(method, path.format_map(names), params=query)
                    assert reply.status_code < 500, (method, path, parameter["name"], value)
                    assert reply.is_success or isinstance(reply.json()["detail"], str)
                    tried += 1
    values = [*odd, -1, 2**63, 2**70, 1e308, True, None, [], [""], [-1], {}, {"": ""}, {"a": 1e308}]
    for field in document["components"]["schemas"]["Submission"]["properties"]:
        for value in values:
            body = {"command": ["true"], "target": "worker", field: value}
            assert lab.http.post("/api/v1/jobs", json=body).status_code < 500, (field, value)
    for name in lab.get("/api/v1/settings"):
        for value in values:
            assert lab.http.patch("/api/v1/settings", json={name: value}).status_code < 500
    assert tried > 300
    lab.kill()
    assert lab.start().get("/api/v1/jobs", limit=1000)["total"] > 50


@pytest.mark.parametrize(
    ("route", "body", "hint"),
    [
        ("approval-rules", {"treshold": 1}, "threshold"),
        ("batches", {"jobs": [{"command": ["true"], "gpu": 1}]}, "gpus"),
        ("workers", {"name": "w", "gpu": 1}, None),
    ],
)
def test_a_mistyped_field_gets_a_hint_from_the_fields_of_its_own_route(shared, route, body, hint):
    detail = shared.http.post(f"/api/v1/{route}", json=body).json()["detail"]
    assert "there is no field" in detail
    assert f"did you mean '{hint}'" in detail if hint else "did you mean" not in detail
