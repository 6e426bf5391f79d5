"""What a job gets, and how it is stopped."""

import json
import os
import signal
import sys
from collections import defaultdict
from itertools import pairwise

import psutil
import pytest

from tests.support.lab import eventually, is_alive, read_pid

STUBBORN = 'trap "" TERM; echo $$ > pid; while :; do sleep 0.05; done'

# Takes a lock for each of its GPUs, as its own proof that nobody else has them.
CLAIMANT = """
for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do mkdir "gpu$gpu" || exit 9; done
echo "$DIBS_JOB_ID $CUDA_VISIBLE_DEVICES $(date +%s%N) $(sleep 0.01; date +%s%N)" >> record
for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do rmdir "gpu$gpu"; done
"""


def test_two_hundred_jobs_share_four_gpus_and_none_is_ever_held_twice(roomy):
    asked = {roomy.shell(CLAIMANT, gpus=n * 7 % 4 + 1): n * 7 % 4 + 1 for n in range(200)}
    roomy.dibs("wait", *asked)
    records = [line.split() for line in (roomy.work / "record").read_text().splitlines()]
    assert sorted((job, len(set(gpus.split(",")))) for job, gpus, *_ in records) == sorted(
        asked.items()
    )
    for gpu in "0123":
        spans = sorted((int(a), int(b)) for _, gpus, a, b in records if gpu in gpus.split(","))
        assert spans
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))


def test_arguments_variables_and_the_directory_arrive_byte_for_byte(shared):
    words = [
        b"a  b",
        b"",
        b"$HOME *",
        b"'\"\\\n",
        b"caf\xe9",
        "\U0010ffe9é".encode(),
        b"--",
        b"{dir}",
    ]
    folder = os.fsencode(shared.work) + b"/odd \xff"
    os.mkdir(folder)
    script = 'printf "%s\\0" "$@" "$ODD" "$(pwd)"'
    done = shared.dibs(
        *("run", "--env", b"ODD=\xfe=x", "--", "sh", "-c", script, "sh", *words),
        cwd=folder,
        text=False,
    )
    assert done.stdout.split(b"\0")[:-1] == [*words, b"\xfe=x", folder]


def test_a_shell_is_used_only_when_asked_for(shared):
    assert shared.dibs("run", "--", "sh", "-c", 'echo "a  b" && echo c').stdout == "a  b\nc\n"
    assert shared.dibs("run", "--", "echo", "a | tr a b").stdout == "a | tr a b\n"
    assert shared.dibs("run", "--shell", "echo a | tr a b").stdout == "b\n"


def test_a_job_gets_its_submitters_environment_and_none_of_the_servers(idle):
    lab = idle.start(env={"SERVER_SECRET": "x"})
    plain = lab.environment_of()
    assert plain.keys() == {
        *("PATH", "HOME", "USER", "LANG", "PWD", "PYTHONUNBUFFERED", "CUDA_DEVICE_ORDER"),
        *("CUDA_VISIBLE_DEVICES", "DIBS_JOB_ID", "DIBS_ATTEMPT", "DIBS_ATTEMPT_ID"),
        *("DIBS_JOB_NUMBER", "DIBS_RESULT"),
    }
    assert (plain["CUDA_VISIBLE_DEVICES"], plain["DIBS_ATTEMPT"]) == ("", "1")
    assert (plain["PYTHONUNBUFFERED"], plain["CUDA_DEVICE_ORDER"]) == ("1", "PCI_BUS_ID")

    mine = {"MINE": "1", "CUDA_VISIBLE_DEVICES": "7", "PYTHONUNBUFFERED": "0", "LANG": "C"}
    script = "echo $MINE $CUDA_VISIBLE_DEVICES $PYTHONUNBUFFERED $LANG $(umask) $SERVER_SECRET"
    done = lab.dibs("run", "--devices", "3,1", "--shell", script, env=mine, umask=0o027)
    assert done.stdout == "1 3,1 0 C 0027\n"


def test_a_job_inherits_no_descriptor_and_no_ignored_signal(idle):
    def as_under_nohup():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)

    lab = idle.start(preexec_fn=as_under_nohup)
    assert lab.output(lab.shell("ls /proc/$$/fd")).split() == ["0", "1", "2"]
    masks = lab.output(lab.submit("grep", "-E", "SigIgn|SigBlk", "/proc/self/status")).split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]


@pytest.mark.sqlite_only
def test_the_environment_is_never_shown_and_is_erased_with_the_job(lab):
    secret = "hunter2-" + os.urandom(8).hex()
    job_id = lab.json("submit", "--env", f"A={secret}", "--", "false", env={"B": secret})["job_id"]
    lab.wait(job_id)
    shown = lab.server_output + lab.dibs("show", job_id).stdout
    for path in lab.get("/api/v1/openapi.json")["paths"]:
        url = path.format_map(defaultdict(lambda: 1, job=job_id, job_id=job_id))
        with lab.http.stream("GET", url) as reply:
            endless = path.endswith("/changes")
            shown += next(reply.iter_text()) if endless else "".join(reply.iter_text())
    for env in ({f"A={secret}": "1"}, {"A": f"{secret}\0"}, {"A": [secret]}, [secret], secret):
        shown += lab.http.post("/api/queue/submit", json={"command": ["true"], "env": env}).text
    assert job_id in shown
    assert secret not in shown

    def stored():
        return any(secret.encode() in p.read_bytes() for p in lab.home.rglob("*") if p.is_file())

    assert stored()
    lab.dibs("delete", job_id)
    assert not stored()
    eventually(lambda: not list((lab.home / "logs").iterdir()), "the log to go")


@pytest.mark.parametrize(
    ("command", "options", "outcome", "cause"),
    [
        (["sh", "-c", "exit 3"], {}, "failed", "exit code 3"),
        (["sh", "-c", "kill -SEGV $$"], {}, "failed", "signal 11 (SIGSEGV)"),
        (["sh", "-c", "kill -TERM 0"], {}, "failed", "signal 15 (SIGTERM)"),
        (["no-such-program"], {}, "launch_failed", "command not found: no-such-program"),
        (["/etc/passwd"], {}, "launch_failed", "Permission denied"),
        (["true"], {"cwd": "/no/such"}, "launch_failed", "working directory /no/such"),
        (["true", "x" * 200_000], {}, "launch_failed", "Argument list too long"),
        (["sleep", "99"], {"time_limit": 0.2}, "timed_out", "time limit of 0.2s"),
        (
            ["sh", "-c", "trap 'exit 0' TERM; sleep 99 & wait"],
            {"time_limit": "1s"},
            "timed_out",
            "time limit",
        ),
    ],
)
def test_a_failure_has_its_cause(shared, command, options, outcome, cause):
    job = shared.wait(shared.submit(*command, **options))
    assert (job["status"], [a["outcome"] for a in job["attempts"]]) == ("failed", [outcome])
    assert cause in job["error_message"]


def test_retries_give_that_many_more_runs_each_with_its_own_log(shared):
    script = 'echo "run $DIBS_ATTEMPT"; [ "$DIBS_ATTEMPT" = 5 ]'
    short = shared.wait(shared.shell(script, retries=1))
    assert (short["status"], short["attempt"]) == ("failed", 2)
    done = shared.dibs("run", "--retries", "9", "--shell", script, "--name", "fifth")
    assert done.stdout == "".join(f"run {n}\n" for n in range(1, 6))
    assert shared.dibs("logs", "fifth").stdout == "run 5\n"
    assert shared.dibs("logs", "--attempt", "2", "fifth").stdout == "run 2\n"
    assert "no attempt 6" in shared.dibs("logs", "--attempt", "6", "fifth", code=1).stderr


def test_a_cancel_sends_the_stop_signal_and_wins_over_exit_code_zero(roomy):
    script = "trap 'echo saved; exit 0' USR1; echo $$ > pid; while :; do sleep 0.02; done"
    job_id = roomy.shell(script, stop_signal="USR1")
    read_pid(roomy.work / "pid")
    roomy.cancel(job_id)
    job = roomy.wait(job_id)
    assert (job["status"], job["exit_code"]) == ("cancelled", 0)
    assert b"saved" in roomy.log(job_id)
    assert [e["kind"] for e in job["events"]] == ["submitted", "started", "stopping", "cancelled"]


def test_a_job_keeps_its_gpus_through_its_grace_period(roomy):
    job_id = roomy.shell(STUBBORN, gpus=4, grace="1h")
    pid = read_pid(roomy.work / "pid")
    following = roomy.submit("true", gpus=1)
    assert roomy.cancel(job_id)["stopping"]
    assert (is_alive(pid), roomy.status(following)) == (True, "pending")
    os.kill(pid, signal.SIGKILL)
    assert roomy.wait(following)["status"] == "completed"


def test_a_job_that_ignores_its_stop_signal_is_killed_after_its_grace_period(roomy):
    job_id = roomy.shell(STUBBORN, grace=0.3)
    read_pid(roomy.work / "pid")
    roomy.cancel(job_id)
    assert roomy.wait(job_id)["signal"] == signal.SIGKILL


def test_a_suspended_job_still_gets_to_act_on_its_stop_signal(roomy):
    job_id = roomy.shell("trap 'exit 5' TERM; echo $$ > pid; kill -STOP $$; sleep 99", grace="1h")
    process = psutil.Process(read_pid(roomy.work / "pid"))
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    roomy.cancel(job_id)
    assert roomy.wait(job_id)["exit_code"] == 5


@pytest.mark.parametrize("ending", ["cancel", "exit"])
def test_the_whole_tree_is_gone_before_the_gpu_is_handed_on(roomy, ending):
    python = "import os, time; print(os.getpid(), flush=True); time.sleep(999)"
    (roomy.work / "inner.sh").write_text(f"{sys.executable} -c '{python}' > nested; true")
    (roomy.work / "outer.sh").write_text(
        "sh inner.sh &\n"
        "setsid sh -c 'echo $$ > detached; exec sleep 999' &\n"
        "( setsid env -i sh -c 'trap \"\" TERM; echo $$ > orphan; exec sleep 999' & )\n"
        "until [ -e gate ]; do sleep 0.1; done\n"
    )
    first = roomy.submit("sh", "outer.sh", gpus=4, grace=0.5)
    pids = [read_pid(roomy.work / name) for name in ("nested", "detached", "orphan")]
    second = roomy.shell(
        f"for p in {' '.join(map(str, pids))}; do [ ! -e /proc/$p ] || exit 1; done", gpus=1
    )
    roomy.cancel(first) if ending == "cancel" else roomy.open_gate()
    assert roomy.wait(second)["status"] == "completed"
    assert roomy.status(first) == ("cancelled" if ending == "cancel" else "completed")


def test_cancelling_at_any_moment_of_the_launch_stops_the_job(roomy):
    for _ in range(25):
        job_id = roomy.shell("sleep 999; true", gpus=4, grace="1h")
        roomy.cancel(job_id)
        assert roomy.wait(job_id)["status"] == "cancelled"


def test_cancelling_one_by_one_never_starts_the_next(lab):
    lab.limits(cancel_settle_seconds=600)
    running, *waiting = [lab.gated(gpus=4) for _ in range(4)]
    for job_id in (running, *waiting[:-1]):
        lab.cancel(job_id)
        lab.wait(job_id)
    assert lab.reason(waiting[-1]) == "cancel_settle"
    assert lab.post("/api/queue/process")["job_ids"] == waiting[-1:]
    assert all(not lab.job(job_id)["attempts"] for job_id in waiting[:-1])


def test_the_queue_goes_on_by_itself_after_a_cancel_even_without_polling(lab):
    lab.limits(cancel_settle_seconds=0.2, polling_enabled=False)
    running, waiting = lab.gated(gpus=4), lab.submit("true", gpus=1)
    lab.cancel(running)
    assert lab.wait(waiting)["status"] == "completed"


def test_cpu_memory_and_named_resources_are_set_aside(idle):
    lab = idle.start("--resources", "cpu=4,memory=8Gi,Licence=1")
    lab.gated(cpus="3500m", memory="6Gi", resources={"licence": 1})
    asks = ({"cpus": 1}, {"memory": "3GB"}, {"resource": ["LICENCE=1"]})
    waiting = [lab.submit("true", **ask) for ask in asks]
    assert [lab.reason(job_id) for job_id in waiting] == ["resources_busy"] * 3
    assert lab.wait(lab.submit("true", cpus=0.5, memory="2Gi"))["status"] == "completed"
    lab.open_gate()
    assert [lab.wait(job_id)["status"] for job_id in waiting] == ["completed"] * 3


def test_the_default_and_the_longest_time_limit_apply(lab):
    lab.limits(max_time_limit="2h")
    assert lab.job(lab.submit("true"))["time_limit"] == 7200
    lab.limits(default_time_limit="1h")
    assert lab.job(lab.submit("true"))["time_limit"] == 3600
    assert "max_time_limit" in lab.dibs("submit", "--time-limit", "3h", "--", "true", code=1).stderr


def test_priority_hold_and_the_starvation_boost_set_the_order(lab):
    lab.gated(gpus=4)
    jobs = {name: lab.shell(f"echo {name} >> order", gpus=4, name=name) for name in "abcd"}
    lab.dibs("priority", "c", "40")
    lab.dibs("priority", "a", "0")
    lab.dibs("hold", "b")
    assert [lab.job(jobs[name])["position"] for name in "cbda"] == [1, 2, 3, 4]
    lab.limits(starvation_threshold_minutes=0.001)
    eventually(lambda: lab.job(jobs["a"])["rank"] == 30, "the boost")
    lab.open_gate()
    lab.wait(jobs["d"])
    assert json.loads(lab.dibs("why", "b", "--format", "json").stdout)["reason"] == "held"
    lab.dibs("release", "b")
    lab.wait(jobs["b"])
    assert (lab.work / "order").read_text().split() == ["c", "a", "d", "b"]
