"""A job is shaped by its submitter: not by what started the server, nor by a job that queued it.

Priorities are lowered only a little, since an idle-class process can starve beside other tests.
"""

import json
import os
import resource
import shutil
import sys

import pytest

from dibs import Client, Invalid
from tests.support.lab import DIBS, eventually
from tests.support.workers import Worker, join

TRAITS = """
import json, os, psutil, resource
me = psutil.Process()
print(json.dumps({
    "nice": os.nice(0), "cores": sorted(os.sched_getaffinity(0)),
    "policy": os.sched_getscheduler(0),
    "io": int(me.ionice().ioclass), "oom": open("/proc/self/oom_score_adj").read(),
    "personality": open("/proc/self/personality").read(), "umask": os.umask(0),
    "slack": open("/proc/self/timerslack_ns").read(),
    "dumps": open("/proc/self/coredump_filter").read(),
    "limits": [resource.getrlimit(n)[0] for n in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)],
    "env": [os.environ.get(name) for name in ("PATH", "LANG", "HOME", "USER")],
}))
"""
LIMITS = "echo $(ulimit -Ss) $(ulimit -Sn) $(ulimit -Sc) $(nice)"


def from_shell(lab, prelude, *args, **options):
    """Runs a command of dibs after those words of a shell."""
    return lab.dibs("-c", f'{prelude} "$@"', "sh", *DIBS, *args, program=["bash"], **options)


def traits_under(lab, prelude):
    """Those of a job that brings none of its own, on a server that `dibs list` has started."""
    assert "started a personal server" in from_shell(lab, prelude, "list").stderr
    lab.attach(lab.json("server", "status")["url"])
    found = json.loads(lab.output(lab.submit(sys.executable, "-c", TRAITS)))
    lab.dibs("server", "stop")
    return found


def test_nothing_of_the_command_that_started_the_server_reaches_a_job(idle, needs):
    needs(os.geteuid() == 0, "root")
    odd = (
        "echo 9000000 > /proc/self/timerslack_ns; echo 7 > /proc/self/coredump_filter; "
        "ulimit -Sn 200; ulimit -Sf 1000000; umask 0; PATH=/odd:$PATH LANG=odd HOME=/odd USER=odd "
        "nice -n 2 taskset -c 0 ionice -c 2 -n 5 chrt --batch 0 choom -n 900 -- setarch -R "
        "env --block-signal"
    )
    assert traits_under(idle, odd) == traits_under(idle, "")


def test_a_server_that_was_started_at_low_priority_gives_its_jobs_none_of_it(idle, needs):
    needs(os.geteuid() == 0, "root")
    idle.start(program=["nice", "-n", "2", "ionice", "-c", "2", "-n", "5", *DIBS])
    assert idle.dibs("run", "--shell", "nice; ionice").stdout.split()[:2] == ["0", "none:"]


def test_what_cannot_be_undone_is_said(idle, needs):
    needs(os.geteuid() == 0, "root")
    powerless = "setpriv --bounding-set=-sys_nice,-sys_resource --no-new-privs"
    said = from_shell(idle, f"ulimit -n 200; exec nice -n 2 {powerless}", "list").stderr
    for part in ("nice 2", "hard limits (nofile)", "sandbox", "dibs server restart"):
        assert part in said
    assert "nice 2" in idle.dibs("submit", "--", "true").stderr
    assert "nice" not in idle.dibs("server", "restart").stderr
    assert idle.dibs("run", "--", "nice").stdout == "0\n"


def test_a_killed_server_comes_back_with_the_path_that_its_jobs_had(idle):
    idle.start(env={"PATH": f"/chosen:{os.environ['PATH']}"}).kill()
    idle.dibs("list")
    idle.attach(idle.json("server", "status")["url"])
    assert idle.environment_of()["PATH"].startswith("/chosen:")


@pytest.mark.parametrize("target", ["local", "worker"])
def test_a_job_has_its_submitters_soft_limits_and_niceness(team, target):
    if target == "worker":
        join(team, "w", "--shared-fs")
    prelude = "ulimit -Ss unlimited; ulimit -Sn 777; ulimit -Sc 0; nice -n 2"
    done = from_shell(team, prelude, "run", "--target", target, "--shell", LIMITS)
    assert done.stdout == "unlimited 777 0 2\n"
    failed = from_shell(
        team, "ulimit -Sn 555;", "run", "-n", "f", "--shell", "ulimit -n; false", code=1
    )
    assert team.wait(retried := team.json("retry", "f")["job_id"])
    assert team.log(retried).decode() == failed.stdout == "555\n"
    assert team.dibs("run", "--shell", "nice").stdout == "0\n"


def test_limits_go_no_higher_than_the_hard_ones_and_bad_ones_are_refused(shared):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert shared.output(shared.shell("ulimit -Sn", rlimits={"nofile": -1})) == f"{hard}\n"
    for body in ({"rlimits": {"rtprio": 99}}, {"rlimits": {"stack": -2}}, {"nice": -5}):
        reply = shared.post("/api/queue/submit", {"command": ["true"], **body})
        assert next(iter(body)) in reply["error"]


def test_a_job_inherits_nothing_of_the_place_of_the_job_that_submitted_it(roomy):
    child = [*DIBS, "submit", "--name", "child", "--", "env", "-0"]
    ranks = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 TORCHELASTIC_RUN_ID=x OMP_NUM_THREADS=1"
    script = f'[ $NODE_RANK = 1 ] || MINE=kept {ranks} "$@"'
    roomy.write_config("parent", {"command": ["sh", "-c", script, "simpletuner {dir}", *child]})
    flags = ("--nodes", 2, "--grace", "5m", "--array", "3", "--cpus", "500m", "--cwd", roomy.work)
    assert roomy.output(roomy.json("submit", "parent", *flags)["job_id"])
    nested = roomy.dibs("logs", "-f", "child").stdout
    direct = roomy.dibs("run", "--", "env", "-0", env={"MINE": "kept"}).stdout

    def variables(text):
        found = dict(entry.split("=", 1) for entry in text.split("\0") if entry)
        its_own = ("DIBS_JOB_ID", "DIBS_JOB_NUMBER", "DIBS_ATTEMPT_ID", "DIBS_RESULT", "_")
        return {k: v for k, v in found.items() if k not in its_own}

    assert variables(nested) == variables(direct)


@pytest.mark.parametrize("name", ["TMPDIR", "TMP", "XDG_RUNTIME_DIR"])
def test_a_temporary_folder_that_is_gone_is_made_again_or_replaced(shared, tmp_path, name):
    script = f'mktemp -p "${name}"'
    gone = tmp_path / "login" / "tmp"
    assert shared.dibs("run", "--shell", script, env={name: gone}).stdout.startswith(f"{gone}/")
    made = shared.dibs("run", "--shell", script, env={name: "/proc/no/such"}).stdout
    assert os.path.dirname(made) != "/tmp"  # which `rm -rf $TMPDIR/*` would empty
    assert not os.path.exists(os.path.dirname(made))


def test_a_directory_that_is_missing_is_refused_by_every_client(lab):
    failed, held = lab.wait(lab.submit("false"))["job_id"], lab.submit("true", at="+1h")
    commands = (["submit", "--", "true"], ["run", "--dry-run", "--", "true"])
    for verb, *rest in (*commands, ["retry", failed], ["edit", held]):
        assert "not a directory" in lab.dibs(verb, "--cwd", "/no/such", *rest, code=1).stderr
    over_tcp = lab.dibs(
        "submit", "--cwd", "/etc/passwd", "--", "true", env={"DIBS_URL": lab.url}, code=1
    )
    assert "not a directory" in over_tcp.stderr
    with pytest.raises(Invalid, match="not a directory"):
        Client(lab.url).submit(["true"], cwd="/no/such")
    assert lab.get("/api/v1/jobs")["total"] == 2
    for excuse in (["--after", held], ["--target", "worker"]):
        lab.dibs("submit", "--cwd", "/no/such", *excuse, "--", "true")


def test_the_machine_that_runs_a_line_chooses_its_shell(idle_team, needs):
    needs(os.geteuid() == 0 and shutil.which("unshare"), "root and unshare")
    team, line = idle_team.start(env={"PATH": "/no/bash"}), 'echo "${BASH_VERSION:+bash}"'
    join(team, "with", "--label", "bash=yes")
    hiding = f'mount --bind /dev/null {os.path.realpath("/bin/bash")} && exec "$@"'
    join(
        team,
        "without",
        "--label",
        "bash=no",
        program=["unshare", "-m", "sh", "-c", hiding, "sh", *DIBS],
    )
    for has, expected in (("yes", "bash\n"), ("no", "\n")):
        flags = ("--target", "worker", "--label", f"bash={has}")
        assert team.dibs("run", *flags, "--shell", line).stdout == expected


def test_a_worker_reads_the_servers_variables_for_its_machine(team):
    env = {"DIBS_SIMULATE_GPUS": "v100:3", "DIBS_RESOURCES": "licence=2"}
    Worker(team, "w", "--persistent", gpus=None).start(env=env)
    job_id = team.submit("true", gpus="v100:3", resources={"licence": 2}, target="worker")
    assert team.wait(job_id)["status"] == "completed"


def test_only_a_job_that_may_use_a_launcher_gets_the_hook_and_its_own_still_runs(shared, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'DIBS_JOB_ID' in os.environ: print('mine')"
    )
    shows = f"{sys.executable} -c 'import sys; print(sys.path[1])'; echo $PYTHONPATH"
    env = {"PYTHONPATH": tmp_path}
    plain = shared.dibs("run", "--shell", shows, env=env).stdout.split()
    assert plain == ["mine", str(tmp_path), str(tmp_path)]
    *same, path = shared.dibs("run", "-g", 1, "--shell", shows, env=env).stdout.split()
    hook, own = path.split(":")
    assert [*same, own] == plain
    eventually(lambda: not os.path.exists(hook))


def test_jobs_that_follow_one_another_at_once_leave_no_folder_of_the_hook_behind(shared):
    script = 'test -s "${PYTHONPATH%%:*}/sitecustomize.py" && echo "${PYTHONPATH%%:*}"'
    script = f'! flock -n "${{PYTHONPATH%%:*}}" true && {script}'  # locked against cleaners
    plain, hooked = {"command": ["true"]}, {"command": ["sh", "-c", script], "gpus": 4}
    jobs = [hooked, hooked, hooked | {"env": {"A": "1"}}, hooked, plain]
    *ids, _ = shared.post("/api/v1/batches", {"jobs": jobs})["job_ids"]
    folders = [shared.output(job_id).strip() for job_id in ids]
    assert all("dibs-attempt-" in folder for folder in folders)
    assert folders[1] != folders[2] != folders[3]
    eventually(lambda: not any(map(os.path.exists, folders)))


def test_a_client_of_another_release_is_told_to_restart_the_server(shared):
    newer = (
        "import dibs; dibs.__version__ = '9.0'; import dibs.client.surroundings as s; "
        "s.surroundings = lambda: {'novel': 1}; from dibs.cli.main import main; main()"
    )
    said = shared.dibs("submit", "--", "true", program=[sys.executable, "-c", newer], code=1).stderr
    assert "this client is 9.0" in said
    assert "dibs server restart" in said
