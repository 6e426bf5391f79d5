"""A root server, and real Unix accounts."""

import json
import os
import pwd
import socket
import subprocess

import pytest

from tests.support.lab import eventually, is_alive, read_pid
from tests.support.programs.predictor import CLOUD_CONFIG
from tests.support.terminals import UserTerminal


def change(*command):
    # Tests beside this one may be holding the lock on the account files.
    eventually(lambda: subprocess.run(command, capture_output=True).returncode == 0, command)


@pytest.fixture(scope="module")
def accounts():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this test needs root")
    ada, bob, group = (f"dibs-{name}-{os.getpid()}" for name in ("ada", "bob", "lab"))
    change("groupadd", group)
    change("useradd", "--no-create-home", "--groups", group, ada)
    change("useradd", "--no-create-home", bob)
    yield ada, bob, group
    for command in (["userdel", "--force", ada], ["userdel", "--force", bob], ["groupdel", group]):
        change(*command)


@pytest.fixture
def lab(accounts, idle_team):
    idle_team.team_socket = idle_team.folder / "run" / "team.sock"
    idle_team.env |= {"DIBS_DEFAULT_UNIX_USER": None, "DIBS_TEAM_SOCKET": idle_team.team_socket}
    lab = idle_team.start(env={"SERVER_SECRET": "root's own"})
    lab.ada = lab.add_user("ada", unix_user=accounts[0])
    lab.bob = lab.add_user("bob", unix_user=accounts[1])
    return lab


def attempt(person, script, **options):
    job = person.wait(person.shell(script, **options))
    return job["status"], person.log(job["job_id"]).decode()


def whoami_on(path, account):
    entry = pwd.getpwnam(account)
    os.seteuid(entry.pw_uid)
    try:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(path))
    finally:
        os.seteuid(0)
    with connection:
        connection.sendall(b"GET /api/v1/me HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


def test_a_job_runs_as_its_submitter_with_their_groups_and_cannot_get_root_back(lab, accounts):
    ada, _, group = accounts
    uid = pwd.getpwnam(ada).pw_uid
    status = lab.ada.output(lab.ada.shell("id -Gn; cat /proc/self/status"))
    assert status.splitlines()[0].split() == [ada, group]
    assert f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}" in status
    assert "CapPrm:\t0000000000000000" in status
    assert attempt(lab.ada, "echo ok >> /dev/stdout") == ("completed", "ok\n")
    env = lab.ada.environment_of()
    assert (env["USER"], env["HOME"], "SERVER_SECRET" in env) == (ada, f"/home/{ada}", False)
    # The keeper is used again, and must have all of its rights back.
    assert lab.output(lab.shell("id -u; id -G")) == subprocess.getoutput("id -u; id -G") + "\n"


def test_one_user_cannot_read_or_signal_anothers_job_nor_reach_the_servers_state(lab):
    secret = {"WANDB_API_KEY": "ada's secret"}
    job = lab.ada.shell("echo her output; echo $$ > pid; exec sleep 600", env=secret)
    pid = read_pid(lab.work / "pid")
    log = lab.job(job)["attempts"][0]["log_path"]
    for script in [
        f"cat {log}",
        f"cat /proc/{pid}/fd/1",
        f"cat /proc/{pid}/environ",
        f"kill {pid}",
        "kill $PPID",
        f"kill {lab.server.pid}",
        f"cat /proc/{lab.server.pid}/environ",
        f"cat {lab.home}/dibs.db",
        f"ls {lab.home}/run",
        f"test -w {lab.home}/dibs.sock",
        "ls /proc/$PPID/fd",
    ]:
        status, output = attempt(lab.bob, script)
        assert (status, "her output" in output, "secret" in output) == ("failed", False, False), (
            script
        )
    assert attempt(lab.bob, "ls /proc/$$/fd") == ("completed", "0\n1\n2\n")
    assert is_alive(pid)
    assert attempt(lab.ada, f"kill -0 {pid}")[0] == "completed"
    lab.ada.cancel(job)
    eventually(lambda: not is_alive(pid))


def test_an_account_that_is_made_again_is_not_the_old_user_until_an_admin_says_so(lab, request):
    name, uid = f"dibs-cy-{os.getpid()}", 200_000 + 2 * os.getpid()

    def make(uid):
        change("useradd", "--no-create-home", "--no-log-init", "--uid", str(uid), name)

    make(uid)
    request.addfinalizer(lambda: change("userdel", "--force", name))
    cy = lab.add_user("cy", "admin", unix_user=name)
    job = cy.shell("id -u", hold=True)
    change("userdel", "--force", name)
    try:
        eventually(lambda: name in lab.dibs("audit", "--action", "user.unlink").stdout)
    finally:
        make(uid)
    assert "which was removed" in whoami_on(lab.team_socket, name)["detail"]
    assert lab.dibs("user", "relink", "cy").stdout.split()[-1] == name
    assert whoami_on(lab.team_socket, name)["name"] == "cy"

    lab.kill()
    change("usermod", "--uid", str(uid + 1), name)
    lab.restart()
    cy.post(f"/api/v1/jobs/{job}/release")
    assert "dibs user relink cy" in lab.dibs("why", job).stdout
    assert f"now has the uid {uid + 1}" in whoami_on(lab.team_socket, name)["detail"]
    assert f"the account {name}" in lab.dibs("user", "list").stdout
    lab.dibs("user", "relink", "--all")
    assert cy.output(job) == f"{uid + 1}\n"
    assert "Nobody has" in lab.dibs("user", "relink", "--all").stdout


def test_rights_are_dropped_before_the_directory_is_entered(lab):
    inside = lab.folder / "private" / "open"
    inside.mkdir(parents=True)
    inside.chmod(0o777)
    inside.parent.chmod(0o700)
    job = lab.ada.wait(lab.ada.submit("ls", cwd=str(inside)))
    assert f"cannot enter the working directory {inside}" in job["error_message"]


def test_a_config_takes_in_only_files_that_its_submitter_may_read(lab):
    private = lab.folder / "private"
    private.mkdir(0o700)
    (private / "data.json").write_text("root's secret")
    command = ["sh", "-c", "cat {dir}/*; ls -ld {dir}"]
    folder = lab.write_config("c", {"command": command, "data_backend_config": "data.json"})
    (folder / "config.env").symlink_to(private / "data.json")
    (lab.work / "data.json").symlink_to(private / "data.json")
    for cwd in (lab.work, private):
        job = lab.ada.post("/api/v1/jobs", {"config_name": "c", "cwd": str(cwd)})["job_id"]
        lab.wait(job)
        assert b"root's secret" not in lab.log(job)

    (folder / "extra").mkdir()
    (folder / "extra" / "data.json").touch()
    through = {"config_name": "c", "dry_run": True, "cwd": f"{private}/../home/config/c/extra"}
    assert "was not found" in str(lab.ada.post("/api/v1/jobs", through)["warnings"])

    (folder / "data.json").write_text("for everyone")
    job = lab.ada.post("/api/v1/jobs", {"config_name": "c"})["job_id"]
    output = lab.output(job)
    assert "for everyone" in output
    snapshot = output.split()[-1]
    assert attempt(lab.bob, f"cat {snapshot}/config.json")[0] == "failed"
    lab.ada.call("DELETE", f"/api/v1/jobs/{job}")
    eventually(lambda: not os.path.exists(snapshot))


def test_a_user_without_an_account_is_refused_unless_there_is_a_default(lab):
    eve = lab.add_user("eve", "admin")
    assert "has no Unix account" in eve.dibs("submit", "--", "id", code=1).stderr
    lab.limits(default_unix_user="nobody")
    assert eve.output(eve.submit("id", "-un")) == "nobody\n"

    blocker, waiting = lab.gated(gpus=4), eve.submit("id", "-un", gpus=1)
    lab.limits(default_unix_user=None)
    lab.open_gate()
    lab.wait(blocker)
    assert lab.reason(waiting) == "no_account"


def test_the_team_socket_knows_linked_accounts_and_outlasts_the_server(lab, accounts):
    ada, bob, _ = accounts
    assert whoami_on(lab.team_socket, ada)["name"] == "ada"
    assert whoami_on(lab.team_socket, "root")["owner"]
    assert "linked to no user" in whoami_on(lab.team_socket, "nobody")["detail"]
    lab.add_user("twin", "admin", unix_user=bob)
    assert "several users" in whoami_on(lab.team_socket, bob)["detail"]
    lab.stop()
    assert lab.team_socket.exists()
    lab.start()
    lab.dibs("user", "disable", "ada")
    assert "disabled" in whoami_on(lab.team_socket, ada)["detail"]


@pytest.mark.sqlite_only
def test_a_cloud_jobs_paths_are_looked_for_with_its_submitters_rights(accounts, cloudy):
    ada = cloudy.add_user("ada", unix_user=accounts[0])
    (cloudy.work / "lab" / "base").mkdir(parents=True)
    values = {"pretrained_model_name_or_path": "lab/base", "hf_token": None}
    cloudy.write_config("based", CLOUD_CONFIG | values)
    cloudy.write_config("roots", CLOUD_CONFIG)
    assert "holds a secret (hf_token)" in ada.in_cloud("roots")["error"]
    assert "names a local file" in ada.in_cloud("based", cwd=str(cloudy.work))["error"]
    (cloudy.work / "lab").chmod(0o700)
    assert ada.in_cloud("based", cwd=str(cloudy.work))["success"]


def test_a_snapshot_that_the_jobs_account_cannot_enter_is_refused_at_once(lab):
    (copy := lab.work / "copy").mkdir(0o700)
    body = {"command": ["true"], "cwd": str(copy), "snapshot_of": str(lab.work)}
    refusal = lab.ada.call("POST", "/api/v1/jobs", body, expect=(400, 422))
    assert "cannot enter the snapshot" in refusal["detail"]


def test_a_terminal_and_a_command_beside_a_job_are_its_accounts(lab, accounts):
    ada, _, group = accounts
    line = "echo $(id -un) $(id -Gn) $(stat -c %U $(tty)) > /dev/tty; read _"
    job = UserTerminal(lab.ada, "run", "-i", "-n", "mine", "--shell", line)
    job.shows(f"{ada} {ada} {group} {ada}")
    job_id = lab.get("/api/v1/lookup", job="mine")["job_id"]
    # Even the admin's command gets no more than the job has.
    line = "id -un > /dev/stdout; grep Uid /proc/self/status; kill -0 $PPID; ls /proc/self/fd"
    ran = lab.dibs("exec", job_id, "--shell", line)
    uid = str(pwd.getpwnam(ada).pw_uid)
    assert ran.stdout.split() == [ada, "Uid:", *[uid] * 4, "0", "1", "2", "3"]
    assert "not permitted" in ran.stderr
    for command in (["attach", job_id], ["exec", job_id, "--", "id"]):
        assert job_id in lab.bob.dibs(*command, code=1).stderr
    job.type("\r").ends()


def test_a_result_is_its_owners_alone_and_is_read_with_their_rights(lab):
    (secret := lab.work / "secret.json").write_text('{"of": "root"}')
    secret.chmod(0o600)
    writing = """echo '{"n": 1}' > $DIBS_RESULT; echo $DIBS_RESULT; echo $$ > pid; """
    job = lab.ada.shell(writing + "until [ -e gate ]; do sleep 0.1; done")
    read_pid(lab.work / "pid")
    path = lab.ada.log(job).decode().strip()
    assert b"Permission denied" in lab.log(lab.wait(lab.bob.shell(f"cat {path}"))["job_id"])
    lab.open_gate()
    assert lab.ada.wait(job)["result"] == {"n": 1}
    linked = lab.ada.wait(lab.ada.shell(f"ln -s {secret} $DIBS_RESULT"))
    closed = lab.ada.wait(lab.ada.shell("echo {} > $DIBS_RESULT; chmod 0 $DIBS_RESULT"))
    assert (linked["result"], closed["result"]) == (None, None)
    assert "symbolic link" in linked["result_error"]
    assert "Permission denied" in closed["result_error"]
    folder = os.path.dirname(path)
    assert os.listdir(folder) == []
    os.chown(folder, 0, 0)  # as if another account had been the first to make it
    os.chmod(folder, 0o777)
    elsewhere = lab.ada.wait(lab.ada.shell("echo {} > $DIBS_RESULT; echo $DIBS_RESULT"))
    assert elsewhere["result"] == {}
    assert folder.encode() not in lab.log(elsewhere["job_id"])
    os.rmdir(folder)
