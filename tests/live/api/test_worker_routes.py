"""`/api/admin/workers`, before any agent has joined."""

import shlex

import pytest

WORKERS = "/api/admin/workers"


def test_a_worker_is_added_drained_given_a_new_token_and_removed(shared):
    added = shared.post(WORKERS, {"name": "box", "labels": {"room": "b12"}})
    own = f"{WORKERS}/{added['worker_id']}"
    joining = ["dibs", "worker", "--orchestrator-url", shared.url, "--worker-token", added["token"]]
    assert shlex.split(added["connection_command"]) == [*joining, "--persistent"]
    listed = shared.get(WORKERS, status_filter="connecting")
    (view,) = listed["workers"]
    assert (listed["total"], bool(view["created_at"])) == (1, True)
    assert (
        view.items()
        >= {
            "worker_id": added["worker_id"],
            "name": "box",
            "worker_type": "persistent",
            "gpu_info": {"name": None, "vram_gb": None, "count": 0},
            "provider": "worker",
            "labels": {"room": "b12"},
            "connected": False,
            **dict.fromkeys(["current_job_id", "last_heartbeat", "connected_at", "uptime_seconds"]),
        }.items()
    )
    assert "already" in shared.post(WORKERS, {"name": "box"}, expect=400)["detail"]

    assert shared.post(f"{own}/drain")["status"] == "draining"
    assert shared.get(WORKERS, status_filter="connecting")["total"] == 0
    rotated = shared.post(f"{own}/token")
    assert (rotated["worker_id"], rotated["token"] != added["token"]) == (added["worker_id"], True)
    stored = str(shared.sql("SELECT * FROM records") + shared.sql("SELECT * FROM audit"))
    assert rotated["token"] not in stored + shared.http.get(WORKERS).text + shared.server_output

    assert shared.call("DELETE", own)["status"] == "deleted"
    assert "no worker" in shared.call("DELETE", own, expect=404)["detail"]
    again = shared.post(WORKERS, {"name": "box", "worker_type": "ephemeral"})
    assert "--persistent" not in again["connection_command"]
    shared.call("DELETE", f"{WORKERS}/box")
    assert shared.get(WORKERS) == {"workers": [], "total": 0}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "name"),
        ({"name": "two words"}, "the worker's name"),
        ({"name": "a/b"}, "the worker's name"),
        ({"name": "a", "worker_type": "spot"}, "persistent or ephemeral"),
        ({"name": "a", "labels": {"room": 12}}, "labels"),
        ({"name": "a", "lables": {}}, "lables"),
    ],
)
def test_a_bad_worker_is_refused_with_the_cause(shared, form, cause):
    assert cause in shared.post(WORKERS, form, expect=(400, 422))["detail"]
    assert shared.get(WORKERS)["total"] == 0


def test_an_unknown_status_is_refused_with_those_that_exist(shared):
    assert "draining" in shared.get(WORKERS, expect=400, status_filter="asleep")["detail"]
