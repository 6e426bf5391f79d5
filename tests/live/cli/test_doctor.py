"""`dibs doctor`, with each thing that it checks broken. It runs in this process, to be quick."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace
from unittest.mock import patch

import pynvml
import pytest
from click.testing import CliRunner

from dibs import home
from dibs.cli.machines.doctor import doctor
from dibs.doctor import clock, driver, server
from tests.support.fakes.nvml import FakeNvml, card
from tests.support.lab import eventually

NOBODY = 65534


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    fake = FakeNvml(tmp_path / "nvml.json")
    fake.set(card())
    fake.install(monkeypatch.setattr)
    monkeypatch.setattr(driver, "PCI_DEVICES", str(tmp_path / "pci"))
    return fake


@pytest.fixture
def examine(nvml, monkeypatch):
    """Gives the gravest finding of a check, on a machine that is otherwise sound."""
    monkeypatch.setattr(clock, "kernel_clock_state", lambda: 0)
    monkeypatch.setattr(server, "logout_warning", lambda: None)

    def examine(lab, check, **env):
        with patch.dict(os.environ, lab.env | {k: str(v) for k, v in env.items()}, clear=True):
            result = CliRunner().invoke(doctor, ["--format", "json"], catch_exceptions=False)
        report = json.loads(result.stdout)
        sound = "fail" not in [each["status"] for each in report["checks"]]
        assert (report["ok"], result.exit_code) == (sound, 0 if sound else 1)
        assert all((each["status"] == "ok") != bool(each["remedy"]) for each in report["checks"])
        own = [each for each in report["checks"] if each["check"] == check]
        return Found(**max(own, key=lambda each: ["ok", "warn", "fail"].index(each["status"])))

    return examine


class Found(SimpleNamespace):
    def expect(self, status, message, remedy=""):
        assert self.status == status, self
        assert message in self.message
        assert remedy in (self.remedy or "")
        return self

    def mend(self):
        """Runs the command that its remedy gives."""
        command = self.remedy.split("`")[1]
        subprocess.run(shlex.split(command.removeprefix("sudo ")), check=True)


def put_on_bus(folder, vendor, kind="0x030200"):
    (device := folder / "pci" / f"{vendor}-{kind}").mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")


def test_it_names_every_check_and_a_remedy_and_starts_no_server(idle):
    shown = idle.dibs("doctor", env={"DIBS_PORT": "eighty"}, code=1).stdout
    names = [line.split()[0] for line in shown.splitlines()[1:] if line[0] != " "]
    assert " ".join(dict.fromkeys(names)) == "options driver disk permissions clock server"
    assert "port must be a number" in shown
    assert "To mend it: correct it in" in shown
    assert not idle.home.exists()
    assert clock.kernel_clock_state() in range(-1, 6)


def test_the_driver(idle, examine, nvml, monkeypatch):
    examine(idle, "driver").expect("ok", "1 x NVIDIA H100")
    nvml.set(card(), card(bus=2, error="GPU_IS_LOST"))
    examine(idle, "driver").expect("fail", "GPU 1", "dmesg")
    nvml.set(card(), card(bus=2, slices=[]))
    examine(idle, "driver").expect("warn", "MIG is on", "make slices")

    nvml.set(driver=False)
    put_on_bus(idle.folder, "0x10de", kind="0x060400")  # a bridge
    examine(idle, "driver").expect("ok", "no GPUs")
    put_on_bus(idle.folder, "0x1002")
    examine(idle, "driver").expect("warn", "1 AMD card", "ROCm")
    put_on_bus(idle.folder, "0x10de")
    examine(idle, "driver").expect("fail", "1 NVIDIA card, but no NVIDIA driver", "modprobe")
    examine(idle, "driver", DIBS_SIMULATE_GPUS="t4:2").expect("ok", "2 x T4 (simulated)")

    nvml.set(card(hangs=True))
    with patch.object(driver, "PATIENCE_SECONDS", 0.05):
        examine(idle, "driver").expect("fail", "did not answer", "reboot")
    nvml.set(card())

    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    examine(idle, "driver").expect("fail", "mismatch", "upgraded under the running kernel")


@contextmanager
def mounted(folder, options):
    folder.mkdir(exist_ok=True)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"mode=700,{options}", "dibs", folder], check=True
    )
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(
    ("options", "check", "status", "message"),
    [
        ("size=2g", "disk", "ok", "free in"),
        ("size=500m", "disk", "warn", "only 500Mi free"),
        ("size=8m", "disk", "fail", "full"),
        ("size=2g,nr_inodes=20", "disk", "fail", "more files"),
        ("ro", "permissions", "fail", "read-only"),
    ],
)
def test_the_disk_of_the_home_and_of_the_logs(
    idle, examine, needs, options, check, status, message
):
    needs(os.geteuid() == 0, "root, to mount a small disk")
    roomy, disk = idle.folder / "roomy", idle.folder / "disk"
    with mounted(roomy, "size=2g"), mounted(disk, options):
        examine(idle, check, DIBS_HOME=disk / "new").expect(status, message)
        examine(idle, check, DIBS_HOME=roomy, DIBS_LOG_DIR=disk).expect(status, message)


def test_a_home_on_nfs(idle, examine, monkeypatch, needs):
    (table := idle.folder / "mounts").write_text(f"nas:/ {idle.work} nfs4 rw 0 0\n")
    monkeypatch.setattr(home, "MOUNT_TABLE", str(table))
    examine(idle, "disk", DIBS_HOME=idle.work).expect("fail", "nfs4", "a local disk")

    monkeypatch.setattr(home, "LOCAL_FALLBACK_ROOT", str(idle.folder))
    by_default = {"DIBS_HOME": "", "XDG_DATA_HOME": idle.work, "DIBS_URL": f"unix://{table}"}
    examine(idle, "disk", **by_default).expect("ok", "keeps this machine's jobs and logs in")
    needs(os.geteuid() == 0, "root, to give a folder away")
    (idle.folder / "dibs-0").mkdir()
    os.chown(idle.folder / "dibs-0", NOBODY, -1)
    examine(idle, "permissions", **by_default).expect("fail", "another account", "set DIBS_HOME")


def test_an_ordinary_account_is_told_of_a_home_that_is_closed_to_it(idle_team, needs):
    needs(os.geteuid() == 0, "root, to become another account")
    idle_team.home.mkdir(0o700)
    loaded = "import os, dibs.cli.machines.doctor, dibs.doctor.examine, dibs.cli.main"
    as_nobody = [sys.executable, "-c", f"{loaded}; os.setuid({NOBODY}); dibs.cli.main.main()"]
    shown = idle_team.dibs("doctor", program=as_nobody, code=1).stdout
    assert f"{idle_team.home} belongs to root" in shown
    assert f"this account cannot write to {idle_team.home}" in shown


def test_another_program_at_the_url_is_told_from_dibs(idle, examine):
    (idle.work / "healthz").write_text('{"status": "ok"}')
    handler = partial(SimpleHTTPRequestHandler, directory=idle.work)
    with HTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        found = examine(idle, "server", DIBS_URL=f"http://127.0.0.1:{web.server_port}")
    found.expect("fail", "not as a dibs server does", "correct DIBS_URL")


def test_permissions_are_mended_by_the_commands_that_it_gives(idle, examine, needs):
    needs(os.geteuid() == 0, "root, to give a file away")
    mine = home.Home(str(idle.folder / "a home"))
    mine.create()
    for path in (mine.database, mine.cloud_file):
        os.close(os.open(path, os.O_CREAT, 0o600))
    for spoil, status, message in [
        (lambda: os.chown(mine.database, NOBODY, -1), "fail", "dibs.db belongs to nobody"),
        (lambda: os.chmod(mine.path, 0o755), "warn", "can get into"),
        (lambda: os.chmod(mine.logs, 0o777), "fail", "can write to"),
        (lambda: os.chmod(mine.cloud_file, 0o644), "warn", "cloud.env holds secrets"),
    ]:
        spoil()
        examine(idle, "permissions", DIBS_HOME=mine.path).expect(status, message).mend()
        examine(idle, "permissions", DIBS_HOME=mine.path).expect("ok", "alone")
    examine(idle, "permissions", DIBS_HOME=f"{mine.database}/x").expect("fail", "not a folder")
    os.chmod(mine.path, 0o1777)
    examine(idle, "permissions", DIBS_HOME=mine.path).expect("fail", "shared", "inside it")


def test_the_clock(shared, idle, examine, monkeypatch):
    examine(shared, "clock").expect("ok", "as on the server")
    for shift, status, message in [(90, "warn", "ahead of"), (-7200, "fail", "2h behind")]:
        with patch.object(server, "time", SimpleNamespace(time=lambda s=shift: time.time() + s)):
            examine(shared, "clock").expect(status, message, "set-ntp")
    idle.home.mkdir()
    (idle.home / "dibs.db").touch()
    os.utime(idle.home / "dibs.db", (0, time.time() + 86400))
    examine(idle, "clock", DIBS_DB="").expect("fail", "set back")
    monkeypatch.setattr(clock, "kernel_clock_state", lambda: 5)
    examine(shared, "clock").expect("warn", "nothing keeps", "chrony")


def test_a_server_that_is_well_unknown_or_of_another_release(shared, examine, monkeypatch):
    examine(shared, "server").expect("ok", "is ready, and knows you")
    examine(shared, "driver").expect("ok", "2 x A100 (simulated)")
    examine(shared, "server", DIBS_URL="lab:8000").expect("fail", "must look like", "DIBS_URL")
    as_worker = {"DIBS_URL": shared.url, "DIBS_TOKEN": "dibsw_a_b"}
    examine(shared, "server", **as_worker).expect("fail", "token", "from an admin")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        away = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        examine(shared, "server", DIBS_URL=away).expect("fail", "refused", "start the server")
        examine(shared, "server", DIBS_URL=f"{away},{shared.url}").expect("warn", away)
    monkeypatch.setattr(server, "__version__", "9.9")
    examine(shared, "server").expect("warn", "this is 9.9", "restart")


@pytest.mark.postgres_only
def test_a_server_that_is_absent_frozen_without_its_database_or_killed(idle, examine, postgres):
    examine(idle, "server").expect("ok", "none runs")
    lab = idle.start(env={"CUDA_VISIBLE_DEVICES": "0"})
    examine(lab, "driver").expect("warn", "leaves it 1 of 4", "unset")
    os.kill(lab.server.pid, signal.SIGSTOP)
    with patch.object(server, "PATIENCE_SECONDS", 0.05):
        examine(lab, "server").expect("fail", "does not answer", f"kill -9 {lab.server.pid}")
    os.kill(lab.server.pid, signal.SIGCONT)
    postgres.stop()
    eventually(lambda: lab.http.get("/readyz").status_code == 503)
    examine(lab, "server").expect("fail", "database is away", "PostgreSQL")
    postgres.start()
    lab.kill()
    examine(lab, "server").expect("warn", "was killed", "starts it as it was")
