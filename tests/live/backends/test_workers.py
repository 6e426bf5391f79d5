"""Real agents on this machine. What a network does to them is in test_partitions.py."""

import os
import shlex
import signal
import socket
import sys

import httpx
import psutil
import pytest
from msgspec import msgpack
from websockets.sync.client import connect

from dibs.model import worker_protocol
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.model.node import Node
from dibs.model.workers import Facts
from tests.support.lab import eventually, is_alive, read_pid
from tests.support.workers import QUICK, Worker, join

COUNTING = (
    'echo $$ > "pid$DIBS_ATTEMPT"; n=0; until [ -e gate ]; do echo $n; n=$((n+1)); sleep 0.02; done'
)


def is_a_count(log):
    return log.split() == [str(n).encode() for n in range(len(log.split()))] and len(log) > 0


def test_the_pasted_line_joins_a_worker_whose_job_is_followed_live(team):
    added = team.json("node", "add", "box", "--label", "room=b12")
    words = shlex.split(added["connection_command"])
    assert words[:2] + words[-1:] == ["dibs", "worker", "--persistent"]
    run = team.popen(
        "run", "-t", "worker", "-g", 2, "--shell", "echo $CUDA_VISIBLE_DEVICES; read < fifo"
    )
    os.mkfifo(team.work / "fifo")
    assert "no matching worker" in run.stderr.readline()
    agent = team.popen(
        *words[1:], "--simulate-gpus", "h100:2", env={"DIBS_HOME": team.folder / "w"}
    )
    assert run.stdout.readline() == "0,1\n"
    assert added["token"] not in " ".join(psutil.Process(agent.pid).cmdline())
    (view,) = team.get("/api/admin/workers", status_filter="busy")["workers"]
    assert view["gpu_info"] == {"name": "H100 (simulated)", "vram_gb": 80, "count": 2}
    assert view["labels"] == {"gpu_type": "h100", "room": "b12"}
    assert team.job(view["current_job_id"])["nodes"] == ["box"]
    assert team.get("/api/queue/stats")["workers"]["busy_workers"] == 1
    assert "on box" in team.dibs("list").stdout
    assert "0 of 2" in team.dibs("status").stdout
    (team.work / "fifo").write_text("\n")
    assert run.wait(60) == 0
    eventually(lambda: not list((team.folder / "w").rglob("*.log")), "its log there to go")


def test_where_each_target_and_label_sends_a_job(team):
    join(team, "bare", gpus="v100:4")
    first = join(team, "first", "--shared-fs")
    join(team, "second", "--shared-fs")
    team.write_config("c", {"command": ["true"], "num_processes": 3})

    def node(**options):
        body = {"command": ["true"]} if "config_name" not in options else {}
        reply = team.post("/api/v1/jobs", body | {"dry_run": True} | options)
        return "".join(reply["nodes"]) or (reply["waiting"] and reply["waiting"]["code"]) or "local"

    assert [node(gpus=n) for n in (1, 3)] == ["first", "local"]
    assert node(gpus=1, target="local") == "local"
    assert node(gpus=3, target="worker") == "bare"
    assert node(gpus=1, label={"gpu_type": "V1*"}) == "bare"
    assert node(config_name="c") == "bare"
    assert node(target="worker", label={"gpu_type": "a100*", "room": "*"}) == "no_worker"
    for label, told in (("gpu_type", "they have a100, v100"), ("gpu", "they have gpu_type")):
        body = {"command": ["true"], "dry_run": True, "target": "worker", "label": {label: "h100"}}
        assert team.post("/api/v1/jobs", body)["waiting"]["message"].endswith(told)
    refusal = team.post("/api/v1/jobs", {"command": ["true"], "gpus": "v100:1"}, expect=400)
    assert "without --shared-fs" in refusal["detail"]
    busy = team.post(
        "/api/queue/submit", {"command": ["sleep", "600"], "gpus": 2, "cwd": str(team.work)}
    )
    assert (busy["allocated_worker_id"], node(gpus=1)) == (first.id, "second")


def test_what_a_job_finds_on_each_kind_of_worker(team):
    join(team, "shared", "--shared-fs", "--label", "kind=shared")
    join(team, "bare", "--label", "kind=bare", "--pass-env", "WANDB_*", "--workdir", team.work)
    own = {
        "CONDA_PREFIX": "/c",
        "SSH_AUTH_SOCK": "/s",
        "HF_TOKEN": "h",
        "WANDB_KEY": "w",
        "OTHER": "o",
    }
    options = {
        "inherited_env": own,
        "env": {"A": "1"},
        "pass_env": ["HF_TOKEN"],
        "target": "worker",
    }
    shared, bare = (team.environment_of(label={"kind": k}, **options) for k in ("shared", "bare"))
    assert own.keys() - shared.keys() == {"SSH_AUTH_SOCK"}
    assert (own.keys() & bare.keys(), bare["A"]) == ({"HF_TOKEN", "WANDB_KEY"}, "1")
    assert "DIBS_WORKER_TOKEN" not in shared | bare

    ada = team.add_user("ada")
    team.limits(config_cwd="/only/on/the/server")
    team.write_config("c", {"command": ["sh", "-c", "pwd; id -un; cat {dir}/config.json"], "lr": 7})
    job = ada.post("/api/v1/jobs", {"config_name": "c", "label": {"kind": "bare"}})["job_id"]
    account = "nobody" if os.geteuid() == 0 else team.json("whoami")["name"]
    assert team.output(job).split()[:2] == [str(team.work), account]
    assert '"lr": 7' in team.output(job)


def test_a_worker_that_joins_or_leaves_changes_every_share_at_once(team):
    team.dibs("queue", "create", "q")
    team.gated(queue="q", gpus=4)
    waiting = team.gated(queue="q", gpus=2)

    def deserved():
        return team.get("/api/v1/queues/q")["deserved"]["nvidia.com/gpu"]

    assert deserved() == 4
    worker = join(team, "w", "--shared-fs", gpus="a100:8")
    assert (team.status(waiting), deserved()) == ("running", 6)
    assert team.get("/api/v1/queues/root")["ceiling"]["nvidia.com/gpu"] == 12
    team.cancel(waiting)
    team.wait(waiting)
    worker.kill()
    worker.until("offline")
    assert team.get("/api/v1/queues/root")["ceiling"]["nvidia.com/gpu"] == 4
    large = team.submit("true", gpus=8)
    assert "w (offline)" in team.restart().dibs("why", large).stdout
    team.post("/api/v1/jobs", {"command": ["true"], "gpus": 9}, expect=400)
    worker.start()
    assert team.wait(large)["status"] == "completed"


def test_draining_finishes_its_jobs_and_takes_no_more(team):
    worker = join(team, "w")
    running = team.gated(target="worker", gpus=1)
    team.dibs("node", "drain", "w", "--reason", "new driver")
    waiting = team.submit("true", target="worker", gpus=1)
    assert "new driver" in team.dibs("why", waiting).stdout
    assert "drain it and wait" in team.dibs("node", "remove", "w", code=1).stderr
    team.open_gate()
    assert (team.wait(running)["status"], team.status(waiting)) == ("completed", "pending")
    own = team.post(f"/api/admin/workers/{socket.gethostname()}/drain", expect=404)
    assert "`dibs node drain` takes any node" in own["detail"]
    team.dibs("node", "resume", "w")
    team.wait(waiting)
    team.dibs("node", "remove", "w")
    assert (worker.agent.wait(30), [n["place"] for n in team.json("node", "list")]) == (
        0,
        ["local"],
    )
    assert worker.start(wait=False).agent.wait(30) == 1
    assert "does not know that worker's token" in worker.output


def test_an_ephemeral_worker_runs_one_job_and_is_gone(team):
    jobs = [team.submit("echo", "hi", target="worker") for _ in range(2)]
    worker = Worker(team, "once", worker_type="ephemeral").start(wait=False)
    assert worker.agent.wait(60) == 0
    assert (team.output(jobs[0]), team.status(jobs[1])) == ("hi\n", "pending")
    assert (team.get("/api/admin/workers")["total"], list(worker.home.glob("workers/*"))) == (0, [])


@pytest.mark.parametrize("away", [False, True])
def test_removing_a_busy_worker_by_force_stops_its_job_and_queues_it_again(team, away):
    worker = join(team, "w")
    job = team.shell(COUNTING, target="worker")
    pid = read_pid(team.work / "pid1")
    if away:
        worker.kill()
        worker.until("connecting")
    team.dibs("node", "remove", "w", "--force")
    assert "w was removed" in team.wait(job, "pending")["attempts"][0]["detail"]
    if away:
        worker.start(wait=False)
    assert (worker.agent.wait(60), is_alive(pid)) == (0, False)


def test_killing_the_agent_and_the_server_loses_no_job_no_exit_code_and_no_line(team):
    worker = join(team, "w")
    job = team.shell(COUNTING + "; exit 7", target="worker", gpus=2)
    for kill in (team.restart, lambda: (worker.kill(), worker.start())):
        size = len(team.log(job))
        kill()
        eventually(lambda size=size: len(team.log(job)) > size + 20)
    waiting = team.submit("true", target="worker", gpus=1)
    assert team.status(waiting) == "pending"
    worker.kill()
    team.kill()
    pid = read_pid(team.work / "pid1")
    team.open_gate()
    eventually(lambda: not is_alive(pid))
    (kept,) = worker.home.rglob("*.log")
    whole = kept.read_bytes()
    team.restart()
    worker.start()
    ended = team.wait(job)
    assert (ended["exit_code"], len(ended["attempts"]), team.log(job)) == (7, 1, whole)
    assert is_a_count(whole)
    team.wait(waiting, "completed")


def test_a_large_log_of_any_bytes_arrives_whole(team):
    join(team, "w")
    (team.work / "noise").write_bytes(noise := os.urandom(20 * 2**20))
    job = team.submit("cat", "noise", target="worker")
    team.wait(job)
    assert team.log(job) == noise


def test_a_silent_workers_job_stays_as_it_is_though_another_node_is_free(team, hooks):
    team.limits(**QUICK)
    worker = join(team, "w", "--shared-fs")
    team.post("/api/v1/notify/destinations", {"url": hooks.url("own"), "on": ["failed"]})
    job = team.shell(COUNTING, gpus=1)
    pid = read_pid(team.work / "pid1")
    follower = team.popen("logs", "-f", job)
    worker.agent.send_signal(signal.SIGSTOP)
    worker.until("offline")
    way_out = f"dibs requeue {job} --force"
    assert "w was silent for 3s" in team.job(job)["events"][-1]["cause"]
    for command in (["list"], ["show", job], ["why", job]):
        assert way_out in " ".join(team.dibs(*command).stdout.split())
    (row,) = team.get("/api/v1/dashboard/jobs")["rows"]
    assert (way_out in row["job"]["unwatched"], "give_up" in row["actions"]) == (True, True)
    assert way_out in str(eventually(lambda: hooks.taken["own"]))
    worker.agent.send_signal(signal.SIGCONT)
    eventually(lambda: team.job(job)["events"][-1]["kind"] == "watched")
    assert is_alive(pid)
    team.open_gate()
    ended = team.wait(job)
    assert [attempt["outcome"] for attempt in ended["attempts"]] == ["completed"]
    assert is_a_count(whole := team.log(job))
    assert (follower.stdout.read(), len(hooks.asked)) == (whole.decode(), 1)
    (usage,) = team.json("usage")
    assert (usage["jobs"], usage["gpu_hours"] * 3600) == (
        1,
        pytest.approx(ended["duration_seconds"], abs=0.5),
    )


def test_one_that_was_given_up_is_stopped_before_the_worker_takes_another(team):
    worker = join(team, "w", "--shared-fs")
    job = team.shell(f"trap '' TERM; {COUNTING}", gpus=2, grace=1)
    stale = read_pid(team.work / "pid1")
    worker.kill()
    worker.until("connecting", "offline")
    assert f"dibs requeue {job} --force" in team.dibs("requeue", job, code=1).stderr
    assert "runs again as attempt 2" in team.dibs("requeue", job, "--force").stdout
    current = read_pid(team.work / "pid2")
    following = team.shell(
        f"! kill -0 {stale} || grep -q Z /proc/{stale}/stat", gpus=2, target="worker"
    )
    worker.start()
    assert team.wait(following)["status"] == "completed"
    assert (is_alive(current), team.status(job)) == (True, "running")
    assert is_a_count(team.log(job, attempt=1))


def test_a_fenced_job_is_dead_before_it_is_handed_out_again_though_its_agent_is_too(team):
    team.limits(**QUICK)
    worker = join(team, "w", "--shared-fs")
    # The second attempt fails at once if the first still holds the lock.
    job = team.submit(
        "flock", "-n", "lock", "sh", "-c", f"trap '' TERM; {COUNTING}", fence=True, gpus=1
    )
    first = read_pid(team.work / "pid1")
    worker.kill()
    read_pid(team.work / "pid2")
    assert not is_alive(first)
    team.open_gate()
    assert [attempt["outcome"] for attempt in team.wait(job)["attempts"]] == ["lost", "completed"]


def test_a_frozen_server_gives_its_workers_a_full_timeout_and_only_fenced_jobs_stop(team):
    team.limits(**QUICK)
    join(team, "w")
    unfenced = team.gated(target="worker")
    fenced = team.shell(COUNTING, target="worker", fence=True)
    first = read_pid(team.work / "pid1")
    team.server.send_signal(signal.SIGSTOP)
    eventually(lambda: not is_alive(first))
    os.kill(team.server.pid, signal.SIGCONT)
    read_pid(team.work / "pid2")
    assert "it is fenced" in team.job(fenced)["attempts"][0]["detail"]
    assert [event["kind"] for event in team.job(unfenced)["events"]] == ["submitted", "started"]


def test_a_cancel_reaches_a_worker_that_was_away_and_a_rotated_token_keeps_the_jobs(team):
    worker = join(team, "w")
    kept, cancelled = team.gated(target="worker"), team.shell(COUNTING, target="worker")
    pid = read_pid(team.work / "pid1")
    rotated = team.json("node", "rotate-token", "w")
    assert (worker.agent.wait(30), "token was replaced" in worker.output) == (1, True)
    assert "w is not connected" in team.cancel(cancelled)["unwatched"]
    assert "may still run there" in team.get(f"/api/v1/jobs/{kept}/why")["message"]
    worker.token = rotated["token"]
    worker.start()
    assert (team.wait(cancelled)["status"], is_alive(pid)) == ("cancelled", False)
    assert (team.status(kept), len(team.job(kept)["attempts"])) == ("running", 1)
    assert team.job(kept)["unwatched"] is None


def test_a_token_serves_one_machine_at_a_time(team):
    worker = join(team, "w")
    job, first = team.gated(target="worker"), worker.agent
    assert worker.start(wait=False).agent.wait(30) == 1
    assert "another dibs worker" in worker.output
    worker.start(wait=False, env={"DIBS_HOME": team.folder / "elsewhere"})
    eventually(lambda: "another machine is connected" in worker.output)
    first.kill()
    eventually(lambda: "jobs may still run on the machine that had this token" in worker.output)
    assert team.status(job) == "running"


def dial(team, token, protocol=worker_protocol.PROTOCOL):
    headers = {worker_protocol.TOKEN_HEADER: token, worker_protocol.PROTOCOL_HEADER: str(protocol)}
    return connect(
        team.url.replace("http", "ws") + worker_protocol.PATH,
        additional_headers=headers,
        proxy=None,
    )


def hear(connection):
    return msgpack.decode(connection.recv(30), type=worker_protocol.ToWorker)


def test_a_workers_token_speaks_only_for_its_own_jobs(team):
    honest, other = join(team, "honest"), Worker(team, "other")
    job = team.shell("echo mine; sleep 600", target="worker")
    eventually(lambda: team.log(job))
    (record,) = (path for path in honest.home.glob("workers/*/run/*/*") if path.is_file())
    ref = AttemptRef(job, 1, record.name, node="honest")
    with dial(team, other.token) as connection:
        hello = worker_protocol.Hello(
            Facts(instance="i", boot="b"), Node(name="honest"), (ref.handle,)
        )
        connection.send(msgpack.encode(hello))
        assert hear(connection).attempts == ()
        ended = worker_protocol.Ended(AttemptEnded(ref=ref, ending=Ending.EXITED, exit_code=0))
        for message in (
            worker_protocol.Output(ref.handle, 0, b"forged", True),
            ended,
            worker_protocol.Heartbeat(1, 120),
        ):
            connection.send(msgpack.encode(message))
        assert isinstance(hear(connection), worker_protocol.Heard)
    assert (team.status(job), team.log(job)) == ("running", b"mine\n")
    for header in ("X-Worker-Token", "X-API-Key"):
        reply = httpx.get(
            f"{team.url}/api/v1/jobs/{job}/logs", headers={header: other.token}, trust_env=False
        )
        assert (reply.status_code, "only for `dibs worker`" in reply.text) == (401, True)
    with dial(team, team.add_user("boss", "admin").token) as connection:
        assert "does not know that worker's token" in hear(connection).reason


def test_a_worker_of_another_protocol_or_with_a_wrong_option_is_told_so_plainly(team):
    newer = "import dibs.model.worker_protocol as w, dibs.cli.main as m; w.PROTOCOL += 1; m.main()"
    worker = Worker(team, "w", program=[sys.executable, "-c", newer]).start(wait=False)
    assert worker.agent.wait(60) == 1
    assert (
        f"this worker speaks protocol '{worker_protocol.PROTOCOL + 1}', and the server, dibs"
        in worker.output
    )

    worker.url = team.url.replace("http:", "https:")
    worker.start(wait=False)
    eventually(lambda: "if it serves none, write http://" in worker.output)
    worker.flags += ["--address", "box2:29500"]
    assert (worker.start(wait=False).agent.wait(30), "without a port" in worker.output) == (1, True)


def test_the_unit_holds_no_token_and_its_command_joins(team):
    worker = Worker(team, "w")
    flags = ("--orchestrator-url", team.url, "--worker-token", worker.token, "--label", "a=b c")
    unit = team.dibs(
        "worker", *flags, "--persistent", "--unit", env={"DIBS_HOME": worker.home}
    ).stdout
    assert (worker.token in unit, "KillMode=process" in unit) == (False, True)
    (command,) = (
        line.removeprefix("ExecStart=") for line in unit.splitlines() if "ExecStart" in line
    )
    team.spawn(shlex.split(command), {"DIBS_HOME": worker.home})
    eventually(lambda: worker.view["labels"].get("a") == "b c")


def test_a_server_that_runs_no_local_jobs_leaves_them_to_a_worker_of_its_own_name(idle_team):
    lab = idle_team.start("--no-local-jobs")
    job = lab.submit("true")
    assert lab.reason(job) == "no_worker"
    lab.post("/api/v1/jobs", {"command": ["true"], "target": "local"}, expect=400)
    join(lab, socket.gethostname(), "--shared-fs")
    assert lab.wait(job)["status"] == "completed"
    assert "runs no local jobs" in lab.dibs("status").stdout
