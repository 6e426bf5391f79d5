"""Jobs of several replicas."""

import json
import os
import signal
import sys

from dibs.cli.jobs.logs_wait import describe_end
from tests.support.lab import eventually, is_alive, read_pid
from tests.support.workers import QUICK, join

# Rank 0 listens where it is told to, and the others call it there.
MEETING = """
import json, os, socket, time
env = os.environ
address, size = (env["MASTER_ADDR"], int(env["MASTER_PORT"])), int(env["NNODES"])
if env["NODE_RANK"] == "0":
    server = socket.create_server(address)
    print(sorted(server.accept()[0].recv(9).decode() for _ in range(size - 1)))
else:
    while (connection := socket.socket()).connect_ex(address):
        time.sleep(0.02)
    connection.send(env["NODE_RANK"].encode())
    print(json.dumps({name: env[name] for name in env if name.startswith(("PET_", "CUDA_V"))}))
"""
WAITING = 'echo $$ > "pid$NODE_RANK.$DIBS_ATTEMPT"; until [ -e gate ]; do sleep 0.1; done'


def test_replicas_start_together_on_nodes_of_their_own_and_find_each_other(team):
    join(team, "a", "--shared-fs", gpus="a100:4")
    blocker = team.gated(gpus=4, target="local")
    job = team.submit(sys.executable, "-c", MEETING, nodes=3, gpus=2)
    assert "3 replicas at once, and there is room for 2" in team.dibs("why", job).stdout
    assert team.get("/api/admin/workers")["workers"][0]["status"] == "idle"
    team.dibs("hold", job)
    join(team, "b", "--shared-fs")
    team.open_gate()
    team.wait(blocker)
    team.dibs("release", job)
    assert team.output(job) == "['1', '2']\n"
    assert len(set(team.job(job)["nodes"])) == 3
    second = json.loads(team.dibs("logs", job, "--rank", 2).stdout)
    assert [second[f"PET_{name}"] for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE")] == [
        "3",
        "2",
        "2",
    ]
    assert "no rank 3" in team.dibs("logs", job, "--rank", 3, code=1).stderr
    team.dibs("delete", job, blocker)
    eventually(lambda: not list((team.home / "logs").iterdir()))


def test_on_one_machine_replicas_share_it_with_gpus_of_their_own(team):
    shows = "test -e {dir}/config.json && echo $CUDA_VISIBLE_DEVICES"
    team.write_config("c", {"command": ["sh", "-c", shows], "num_processes": 2})
    job = team.json("submit", "c", "--nodes", 2)["job_id"]
    team.wait(job, "completed")
    assert [team.log(job, rank=rank) for rank in (0, 1)] == [b"0,1\n", b"2,3\n"]
    assert "the nodes could hold 2" in team.dibs("submit", "c", "--nodes", 3, code=1).stderr


def test_when_one_rank_is_killed_the_other_is_stopped_even_across_a_restart(team):
    workers = [join(team, name) for name in "ab"]
    job = team.shell(WAITING, nodes=2, gpus=2, target="worker")
    pids = [read_pid(team.work / f"pid{rank}.1") for rank in (0, 1)]
    workers[0].kill()
    os.kill(pids[1], signal.SIGKILL)
    eventually(lambda: team.job(job)["stopping"])
    team.restart()
    workers[0].start()
    ended = team.wait(job)
    assert ended["error_message"].startswith("rank 1 on b: killed by signal 9")
    assert f"dibs logs --rank 1 {job}" in describe_end(ended)
    assert [replica["signal"] for replica in ended["attempts"][0]["replicas"]] == [15, 9]
    assert not is_alive(pids[0])


def test_a_gang_that_fails_for_a_silent_node_is_queued_again_once_that_is_back(team):
    team.limits(**QUICK)
    workers = [join(team, name) for name in "abc"]
    job = team.shell(WAITING, nodes=2, gpus=2, target="worker")
    first, silent = (read_pid(team.work / f"pid{rank}.1") for rank in (0, 1))
    workers[1].kill()
    os.kill(first, signal.SIGKILL)
    workers[1].until("offline")
    assert (len(team.job(job)["attempts"]), is_alive(silent)) == (1, True)
    workers[1].start()
    read_pid(team.work / "pid1.2")
    assert [attempt["outcome"] for attempt in team.job(job)["attempts"]] == ["lost", None]
    assert not is_alive(silent)


def test_a_gang_that_borrows_is_reclaimed_whole(idle_team):
    lab = idle_team.start("--no-local-jobs")
    for name in "ab":
        join(lab, name, "--shared-fs")
        lab.dibs("queue", "create", name, "--deserved", "nvidia.com/gpu=2")
    gang = lab.shell(WAITING, nodes=2, gpus=2, queue="a")
    pids = [read_pid(lab.work / f"pid{rank}.1") for rank in (0, 1)]
    owner = lab.gated("other", gpus=1, queue="b")
    lab.wait(owner, "running")
    assert (lab.status(gang), [is_alive(pid) for pid in pids]) == ("pending", [False, False])
    lab.open_gate("other")
    lab.open_gate()
    assert [a["outcome"] for a in lab.wait(gang)["attempts"]] == ["evicted", "completed"]
