"""A server and three workers on a real network that breaks, judged by the jobs' own records."""

import os
import random
import shutil
import sys
import time

import httpx
import pytest

from tests.live.backends.test_workers import COUNTING, is_a_count
from tests.live.control.test_gangs import MEETING
from tests.support.lab import ENDED, ROOT, eventually, is_alive, read_pid
from tests.support.network import Network
from tests.support.workers import join

TIMEOUT = 2
# The kernel drops a lock when its holders die, so one that is taken means a live rival.
WITNESS = """
host=$(readlink /proc/self/ns/net | tr -dc 0-9) fd=3
for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do
    eval "exec $fd>gpu.$host.$gpu"
    flock -n $fd || echo "GPU $gpu of $host held twice" >> violations
    fd=$((fd + 1))
done
exec 9>"job.$DIBS_JOB_ID.$NODE_RANK"
flock -n 9 || echo "$DIBS_JOB_ID ran twice at once" >> violations
n=0; while [ $n -lt $0 ]; do echo $n; n=$((n + 1)); sleep 0.1; done
"""


@pytest.fixture
def lab(idle_team, needs):
    needs(os.geteuid() == 0 and shutil.which("nft") and shutil.which("ip"), "root, nft and ip")
    with Network("server", "a", "b", "c") as (hub, *hosts):
        lab = idle_team.start(program=hub.dibs)
        lab.post("/api/v1/users", {"name": "ada"})
        lab.limits(worker_timeout_seconds=TIMEOUT, max_attempts=50)
        lab.revive = lambda: lab.restart("--host", "0.0.0.0", program=hub.dibs)
        url = f"https://{hub.address}:{httpx.URL(lab.revive().url).port}"
        lab.env["DIBS_FINGERPRINT"] = lab.get("/api/v1/server")["fingerprint"]
        lab.hub, lab.hosts = hub, hosts
        lab.workers = [
            join(lab, name, "--shared-fs", "--label", f"host={name}", url=url, program=host.dibs)
            for name, host in zip("abc", hosts, strict=True)
        ]
        yield lab


def test_the_witness_does_notice_a_rival(idle):
    job = {"CUDA_VISIBLE_DEVICES": "0", "DIBS_JOB_ID": "j"}
    for _ in range(2):
        idle.popen("-c", WITNESS, 600, program=["sh"], env=job).stdout.readline()
    assert (idle.work / "violations").read_text().count("twice") == 2


def test_a_mixed_load_comes_through_cut_links_and_killed_agents_and_servers(lab):
    dice, steps = random.Random(5), {}

    def submit():
        fenced, count = dice.random() < 0.5, dice.choice([5, 30, 60])
        options = {"gpus": dice.choice([0, 1, 1, 2]), "nodes": dice.choice([1, 1, 1, 2])}
        script = f"trap '' TERM; {WITNESS}" if dice.random() < 0.5 else WITNESS
        options |= {"fence": fenced, "grace": 1, "target": dice.choice(["auto", "worker"])}
        steps[lab.submit("sh", "-c", script, count, **options)] = count

    for _ in range(8):
        submit()
    for round_number in range(9):
        for _ in range(3):
            submit()
        host, worker = dice.choice(list(zip(lab.hosts, lab.workers, strict=True)))
        # Each kind comes three times: once briefly, and twice for longer than the timeout.
        lasting = TIMEOUT * (0.3 if round_number < 3 else 1.6)
        if round_number % 3 == 0:
            host.cut()
            time.sleep(lasting)
            host.restore()
        elif round_number % 3 == 1:
            worker.kill()
            time.sleep(lasting)
            worker.start(wait=False)
        else:
            host.cut()
            lab.kill()
            time.sleep(lasting)
            lab.revive()
            time.sleep(lasting)
            host.restore()

    eventually(lambda: all(lab.status(job) in ENDED for job in steps), "every job to end", 120)
    assert not (lab.work / "violations").exists(), (lab.work / "violations").read_text()
    jobs = [lab.job(job) for job in steps]
    assert [job["error_message"] for job in jobs if job["status"] != "completed"] == []
    happened = {(job["fence"], event["kind"]) for job in jobs for event in job["events"]}
    assert happened >= {(True, "requeued"), (False, "unwatched")}
    assert (False, "requeued") not in happened
    for job in jobs:
        for attempt in job["attempts"]:
            for rank in range(len(attempt["nodes"])):
                log = lab.log(job["job_id"], attempt=attempt["number"], rank=rank)
                assert is_a_count(log) or not log
                assert attempt["outcome"] != "completed" or len(log.split()) == steps[job["job_id"]]
    eventually(lambda: not [log for w in lab.workers for log in w.home.rglob("*.log")], "release")


def test_a_job_that_is_cut_off_runs_once_though_other_workers_are_free(lab):
    job = lab.submit("sh", "-c", WITNESS, 30 * TIMEOUT, target="worker", gpus=1)
    eventually(lambda: lab.log(job))
    host = lab.hosts["abc".index(lab.job(job)["nodes"][0])]
    host.cut()
    eventually(lambda: "--force" in str(lab.job(job)["unwatched"]))
    lab.output(lab.submit("true", target="worker", gpus=2))
    host.restore()
    assert [attempt["outcome"] for attempt in lab.wait(job)["attempts"]] == ["completed"]
    assert not (lab.work / "violations").exists()


def test_a_server_outage_of_several_timeouts_stops_no_unfenced_job(lab):
    unfenced = lab.shell(COUNTING, target="worker", gpus=2)
    pid = read_pid(lab.work / "pid1")
    fenced = lab.shell('echo $$ > "fenced$DIBS_ATTEMPT"; sleep 600', target="worker", fence=True)
    fenced_pid = read_pid(lab.work / "fenced1")
    lab.kill()
    time.sleep(3 * TIMEOUT)
    assert (is_alive(pid), is_alive(fenced_pid)) == (True, False)
    lab.revive()
    read_pid(lab.work / "fenced2")
    lab.open_gate()
    assert [attempt["outcome"] for attempt in lab.wait(unfenced)["attempts"]] == ["completed"]
    assert is_a_count(lab.log(unfenced))
    assert lab.job(fenced)["attempts"][0]["outcome"] == "lost"


def test_ranks_on_different_hosts_reach_rank_0_also_on_the_servers_own(lab):
    on_workers = lab.submit(sys.executable, "-c", MEETING, nodes=3, target="worker")
    assert lab.output(on_workers) == "['1', '2']\n"
    # Rank 0 goes to the fullest node.
    lab.gated(target="local", gpus=3)
    mixed = lab.submit(sys.executable, "-c", MEETING, nodes=4, gpus=1)
    assert lab.output(mixed) == "['1', '2', '3']\n"
    assert lab.job(mixed)["attempts"][0]["replicas"][0]["place"] == "local"

    # Behind a proxy, the server sees only loopback.
    for worker in lab.workers:
        worker.kill()
        worker.until("offline")
    relay = f"Relay({httpx.URL(lab.url).port}, ('{lab.hub.address}', 443))"
    proxy = f"from tests.support.relay import *; {relay}; threading.Event().wait()"
    lab.spawn([*lab.hub.enter, sys.executable, "-c", proxy], {"PYTHONPATH": ROOT})
    worker.url = f"https://{lab.hub.address}"
    worker.start()
    proxied = lab.submit(sys.executable, "-c", MEETING, nodes=2, gpus=1)
    assert lab.output(proxied) == "['1']\n"
    assert [r["place"] for r in lab.job(proxied)["attempts"][0]["replicas"]] == ["local", "worker"]
