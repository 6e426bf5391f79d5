"""Commands that run beside a job."""

import random
import sys
import time

import psutil
import pytest

import dibs
from dibs.client.connection import Connection
from dibs.client.endpoint import parse_url
from dibs.client.streams.outgoing import OutgoingInput
from dibs.client.streams.side_command import run_beside
from tests.support.lab import GATED, Lab, eventually, is_alive, read_pid
from tests.support.terminals import UserTerminal
from tests.support.workers import join

BYTES = random.Random(2).randbytes(5 * 2**20)
# It leaves a daemon, which ignores every polite signal and has left its session.
STUBBORN = "(setsid sh -c 'trap \"\" HUP TERM; echo $$ > $0; exec sleep 600' $0 &); exec sleep 600"


@pytest.fixture(scope="module")
def client(shared):
    join(shared, "w")
    return dibs.Client(f"unix://{shared.home}/dibs.sock")


@pytest.mark.parametrize("target", ["local", "worker"])
def test_a_command_has_what_the_job_has_and_its_own_output_and_exit_code(shared, client, target):
    options = {"devices": [1], "env": {"A": "é"}, "rlimits": {"nofile": 321}, "umask": 0o27}
    job = client.job(shared.gated(target, target=target, **options))
    line = "echo $A $B $CUDA_VISIBLE_DEVICES $PWD $(ulimit -n) $(umask); cat; echo no >&2; exit 7"
    ran = job.exec(line, shell=True, env={"B": "b"}, input=BYTES)
    assert (ran.returncode, ran.stderr) == (7, b"no\n")
    assert ran.stdout == f"é b 1 {shared.work} 321 0027\n".encode() + BYTES
    missing = job.exec(["nonesuch"])
    assert (missing.returncode, missing.stderr) == (127, b"dibs: command not found: nonesuch\n")
    assert job.exec("kill -9 $$", shell=True).returncode == -9
    assert job.exec(["cat"]).stdout == b""
    with pytest.raises(dibs.NotFound, match="no rank 1"):
        job.exec(["true"], rank=1)
    for command, env in ((["echo", 1], None), (["true"], {"A": 1})):
        with pytest.raises(dibs.Invalid, match="must be strings"):
            job.exec(command, env=env)
    later = client.job(shared.submit("sleep", "600", at="+1h"))
    with pytest.raises(dibs.WaitTimeout, match="not started"):
        later.exec(["true"], timeout=0.05)
    later.cancel()

    shared.open_gate(target)
    assert shared.output(job.id) == ""
    with pytest.raises(dibs.WrongState, match="not running"):
        job.exec(["true"])
    audited = [each["detail"] for each in shared.get("/api/v1/audit", action="job.exec")["entries"]]
    assert any(detail.endswith("nonesuch") for detail in audited)


def test_a_command_ends_with_its_client_or_with_the_job_and_is_no_leftover(shared, client):
    job = client.job(shared.gated("end"))
    killed, outlived = (
        shared.popen("exec", job.id, "--", "sh", "-c", STUBBORN, name) for name in ("p1", "p2")
    )
    first, second = (read_pid(shared.work / name) for name in ("p1", "p2"))
    keeper = [each.name() for each in psutil.Process(first).parents()[:2]]
    assert keeper == ["dibs-exec", "dibs-keeper"]  # which makes its GPU use the job's
    killed.kill()
    eventually(lambda: not is_alive(first))
    with pytest.raises(dibs.WaitTimeout):
        job.exec(["sleep", "600"], timeout=0.2)
    hog = "import time; held = b'x' * 200_000_000; time.sleep(600)"
    shared.popen("exec", job.id, "--", sys.executable, "-Sc", hog)
    eventually(lambda: (job.peak_memory or 0) > 190_000_000)

    shared.open_gate("end")
    ended = shared.wait(job.id)
    assert (ended["status"], is_alive(second), shared.log(job.id)) == ("completed", False, b"")
    assert "leftovers" not in [event["kind"] for event in ended["events"]]
    assert (outlived.wait(), "the job has ended" in outlived.stderr.read()) == (129, True)


def test_the_commands_work_from_a_terminal_and_from_pipes(shared):
    job = shared.gated("cli")
    shell = UserTerminal(shared, "exec", "-i", job)
    shell.type("echo $TERM $DIBS_JOB_ID\r").shows(f"xterm-256color {job}").resize(30, 90)
    eventually(lambda: "30 90" in shell.type("stty size\r").text)
    shell.type("exit 5\r").ends(5)
    ran = shared.dibs("exec", "-i", job, "--shell", "tac; echo e >&2", input="a\nb\n")
    assert (ran.stdout, ran.stderr) == ("b\na\n", "e\n")
    assert "dibs exec -i" in shared.dibs("attach", job, code=1).stderr
    shared.open_gate("cli")
    assert shared.output(job) == ""


def test_only_a_bare_shell_starts_on_a_worker_that_lacks_its_directory(shared, client):
    run = ("run", "-i", "-t", "worker", "--cwd", "/not/mounted")
    failed = UserTerminal(shared, *run, "--", "true")
    shell = UserTerminal(shared, *run).shows("has no /not/mounted", "attached")
    shell.type("exit 4\r").ends(4)
    assert shared.get("/api/v1/lookup", job="shell")["command"] == ["/bin/bash"]
    assert (failed.ends(126).raw.count(b"cannot enter"), b"--snapshot" in failed.raw) == (1, True)


def test_a_keeper_is_reached_in_a_deep_home_and_again_once_its_socket_is_cleared_away(tmp_path):
    lab = Lab(tmp_path, home=tmp_path / ("deep" * 40) / "home")
    try:
        job = dibs.Client(f"unix://{lab.start().home}/dibs.sock").job(lab.gated())
        assert list(lab.home.glob("run/*.sock")) == []
        for _ in range(2):
            assert job.exec(["echo", "in"]).stdout == b"in\n"
            (socket,) = lab.home.glob("run/*.sock")
            assert socket.stat().st_mode & 0o077 == 0
            socket.unlink()
    finally:
        lab.close()


def test_a_job_under_a_keeper_of_the_first_release_is_refused_and_unharmed(idle, released_source):
    idle.start(env={"PYTHONPATH": released_source})
    body = {"command": ["sh", "-c", f"echo up; {GATED}", "gate", "0"], "cwd": str(idle.work)}
    job = idle.post("/api/queue/submit", body)["job_id"]
    eventually(lambda: idle.log(job))
    idle.kill()
    assert "earlier release" in idle.start().dibs("exec", job, "--", "true", code=1).stderr
    idle.open_gate()
    assert idle.output(job) == "up\n"


def test_a_command_that_leaves_input_unread_loses_no_output_to_a_slow_reader(shared, client):
    job = shared.gated("unread", target="local")
    endpoint = parse_url(f"unix://{shared.home}/dibs.sock", "the URL")
    connection = Connection([endpoint], print, may_start=False)
    outgoing, output = OutgoingInput(), bytearray()
    outgoing.add(BYTES)

    def take_slowly(_, data):
        output.extend(data)
        time.sleep(len(data) / 2e7)

    request = {"command": ["head", "-c", "4000000", "/dev/zero"]}
    end = run_beside(connection, job, 0, request, outgoing, take_slowly)
    assert (end.exit_code, len(output)) == (0, 4_000_000)
    shared.open_gate("unread")
