"""The units that dibs prints, under a real systemd."""

import json
import os
import signal

import pytest

from dibs.client import background
from dibs.home import Home, read_server_lock
from tests.support.lab import GATED, eventually, is_alive
from tests.support.programs.systemd import Systemd, can_run

pytestmark = pytest.mark.sqlite_only  # a unit holds no password


@pytest.fixture
def systemd(idle, needs):
    needs(can_run(), "root, systemd and a cgroup to write in")
    with Systemd(idle) as manager:
        manager.enable("dibs", manager.dibs("server", "unit", "--simulate-gpus", "t4:2").stdout)
        yield manager


def holder(lab):
    return read_server_lock(str(lab.home / "server.lock"))[1]


def test_the_unit_keeps_its_server_and_its_job_whoever_stops_or_starts_it(idle, systemd):
    def kill():
        os.kill(pid := holder(idle)["pid"], signal.SIGKILL)
        eventually(lambda: not is_alive(pid))

    systemd.control("start", "dibs")
    idle.attach(holder(idle)["url"])  # at once, since it says when it is ready
    job = idle.submit("sh", "-c", f"echo up; {GATED}", "gate", 7, gpus=2)
    eventually(lambda: idle.log(job))
    for upset in (
        lambda: systemd.control("restart", "dibs"),
        lambda: systemd.control("stop", "dibs"),
        lambda: systemd.dibs("server", "restart"),
        kill,
    ):
        before = holder(idle)["pid"]
        upset()
        assert "running" in systemd.dibs("list").stdout
        assert before != holder(idle)["pid"] == systemd.main_pid("dibs")
    idle.attach(holder(idle)["url"])
    idle.open_gate()
    assert [attempt["exit_code"] for attempt in idle.wait(job)["attempts"]] == [7]


def test_flags_are_refused_and_a_failure_is_named_until_the_unit_is_disabled(idle, systemd):
    pid = json.loads(systemd.dibs("server", "start", "--format", "json").stdout)["pid"]
    for word in ("start", "restart"):
        refusal = systemd.dibs("server", word, "--no-local-jobs", code=1).stderr
        assert "config.toml" in refusal
        assert "dibs.service" in refusal
    no_bus = systemd.dibs("server", "restart", env={"XDG_RUNTIME_DIR": None}, code=1)
    assert "dibs.service did not stop" in no_bus.stderr
    assert systemd.main_pid("dibs") == pid
    unheard = {"DIBS_TLS_KEY": "/gone", "DIBS_TLS_CERT": "/gone"}
    assert "ignores your DIBS_TLS" in systemd.dibs("server", "restart", env=unheard).stderr

    systemd.dibs("server", "stop")
    (idle.home / "config.toml").write_text("nonsense")
    assert "journalctl --user -u dibs.service" in systemd.dibs("list", code=1).stderr

    systemd.dibs("server", "stop")
    assert systemd.control("is-active", "dibs", code=None).stdout in ("inactive\n", "failed\n")

    systemd.control("disable", "dibs")
    (idle.home / "config.toml").unlink()
    systemd.dibs("server", "start", "--no-local-jobs")
    assert (systemd.main_pid("dibs"), holder(idle)["background"]) == (0, True)


def test_a_workers_unit_leaves_its_job_running_and_is_not_taken_for_a_server(idle, systemd):
    systemd.control("start", "dibs")
    idle.attach(holder(idle)["url"])
    token = idle.json("node", "add", "box")["token"]
    flags = ["--orchestrator-url", idle.url, "--worker-token", token, "--persistent"]
    systemd.enable("box", systemd.dibs("worker", *flags, "--unit").stdout)
    systemd.control("start", "box")
    job = idle.submit("sh", "-c", f"echo up; {GATED}", "gate", 7, target="worker")
    eventually(lambda: idle.log(job))
    systemd.control("restart", "box")
    idle.open_gate()
    assert [attempt["exit_code"] for attempt in idle.wait(job)["attempts"]] == [7]

    systemd.control("disable", "--now", "dibs")
    assert "systemd unit" not in systemd.dibs("list").stderr


def test_a_command_uses_the_foreground_server_that_beat_its_own_to_the_lock(idle, monkeypatch):
    spawn = background._spawn
    monkeypatch.setattr(background, "_spawn", lambda *args: idle.start() and spawn(*args))
    assert background.start_server(Home(str(idle.home)), [], idle.env, print) is None
    assert holder(idle)["pid"] == idle.server.pid


def test_a_stopped_servers_database_is_the_one_in_its_unit(idle, systemd):
    other = idle.folder / "other.db"
    systemd.enable("dibs", systemd.dibs("server", "unit", "--db", other).stdout)
    systemd.dibs("server", "start")
    assert systemd.dibs("server", "stop").stderr == ""
    assert f"Copied {other}" in systemd.dibs("server", "backup", "copy.db").stdout


def test_a_unit_keeps_the_gpus_that_were_left_out_and_names_the_secrets_that_it_lacks(idle):
    idle.start(env={"CUDA_VISIBLE_DEVICES": "2,3"})
    secrets = {"https_proxy": "http://ada:hunter2@proxy", "REPLICATE_API_TOKEN": "hunter2"}
    done = idle.dibs("server", "unit", env=secrets | {"REQUESTS_CA_BUNDLE": "/ca.pem"})
    assert 'Environment="CUDA_VISIBLE_DEVICES=2,3"' in done.stdout
    assert 'Environment="REQUESTS_CA_BUNDLE=/ca.pem"' in done.stdout
    assert "hunter2" not in done.stdout + done.stderr
    assert all(name in done.stderr for name in secrets)
    assert "DIBS_SIMULATE_GPUS, CUDA_VISIBLE_DEVICES" in idle.dibs("server", "stop").stderr
