"""Each value that an edit or a retry accepts takes effect, and a bare duration is explained."""

import logging
from datetime import timedelta

import pytest
from msgspec import json, structs

import dibs
from dibs.model.job import JobSpec, Payload
from dibs.model.submission import Edit
from tests.support.workers import join

HASH = "a" * 40
FULL = {
    "gpus": "a100:1",
    "gpu_memory": "1GB",
    "devices": [0],
    "cpus": 1,
    "memory": "1Gi",
    "name": "old",
    "priority": 5,
    "env": {"A": "1"},
    "inherited_env": {"B": "1"},
    "umask": 0o77,
    "rlimits": {"core": 1},
    "nice": 3,
    "label": {"rack": "a"},
    "retries": 2,
    "time_limit": "1h",
    "grace": "9s",
    "stop_signal": "INT",
    "no_preempt": True,
    "fence": True,
    "at": "+9h",
    "window": "01:00-02:00",
    "timezone": "UTC",
    "pass_env": ["B"],
    "notify": "none",
    "output": "o",
    "warn_signal": "USR1",
    "annotations": {"a": "1", "b": "2"},
}
# What is sent to a job that has all of those, and the field that then holds the last value.
TAKEN = [
    ({"gpus": 2}, "gpus", 2),
    ({"gpus": 0}, "gpus", 0),
    ({"port": True}, "wants_port", True),
    ({"gpus": 0.25}, "gpu_fraction", 250),
    ({"gpu_share": "5GB"}, "gpu_share", 5 * 10**9),
    ({"gpu_memory": 0}, "gpu_memory", None),
    ({"devices": "1"}, "devices", (1,)),
    ({"any_gpu": True}, "devices", ()),
    ({"cpus": 0}, "resources", (("memory", 2**30 * 1000),)),
    ({"memory": 0}, "resources", (("cpu", 1000),)),
    ({"resource": []}, "resources", ()),
    ({"resources": {}}, "resources", ()),
    ({"queue": "other"}, "queue", "other"),
    ({"name": "new"}, "name", "new"),
    ({"priority": 0}, "priority_override", 0),
    ({"env": {"A": ""}}, "env", {"A": ""}),
    ({"inherited_env": {}}, "inherited_env", {}),
    ({"cwd": "/"}, "cwd", "/"),
    ({"umask": 0}, "umask", 0),
    ({"rlimits": {}}, "rlimits", {}),
    ({"nice": 0}, "nice", 0),
    ({"interactive": True, "terminal": [30, 100]}, "terminal", (30, 100)),
    ({"target": "worker"}, "target", "worker"),
    ({"label": ["rack=b"]}, "labels", (("rack", "b"),)),
    ({"label": []}, "labels", ()),
    ({"label": {}}, "labels", ()),
    ({"worker_labels": {}}, "labels", ()),
    ({"time_limit": "2h"}, "time_limit", 7200),
    ({"time_limit": "none"}, "time_limit", None),
    ({"time_limit": ""}, "time_limit", None),
    ({"time_limit": None}, "time_limit", None),
    ({"retries": 0}, "retries", 0),
    ({"grace": 0}, "grace", 0),
    ({"stop_signal": "TERM"}, "stop_signal", "SIGTERM"),
    ({"no_preempt": False}, "preemptible", True),
    ({"fence": False}, "fence", False),
    ({"requires_approval": True}, "status", "blocked"),
    ({"nodes": 2, "any_gpu": True, "cpus": 0}, "replicas", 2),
    ({"after": []}, "after", ()),
    ({"after_any": []}, "after", ()),
    ({"script": "ls", "env": {"S": "{script}"}}, "script", "ls"),
    ({"after_failed": []}, "after", ()),
    ({"one_at_a_time": True}, "one_at_a_time", True),
    ({"output": "none"}, "output", None),
    ({"error": "{number}.err"}, "error", "{number}.err"),
    ({"append_output": True}, "append_output", True),
    ({"warn_signal": "none"}, "warn_signal", None),
    ({"warn_before": "5m"}, "warn_before", 300),
    ({"annotations": ["a=", "c=3"]}, "annotations", {"b": "2", "c": "3"}),
    ({"annotations": {}}, "annotations", {}),
    ({"at": ""}, "not_before", None),
    ({"window": "none"}, "window", None),
    ({"pass_env": []}, "pass_env", ()),
    ({"notify": []}, "notify", ()),
    ({"cwd": "/copy", "snapshot_of": "/tree"}, "snapshot_of", "/tree"),
    ({"cwd": "/c", "snapshot_of": "/t", "snapshot_words": {"true": "x"}}, "command", ("x",)),
    ({"cwd": "/c", "snapshot_of": "/t", "import_hook": "/c/h"}, "import_hook", "/c/h"),
]
REFUSED = [
    ({"devices": []}, "not a list of GPU indices"),
    ({"queue": ""}, "queue"),
    ({"script": ""}, "the script is empty"),
    ({"script": "ls"}, "nowhere in the command"),
    ({"node": ["nowhere"]}, "there is no node 'nowhere'"),
    ({"exclude_node": ["nowhere"]}, "there is no node 'nowhere'"),
    ({"output": "{nmber}.out"}, "did you mean 'number'"),
    ({"output": "none", "append_output": True}, "goes with output"),
    ({"warn_signal": "none", "warn_before": 5}, "goes with warn_signal"),
    ({"runner": ["os"]}, "not one of dibs's runners"),
    ({"terminal": [24, 80]}, "goes with interactive"),
    ({"interactive": True, "terminal": [0, 80]}, "rows and columns"),
    ({"interactive": True}, "cannot run again"),
    ({"name": ""}, "is empty"),
    ({"env": {}}, "would remove none"),
    ({"label": {"a": "b"}, "target": "local"}, "the target is local"),
    ({"time_limit": 0}, "write none"),
    ({"hardware_profile": "h100"}, "whose target is cloud"),
    ({"image": ""}, "Kubernetes"),
    ({"timezone": "Europe/Paris"}, "goes with at or window"),
    ({"pass_env": ["DIBS_TOKEN"]}, "was not kept"),
    ({"max_parallel": 2}, "is one job"),
    ({"git_root": "/tree"}, "whole hash"),
    ({"git_commit": HASH}, "goes with git_root"),
    ({"snapshot_words": {"true": "false"}}, "go with snapshot_of"),
    ({"cwd": "/c", "snapshot_of": "/t", "snapshot_sent": {"digest": "../1"}}, "snapshot_sent has"),
]
# These say how to treat the request, and are no property of a job.
ACTIONS = {"no_wait", "hold", "dry_run", "before"}


@pytest.fixture(scope="module")
def server(shared):
    shared.dibs("queue", "create", "other")
    shared.gate = shared.submit("true", at="+9h")
    yield shared
    shared.post("/api/v1/cancel", {"all": True})


def stored(server, job_id):
    """Every field of the job, of its request and of its payload."""
    job = server.sql(f"SELECT spec, payload_digest FROM jobs WHERE id = '{job_id}'")[0]
    spec = json.decode(job[0], type=JobSpec)
    body = server.sql(f"SELECT content FROM payloads WHERE digest = '{job[1]}'")[0][0]
    parts = (spec, json.decode(body, type=Payload), spec.request)
    return server.job(job_id) | {k: v for part in parts for k, v in structs.asdict(part).items()}


def change(server, how, body, expect=(200, 201), **options):
    job_id = server.submit("true", **FULL | {"after": [server.gate]} | options)
    before = stored(server, job_id)
    if how == "edit":
        reply = server.call("PATCH", f"/api/v1/jobs/{job_id}", body, expect)
        return before, reply.get("job", reply)
    server.cancel(job_id)
    return before, server.post(f"/api/v1/jobs/{job_id}/retry", body, expect=expect)


def test_the_tables_have_every_option():
    tried = {name for body, *_ in (*TAKEN, *REFUSED) for name in body}
    assert tried | ACTIONS == set(Edit.__struct_fields__)


@pytest.mark.parametrize("how", ["edit", "retry"])
@pytest.mark.parametrize(("body", "field", "value"), TAKEN, ids=str)
def test_a_value_that_is_accepted_takes_effect(server, how, body, field, value):
    before, reply = change(server, how, body)
    assert before[field] != value
    assert stored(server, reply["job_id"])[field] == value


@pytest.mark.parametrize("how", ["edit", "retry"])
@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=str)
def test_a_value_that_could_not_take_effect_is_refused(server, how, body, cause):
    assert cause in change(server, how, body, expect=400)[1]["detail"]


@pytest.mark.parametrize("how", ["edit", "retry"])
def test_a_request_for_approval_is_not_taken_back(server, how):
    reply = change(server, how, {"requires_approval": False}, 400, requires_approval=True)[1]
    assert "requires_approval: job" in reply["detail"]


def test_the_commands_and_the_sdk_lift_options(server):
    flags = ("--preemptible", "--no-fence", "--label", "none", "--time-limit", "none")
    flags += ("--pass-env", "none", "--resource", "none")
    edited, retried, by_sdk = (server.submit("true", **FULL) for _ in range(3))
    server.post("/api/v1/cancel", {"jobs": [retried, by_sdk]})
    server.dibs("edit", edited, *flags)
    lifted = {"no_preempt": False, "fence": False, "worker_labels": {}, "time_limit": "none"}
    client = dibs.Client(f"unix://{server.home}/dibs.sock")
    for job_id in (
        edited,
        server.json("retry", retried, *flags)["job_id"],
        client.job(by_sdk).retry(**lifted, pass_env=[], resources={}).id,
    ):
        job = stored(server, job_id)
        assert (job["preemptible"], job["fence"], job["time_limit"]) == (True, False, None)
        assert job["labels"] == job["pass_env"] == job["resources"] == ()
        assert (job["retries"], job["name"]) == (2, "old")


def test_no_limit_beats_a_queues_default_and_not_its_most(server):
    server.dibs("queue", "create", "gentle", "--default-time-limit", "1h")
    server.dibs("queue", "create", "strict", "--max-time-limit", "1h")
    job = server.submit("true", queue="gentle", at="+9h", time_limit=None)
    assert server.job(job)["time_limit"] == 3600
    path = f"/api/v1/jobs/{job}"
    for body in ({"time_limit": "none"}, {"retries": 1}):
        assert server.call("PATCH", path, body)["job"]["time_limit"] is None
    assert "max_time_limit" in server.call("PATCH", path, {"queue": "strict"}, 400)["detail"]


def test_a_removed_limit_and_a_lifted_fence_reach_the_jobs_keeper(server):
    worker = join(server, "w")
    targets = [
        {"target": target, "time_limit": "6s", "cpus": "100m"} for target in ("local", "worker")
    ]
    freed = []
    for options in targets:
        freed.append(job := server.gated(**options))
        server.call("PATCH", f"/api/v1/jobs/{job}", {"time_limit": "none"})
    for witness in [server.gated(**options) for options in targets]:
        assert "reached its time limit" in server.wait(witness)["error_message"]
    server.open_gate()
    assert [server.wait(job)["status"] for job in freed] == ["completed"] * 2

    server.limits(fence=True)
    jobs = [server.submit("true", target="worker", fence=fence) for fence in (None, False)]
    for job, is_fenced in zip(map(server.wait, jobs), (True, False), strict=True):
        ((parts,),) = server.sql(f"SELECT parts FROM attempts WHERE job_number = {job['id']}")
        assert ("lease" in parts) == is_fenced
    server.call("DELETE", "/api/v1/settings/fence")
    worker.kill()


def test_a_bare_number_is_seconds_and_the_reply_says_so(server, caplog):
    bare = ("--time-limit", "60", "--grace", "5", "--at", "+900")
    reply = server.json("submit", *bare, "--", "true")
    said = " ".join(reply["warnings"])
    assert [f"so it is {n} seconds" in said for n in (60, 5, 900)] == [True] * 3
    job = reply["job_id"]
    assert server.job(job)["time_limit"] == 60
    for words in (
        ("edit", job, "--time-limit", "90"),
        ("token", "create", "--expires-in", "90"),
        ("queue", "create", "short", "--max-time-limit", "90"),
        ("top", "--once", "--idle-after", "90"),
    ):
        assert server.dibs(*words).stderr.count("so it is 90 seconds") == 1
    assert "90 seconds" in server.post("/api/v1/tokens", {"expires_in": 90})["warnings"][0]
    assert "9000 seconds" in server.post("/api/v1/purge", {"older_than": 9000})["warnings"][0]

    client, hour = dibs.Client(f"unix://{server.home}/dibs.sock"), timedelta(hours=1)
    with caplog.at_level(logging.WARNING, "dibs"):
        client.submit(["true"], gpus=0, time_limit=hour, grace="0", at=hour)
        client.submit(["true"], gpus=0, time_limit=90, at=hour)
    assert [record.message.partition(";")[0] for record in caplog.records] == [
        "the time limit has no unit, so it is 90 seconds"
    ]


def test_a_setting_with_a_bare_number_is_said_to_be_seconds(lab):
    said = lab.dibs("limits", "set", "max_time_limit=48", "max_grace=1m", "max_attempts=2").stderr
    assert said.count("has no unit") == 1
    assert "max_time_limit has no unit, so it is 48 seconds" in said


def test_the_command_line_prints_a_refusal_as_simpletuners_route_answers_it(server):
    printed = server.json("submit", "--queue", "nowhere", "--", "true", code=1)
    answer = server.post("/api/queue/submit", {"command": ["true"], "queue": "nowhere"})
    assert printed == answer | {"gpu_fraction": None}  # which only native replies have
    assert (printed["success"], printed["status"]) == (False, "rejected")


def test_kubeflow_means_kubernetes_on_the_command_line_and_on_every_route(server):
    cause, body = "not connected to a Kubernetes cluster", {"target": "kubeflow"}
    assert cause in server.dibs("submit", "-t", "kubeflow", "--", "true", code=1).stderr
    assert cause in server.post("/api/v1/jobs", body | {"shell": "true"}, expect=400)["detail"]
    for how in ("edit", "retry"):
        assert cause in change(server, how, body, expect=400)[1]["detail"]
