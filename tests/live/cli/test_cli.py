"""The commands and their conventions."""

import fcntl
import os
import pty
import shlex
import shutil
import signal
import struct
import sys
import termios
from contextlib import suppress

import click
import pytest

from dibs.cli.main import dibs
from tests.support.lab import eventually, is_alive, read_pid

LIFT = "dibs limits set local_job_max_concurrent=none"


def on_terminal(lab, *args, columns=80, typed="", **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    os.write(ours, typed.encode())
    lab.popen(*args, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm", **env})
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    return shown.decode()


def every_command(group=dibs, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from every_command(command, (*path, name))


def test_every_commands_help_has_an_example_of_it():
    for path, command in every_command():
        assert "Example" in command.help
        assert f"dibs {' '.join(path)}" in command.help.partition("Example")[2]


def test_when_the_job_limit_is_the_obstacle_the_way_to_lift_it_is_printed_and_works(lab):
    lab.limits(local_job_max_concurrent=1)
    lab.gated(gpus=1)
    assert LIFT in lab.dibs("submit", "-g", "3", "-n", "second", "--", "true").stdout
    assert LIFT in lab.dibs("why", "second").stdout
    assert LIFT not in lab.dibs("submit", "-g", "4", "--", "true").stdout
    lab.dibs(*LIFT.split()[1:])
    lab.dibs("wait", "second")
    assert lab.json("limits", "reset", "local_job_max_concurrent")["local_job_max_concurrent"] == 1


def test_submit_says_when_a_job_got_no_gpus_and_that_gpus_are_simulated(shared):
    assert "gets no GPUs" in shared.dibs("submit", "--", "true").stderr
    assert "(simulated)" in shared.dibs("run", "-g", "1", "--", "true").stderr


def test_dry_run_and_no_wait_leave_no_job_behind(lab):
    assert "would start now on GPU 0, 1" in lab.dibs("run", "-g2", "--dry-run", "--", "true").stdout
    lab.gated(gpus=4)
    assert "would wait" in lab.dibs("submit", "-g1", "--dry-run", "--", "true").stdout
    assert lab.json("submit", "-g1", "--no-wait", "--", "true", code=1)["status"] == "rejected"
    assert len(lab.json("list")) == 1


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137), ("exec nope", 127)]
)
def test_run_exits_with_the_jobs_code(shared, script, code):
    assert shared.dibs("run", "--shell", f"echo out; {script}", code=code).stdout.startswith(
        "out\n"
    )


def test_run_says_why_it_waits_and_ctrl_c_cancels(lab):
    lab.gated("first", gpus=4)
    script = "trap 'echo bye; exit' TERM; echo hi; while :; do sleep 0.02; done"
    running = lab.popen("run", "-g1", "-n", "it", "--shell", script)
    assert "it needs 1 GPU, and 0 of 4 are free" in running.stderr.readline()
    lab.open_gate("first")
    assert running.stdout.readline() == "hi\n"
    running.send_signal(signal.SIGINT)
    assert (running.stdout.read()[-4:], running.wait(30)) == ("bye\n", 130)
    assert lab.status("it") == "cancelled"


@pytest.mark.parametrize("loss", ["hangup", "closed pipe"])
def test_a_lost_terminal_only_detaches(lab, loss):
    script = "until [ -e gate ]; do echo tick; sleep 0.02; done"
    running = lab.popen("run", "-n", "it", "--shell", script)
    running.stdout.readline()
    running.send_signal(signal.SIGHUP) if loss == "hangup" else running.stdout.close()
    assert running.wait(30) == (-signal.SIGHUP if loss == "hangup" else 0)
    lab.open_gate()
    assert lab.wait("it")["status"] == "completed"


def test_wait_succeeds_only_if_all_completed(roomy):
    good, bad, slow = roomy.submit("true"), roomy.submit("false"), roomy.gated()
    roomy.dibs("wait", good)
    assert f"{bad} failed: exit code 1" in roomy.dibs("wait", bad, good, code=1).stdout
    assert slow in roomy.dibs("wait", "--all", "--timeout", "0.2s", code=1).stderr
    roomy.open_gate()
    assert f"{bad} failed" in roomy.dibs("wait", "--all", code=1).stdout
    assert roomy.status(slow) == "completed"


def test_a_job_goes_by_a_unique_prefix_or_name(lab):
    odd = lab.submit("true", name="runs/é ?#%")
    twins = [lab.submit("true", name="twin") for _ in range(2)]
    assert [lab.json("show", word)["job_id"] for word in (odd[:6], "runs/é ?#%")] == [odd, odd]
    refusal = lab.dibs("cancel", "twin", code=1).stderr
    assert all(twin in refusal for twin in twins)
    assert "no job 'zzz'" in lab.dibs("logs", "zzz", code=1).stderr


def test_a_retry_takes_over_the_name(shared):
    shared.wait(shared.submit("false", name="again"))
    retried = shared.json("retry", "again")["job_id"]
    assert shared.wait("again")["job_id"] == retried


def test_a_plain_list_starts_with_what_runs_however_long_the_backlog(lab):
    running, first, *_ = [lab.gated(gpus=4) for _ in range(55)]
    assert [row.split()[0] for row in lab.dibs("list").stdout.splitlines()[1:3]] == [running, first]


def test_submit_warns_of_what_would_go_wrong_later(shared):
    flags = ("--dry-run", "--env", "CUDA_VISIBLE_DEVICES=1", "--")
    said = shared.dibs("submit", *flags, "pyhton").stderr
    assert ("no program 'pyhton'" in said, "--devices chooses" in said) == (True, True)
    assert shared.dibs("submit", "--dry-run", "-g0", "--", "true").stderr == ""


def test_a_closed_standard_output_is_not_an_error(shared):
    assert shared.dibs("list", preexec_fn=lambda: os.close(1)).stderr == ""


def test_list_filters_and_picks_fields(lab):
    failed = lab.wait(lab.submit("false", name="bad"))["job_id"]
    running, waiting = lab.gated(gpus=4), lab.gated(gpus=1)

    def listed(*flags):
        return [job["job_id"] for job in lab.json("jobs", "list", *flags)]

    assert listed() == listed("--queue", "default") == [waiting, running, failed]
    assert listed("--status", "queued") == listed("-s", "pending") == listed("-l", "1") == [waiting]
    assert listed("--user", "somebody") == []
    table = lab.dibs("list", "-s", "failed", "-o", "job_id,status,metadata.run_name").stdout
    assert table.splitlines()[1].split() == [failed, "failed", "bad"]
    assert "did you mean 'status'" in lab.dibs("list", "-o", "staus", code=2).stderr
    assert lab.json("status") == lab.get("/api/queue/stats")


def test_show_tells_the_whole_story(shared):
    job_id = shared.wait(shared.shell("exit 4", gpus=1, retries=1))["job_id"]
    job = shared.json("jobs", "get", job_id)
    fields = {"number", "nodes", "gpus", "started_at", "ended_at", "exit_code", "signal", "outcome"}
    assert [attempt.keys() >= fields for attempt in job["attempts"]] == [True, True]
    assert [(event["kind"], event["actor"]) for event in job["events"]] == [
        ("submitted", job["user"]),
        *((kind, "dibs") for kind in ("started", "requeued", "started", "failed")),
    ]
    assert "exit code 4; retry 1 of 1" in shared.dibs("show", job_id).stdout


def test_retry_keeps_the_job_but_for_the_options_given(shared):
    script = "echo $A $B $CUDA_VISIBLE_DEVICES; exit $B"
    flags = ("-g", "1", "--env", "B=1", "--time-limit", "1h", "--shell", script)
    first = shared.json("submit", *flags, env={"A": "kept"})["job_id"]
    shared.wait(first)
    second = shared.json("retry", first, "--env", "B=0", "-g", "v100:1")["job_id"]
    assert (shared.output(second), shared.job(second)["time_limit"]) == ("kept 0 2\n", 3600)
    assert "give these again: --env B=VALUE" in shared.dibs("retry", "last", code=1).stderr
    third = shared.json("retry", second, "--env", "B=0", env={"A": "the caller's"})["job_id"]
    assert shared.output(third) == "the caller's 0 2\n"


def test_cancel_all_is_one_step_so_nothing_starts_in_between(lab):
    lab.limits(cancel_settle_seconds=0)
    jobs = [lab.gated(gpus=4) for _ in range(5)]
    assert "nothing was changed" in on_terminal(lab, "cancel", "--all", typed="n\n")
    lab.dibs("cancel", jobs[1], "zzz", code=1)
    assert lab.status(jobs[1]) == "pending"
    lab.dibs("cancel", "--all")
    ended = [lab.wait(job_id) for job_id in jobs]
    assert [(job["status"], len(job["attempts"])) for job in ended[1:]] == [("cancelled", 0)] * 4


def test_purge_takes_waiting_jobs_only_when_forced_and_running_ones_never(lab):
    for program in ("true", "false"):
        lab.wait(lab.submit(program))
    running, _ = lab.gated(gpus=4), lab.gated(gpus=1)
    assert "1 waiting job" in lab.dibs("purge", "--all", code=1).stderr
    assert lab.json("purge", "--older-than", "1d") == {"deleted": 0}
    assert lab.json("purge", "--status", "failed") == {"deleted": 1}
    assert lab.json("purge", "--all", "--force") == {"deleted": 2}
    assert "cancel it before" in lab.dibs("delete", running, code=1).stderr
    assert [job["job_id"] for job in lab.json("list")] == [running]


def test_tables_fit_the_terminal_and_have_colour_only_there(shared):
    shared.wait(shared.submit("true", name="long-" * 40))
    assert "\x1b[32mcompleted" in on_terminal(shared, "list")
    assert "\x1b" not in shared.dibs("list").stdout
    for command in ("list", "limits"):
        for columns in (30, 60, 100):
            shown = on_terminal(shared, command, columns=columns, NO_COLOR="1")
            assert "\x1b" not in shown
            assert max(map(len, shown.splitlines())) <= columns


def test_a_users_text_stays_text(shared):
    name = "a\x1b[2J\x07\n'; DROP TABLE jobs; --"
    job_id = shared.wait(shared.submit("\x1b]0;x\x07", name=name))["job_id"]
    for command in (
        ["list"],
        ["show", job_id],
        ["why", job_id],
        ["wait", job_id],
        ["show", "\x1b"],
    ):
        done = shared.dibs(*command, code=None)
        assert "\\x1b" in done.stdout + done.stderr
        assert not {"\x1b", "\x07"} & set(done.stdout + done.stderr)
    assert shared.json("show", name)["name"] == name


def test_a_closed_pipe_is_not_an_error(shared):
    job_id = shared.wait(shared.submit("seq", 500_000))["job_id"]
    for command in (["logs", job_id], ["list"], ["status", "--format", "json"], ["--help"]):
        unread, written = os.pipe()
        os.close(unread)
        assert shared.dibs(*command, stdout=written).stderr == ""
        os.close(written)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("lst", "did you mean 'list'"),
        ("submit", "give a command after --"),
        ("submit python train.py", "put -- before a command"),
        ("run python train.py --lr 1", "go after --"),
        ("submit x -- true", "stands before --"),
        ("submit -g two -- true", "'two' is not a count"),
        ("submit --time-limit 5x -- true", "not a duration"),
        ("submit --memory 1Zi -- true", "not a quantity"),
        ("submit --env A -- true", "NAME=VALUE"),
        ("submit --stop-signal NOPE -- true", "not a signal"),
        ("submit --priority 99 -- true", "0<=x<=50"),
        ("list --status done", "'done' is not one of"),
        ("priority abc -1", "from 0 to 50"),
        ("cancel", "--all"),
        ("wait", "--all"),
        ("purge", "say which jobs"),
        ("purge --older-than 30", "as in 30d"),
        ("limits set max_attempts", "NAME=VALUE"),
    ],
)
def test_wrong_usage_exits_2_in_two_lines_and_starts_no_server(idle, args, cause):
    done = idle.dibs(*args.split(), code=2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 2)
    assert cause in done.stderr
    assert not idle.home.exists()


def test_listing_loads_nothing_heavy(shared):
    done = shared.dibs("list", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "dibs.client.jobs" in loaded
    assert not loaded & {"msgspec", "asyncio", "ssl", "subprocess", "sqlalchemy", "litestar"}


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(dibs completion bash)"; COMP_WORDS=(dibs why ""); COMP_CWORD=2; '
            '_dibs_completion dibs; echo "${COMPREPLY[@]}"',
        ),
        (
            "zsh",
            'autoload compinit; compinit -u -D; eval "$(dibs completion zsh)"; '
            '_describe() { echo $completions_with_descriptions }; words=(dibs why ""); CURRENT=3; '
            "$_comps[dibs]",
        ),
        ("fish", "dibs completion fish | source; complete -C 'dibs why '"),
    ],
)
def test_each_shell_completes_job_ids(shared, needs, shell, script):
    needs(shutil.which(shell), shell)
    job_id = shared.wait(shared.submit("true"))["job_id"]
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "HOME": shared.work}
    assert job_id in shared.dibs("-c", script, program=[shell], env=env).stdout


class TestPersonalServer:
    def test_twenty_racing_commands_start_one_server(self, idle):
        racers = [idle.popen("submit", "--", "true") for _ in range(20)]
        said = [racer.communicate(timeout=150)[1] for racer in racers]
        assert [racer.returncode for racer in racers] == [0] * 20
        assert sum("started a personal server" in text for text in said) == 1
        assert len(idle.json("list")) == 20

    def test_it_is_detached_and_ignores_the_callers_cuda_visible_devices(self, idle):
        env = {"CUDA_VISIBLE_DEVICES": "1", "DIBS_SIMULATE_GPUS": "a100:4"}
        unread, leaked = os.pipe()
        assert idle.json("status", env=env, pass_fds=[leaked])["local"]["total_gpus"] == 4
        os.close(leaked)
        assert os.read(unread, 1) == b""
        os.close(unread)
        pid = idle.json("server", "status")["pid"]
        assert os.getsid(pid) not in (os.getsid(0), pid)
        assert os.readlink(f"/proc/{pid}/cwd") == "/"

    def test_it_takes_another_port_and_says_so(self, shared, idle):
        port = shared.url.rpartition(":")[2]
        assert "is taken; choose" in idle.dibs("server", "start", "--port", port, code=1).stderr
        assert f"port {port} is taken, so" in idle.dibs("list", env={"DIBS_PORT": port}).stderr
        assert idle.json("server", "status")["url"] != shared.url

    def test_start_status_and_stop_leave_jobs_running(self, idle):
        assert idle.json("server", "status", code=1) == {"running": False, "pid": None, "url": None}
        started = idle.json("server", "start", "--simulate-gpus", "t4:1")
        assert idle.json("server", "status") == started
        assert idle.json("server", "start", "--simulate-gpus", "t4:1") == started
        assert (
            "other options"
            in idle.dibs("server", "start", "--simulate-gpus", "t4:2", code=1).stderr
        )
        script = "echo $$ > pid; echo up; until [ -e gate ]; do sleep 0.1; done; exit 6"
        running = idle.popen("run", "-g1", "--shell", script)
        running.stdout.readline()
        idle.dibs("server", "stop")
        assert (is_alive(started["pid"]), is_alive(read_pid(idle.work / "pid"))) == (False, True)
        eventually(lambda: "away" in running.stderr.readline())
        idle.dibs("server", "status", code=1)
        idle.open_gate()
        idle.dibs("server", "start")
        assert running.wait(30) == 6
        assert "Traceback" not in (idle.home / "server.log").read_text()

    def test_a_killed_one_comes_back_with_its_options(self, idle):
        pid = idle.json("server", "start", "--simulate-gpus", "t4:3")["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not is_alive(pid))
        assert idle.json("status")["local"]["total_gpus"] == 3

    def test_restart_keeps_the_options_that_it_is_not_given(self, idle):
        before = idle.json("server", "restart", "--simulate-gpus", "t4:3")["pid"]
        idle.dibs("server", "restart", "--db", "mysql://x", code=1)
        assert idle.json("server", "restart", "--resources", "x=1")["pid"] != before
        local = idle.json("status")["local"]
        assert (local["total_gpus"], local["resources"]["x"]) == (3, "1")

    def test_a_home_with_a_long_path_works(self, idle):
        idle.env["DIBS_HOME"] = idle.home = idle.folder / ("deep" * 40) / "home"
        assert idle.dibs("run", "--", "echo", "hi").stdout == "hi\n"

    def test_a_named_server_is_used_and_none_is_started(self, shared, idle):
        assert idle.dibs("run", "--", "echo", "hi", env={"DIBS_URL": shared.url}).stdout == "hi\n"
        away = {"DIBS_URL": f"unix://{idle.folder}/none"}
        assert "cannot reach the server" in idle.dibs("list", env=away, code=1).stderr
        assert "must look like" in idle.dibs("list", env={"DIBS_URL": "host:1"}, code=1).stderr
        assert not idle.home.exists()

    @pytest.mark.sqlite_only  # a unit holds no password
    def test_the_unit_stops_only_the_server_and_its_command_works(self, idle):
        unit = idle.dibs("server", "unit", "--simulate-gpus", "t4:2").stdout
        assert "KillMode=process" in unit
        assert "enable --now dibs" in unit
        lines = [line.partition("=") for line in unit.splitlines()]
        env = dict(shlex.split(v)[0].split("=", 1) for k, _, v in lines if k == "Environment")
        (command,) = (shlex.split(value) for key, _, value in lines if key == "ExecStart")
        idle.start(gpus=None, env=env, program=command[:-2])
        assert idle.get("/api/v1/status")["local"]["total_gpus"] == 2
