"""Probes, metrics and structured logs, on real servers."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import yaml

from tests.support.lab import ROOT, eventually
from tests.support.programs.postgres import PASSWORD
from tests.support.workers import join


def probes(lab):
    """Whether the probes of deploy/server.yaml pass, for liveness and for readiness."""
    _, deployment, _ = yaml.safe_load_all((ROOT / "deploy" / "server.yaml").read_text())
    (server,), passed = deployment["spec"]["template"]["spec"]["containers"], []
    assert server["startupProbe"]["exec"] == server["livenessProbe"]["exec"]
    for kind in ("livenessProbe", "readinessProbe"):
        _, *words = server[kind]["exec"]["command"]
        passed.append(subprocess.run([sys.executable, "-S", *words], env=lab.env).returncode == 0)
    return passed


def readiness(lab):
    reply = lab.http.get("/readyz")
    return "ready" if reply.status_code == 200 else reply.json()["code"]


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.postgres_only
def test_a_standby_and_a_server_without_its_database_are_alive_and_not_ready(idle, postgres):
    lab = idle.start("--log-format", "json")
    second = lab.beside().start()
    assert (probes(lab), probes(second)) == ([True, True], [True, False])
    assert (readiness(second), second.get("/metrics", expect=503)["code"]) == ("standby",) * 2
    second.stop()

    postgres.stop()
    eventually(lambda: readiness(lab) == "database_away")
    assert probes(lab) == [True, False]
    assert str(postgres.port) not in lab.http.get("/readyz").text
    postgres.start()
    eventually(lambda: readiness(lab) == "ready")
    assert "error" in {entry["level"] for entry in entries(lab.server_output)}
    assert PASSWORD not in lab.server_output


@pytest.mark.sqlite_only
def test_the_first_scrape_loads_the_library_and_gets_the_format_that_it_asks_for(idle):
    lab = idle.start(env={"PYTHONPROFILEIMPORTTIME": 1})
    lab.wait(lab.submit("true"))
    health = lab.call("GET", "/healthz", headers={"host": "10.1.2.3", "x-forwarded-for": "x"})
    assert datetime.fromisoformat(health["time"]) <= datetime.now(UTC)
    assert "prometheus_client" not in lab.server_output
    assert "submitted" not in lab.server_output

    plain = lab.http.get("/metrics")
    assert "prometheus_client" in lab.server_output
    assert plain.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert 'dibs_queue_ended_jobs_total{queue="default",status="completed"} 1.0' in plain.text
    assert "\nprocess_resident_memory_bytes " in plain.text
    newer = lab.http.get("/metrics", headers={"accept": "application/openmetrics-text"})
    assert newer.headers["content-type"].startswith("application/openmetrics-text")
    assert newer.text.endswith("# EOF\n")


def test_json_logs_of_server_and_worker_tell_a_jobs_story_and_no_secret(idle_team):
    lab = idle_team.start(env={"DIBS_LOG_FORMAT": "json"})
    ada, worker = lab.add_user("ada"), join(lab, "box", "--log-format", "json", "--shared-fs")
    job_id = ada.submit("./hush-program", "hush-argument", env={"KEY": "hush"}, target="worker")
    ada.wait(job_id)
    lab.stop()
    worker.agent.terminate()
    worker.agent.wait()

    logged = entries(lab.server_output)
    story = [entry for entry in logged if entry.get("job_id") == job_id]
    assert [entry["event"] for entry in story] == ["submitted", "started", "failed"]
    assert (story[0]["user"], story[1]["nodes"]) == ("ada", ["box"])
    assert story[2]["outcome"] == "launch_failed"
    assert ("user.add", "ada") in [(entry.get("event"), entry.get("target")) for entry in logged]
    there = [entry["event"] for entry in entries(worker.output) if entry.get("job_id") == job_id]
    assert there == ["started", "ended"]
    written = lab.server_output + worker.output
    assert [secret for secret in ("hush", ada.token, worker.token) if secret in written] == []


def test_a_server_that_cannot_start_says_so_in_its_logs_format(idle):
    (blocked := idle.work / "file").touch()
    flags = ("server", "run", "--log-dir", blocked / "logs")
    (last,) = entries(idle.dibs(*flags, "--log-format", "json", code=1).stderr)
    assert (last["level"], "cannot keep logs" in last["message"]) == ("critical", True)
    assert "text or json" in idle.dibs(*flags, env={"DIBS_LOG_FORMAT": "xml"}, code=1).stderr
