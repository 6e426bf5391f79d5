"""A busy lab to look at: eight real workers with eight faked GPUs each, and a made-up past."""

import json
import math
import random
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from dibs.node.keeper.gpu_locks import lock_path
from tests.support.fakes.nvml import MIB, FakeNvml, card
from tests.support.history import write_history
from tests.support.lab import eventually
from tests.support.team import team_lab
from tests.support.workers import Worker

GPU = "nvidia.com/gpu"
NODES = [f"node-{number}" for number in range(1, 9)]
PEOPLE = {
    "ada": ("admin", "vision"),
    "bo": ("researcher", "vision"),
    "chen": ("lead", "language"),
    "dara": ("researcher", "language"),
    "eli": ("researcher", "speech"),
    "femi": ("researcher", "robotics"),
}
QUEUES = {
    "perception": {"deserved": {GPU: 32}},
    "vision": {"parent": "perception", "deserved": {GPU: 20}, "guarantee": {"resource": {GPU: 8}}},
    "speech": {"parent": "perception", "deserved": {GPU: 12}, "capability": {GPU: 16}},
    "language": {"deserved": {GPU: 24}, "capability": {GPU: 40}},
    "robotics": {"deserved": {GPU: 8}},
}
# Who submits what, in order. The last ones take back what language has borrowed.
RUNNING = [
    *[("chen", name, 8) for name in ("pretrain-1b", "sft-8b", "dpo-8b")],
    *[("dara", name, 4) for name in ("reward-model", "moe-ablation", "eval-mmlu", "long-context")],
    ("ada", "dino-distill", 8),
    ("bo", "sam-lora", 2),
    ("bo", "notebook", 1),
    ("eli", "diarize", 0.5),
    ("eli", "vad-tune", 0.5),
    ("eli", "whisper-ft", 4),
    ("femi", "world-model", 4),
    ("femi", "grasp-policy", 2),
    ("eli", "tts-vocoder", 2),
    ("ada", "vit-l16", 4),
]
TRAIN = r"""#!/bin/sh
printf '\033[2m%s\033[0m \033[32mINFO\033[0m %s\n' 21:04:11 'loaded 1,281,167 samples' \
    21:04:19 'model has 86.6M parameters' 21:04:20 'resuming from checkpoints/last.pt'
for epoch in 1 2 3 4 5 6 7 8 9; do
    printf 'epoch %s:  40%%|████████            |\r' $epoch
    printf 'epoch %s: 100%%|\033[32m████████████████████\033[0m| ' $epoch
    printf '5004/5004 [21:07, 3.95it/s, '
    printf 'loss=\033[1m%s.%s\033[0m]\n' $((4 - epoch / 3)) $((9 - epoch % 3 * 3))$epoch
done
case "$*" in
*lr=0.03*)
    printf 'step 412: loss=nan\n\033[31mFloatingPointError\033[0m: the loss diverged\n'
    exit 1;;
*lr=0.0001*batch=64*)
    printf "FileNotFoundError: [Errno 2] No such file or directory: 'warmup/slow.yaml'\n"
    exit 1;;
*lr=0.01*batch=256*|*--batch=512*)
    printf '  File "train.py", line 212, in step\n    loss.backward()\n'
    printf '\033[31mtorch.OutOfMemoryError\033[0m: CUDA out of memory. Tried to allocate 9.50 GiB\n'
    exit 1;;
*--lr=*)
    awk -v lr="${2#*=}" -v batch="${3#*=}" 'BEGIN {
        loss = 1.9 + (log(lr / batch) + 11.2) ^ 2 / 16 - batch / 2000
        printf "{\"loss\": %.4f, \"val\": {\"top1\": %.3f}}", loss, 1.2 - loss / 4.4
    }' > "$DIBS_RESULT"
    exit 0;;
esac
printf '\033[33mWARNING\033[0m the data loader is falling behind; try more workers\n'
printf 'epoch 10:  65%%|\033[36m█████████████\033[0m       | 3253/5004 [13:44, 3.94it/s]'
exec sleep 100000
"""


@contextmanager
def showroom():
    """Yields the lab, its people by name, and its running jobs' ids by name."""
    machines = {node: [card(bus=bus) for bus in range(8)] for node in NODES}
    try:
        with team_lab(None) as lab:
            try:
                yield lab, *_furnish(lab.start("--no-local-jobs", gpus=None), machines)
            finally:
                _end_jobs(lab)
    finally:
        for device in (device for cards in machines.values() for device in cards):
            with suppress(FileNotFoundError):
                Path(lock_path(device["uuid"])).unlink()


@contextmanager
def small_lab(database):
    """Two faked GPUs that are 90% busy, an `admin`, and a researcher, `ada`."""
    cards = [card(bus=bus, busy=90) for bus in range(2)]
    with team_lab(database) as lab:
        (nvml := FakeNvml(lab.folder / "nvml.json")).set(*cards)
        lab.start(gpus=None, program=nvml.program, env={"FAKE_NVML_SECONDS": 1})
        lab.admin, lab.ada = lab.add_user("root-2", "admin"), lab.add_user("ada", team="vision")
        yield lab
    for each in cards:
        Path(lock_path(each["uuid"])).unlink(missing_ok=True)


def _end_jobs(lab):
    """They work outside the lab's folder, where closing it would not find them."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("PATH", "").startswith(f"{lab.work}:"):
                process.kill()


def _furnish(lab, machines):
    lab.limits(worker_heartbeat_seconds=2, enable_fair_share=True)
    workers = []
    for node, cards in machines.items():
        (nvml := FakeNvml(lab.folder / f"{node}.json")).set(*cards)
        flags = "--persistent", "--shared-fs"
        workers.append(Worker(lab, node, *flags, gpus=None, program=nvml.program))
        workers[-1].start(env={"FAKE_NVML_SECONDS": 2})
    manifests = [{"kind": "Queue", "metadata": {"name": n}, "spec": s} for n, s in QUEUES.items()]
    lab.post("/api/v1/queues", {"manifest": "\n---\n".join(map(json.dumps, manifests))})
    people = {name: lab.add_user(name, role, team=team) for name, (role, team) in PEOPLE.items()}
    (lab.work / "train").write_text(TRAIN)
    (lab.work / "train").chmod(0o755)

    def train(who, name, gpus, *flags, **options):
        options |= {"name": name, "gpus": gpus, "queue": PEOPLE[who][1], "grace": 1}
        options |= {"cwd": "/srv", "env": {"PATH": f"{lab.work}:/usr/bin:/bin"}}
        return people[who].submit("train", f"--config=configs/{name}.yaml", *flags, **options)

    _write_past(lab, people, workers)
    lab.wait(train("bo", "depth-v2", 4, "--batch=512"))
    axes = {"lr": ["0.03", "0.01", "0.003", "0.001", "0.0001"], "batch": [64, 128, 256]}
    scan = train("ada", "lr-scan", 1, "--lr={lr}", "--batch={batch}", sweep=axes)
    lab.get(f"/api/v1/groups/g{scan}/wait")
    running = {
        name: train(who, name, gpus, time_limit="8h", port=name == "notebook")
        for who, name, gpus in RUNNING
    }
    lab.wait(running["vit-l16"], "running")
    train("femi", "sim2real", 8, time_limit="2h")
    train("eli", "ctc-seeds", 8, "--seed={index}", array="1-16", time_limit="1h")
    train("ada", "eval-imagenet", 1, after=[running["dino-distill"]])
    train("dara", "pretrain-7b", 8, time_limit="72h", requires_approval=True)
    lab.rule("cost_exceeds", 50, name="Costly cloud jobs", exempt_levels=["admin"])
    lab.budget(team="language", gpu_hours=20000, per="month", action="warn")
    lab.budget(user="eli", usd=500, per="month")
    window = {"node": "node-8", "at": "+48h", "duration": "3h", "reason": "new drivers"}
    lab.post("/api/v1/nodes/drain", window)
    _backdate(lab, running, workers)
    _keep_busy(lab, machines, running)
    return people, running


@contextmanager
def _stopped(lab, workers):
    lab.stop()
    yield
    lab.start("--no-local-jobs", "--port", httpx.URL(lab.url).port, gpus=None)
    for worker in workers:
        worker.until("idle", "busy")


def _write_past(lab, people, workers):
    owners = [(person.id, name, PEOPLE[name][1]) for name, person in people.items()]
    taken = {(node, gpu): time.time() - 4 * 3600 for node in NODES for gpu in range(8)}
    with _stopped(lab, workers):
        write_history(lab.db, NODES, owners, 3500, 28 * 86400, taken)


def _backdate(lab, running, workers):
    """What has really run took seconds. This makes hours of them."""
    now = time.time()
    ((began,),) = lab.sql("SELECT min(queued_at) FROM jobs WHERE status = 'running'")
    real = "(SELECT number FROM jobs WHERE payload_digest != 'made-up')"
    tables = {
        "jobs": ("number", ("queued_at", "started_at", "completed_at")),
        "attempts": ("job_number", ("started_at", "ended_at")),
        "events": ("job_number", ("at",)),
    }
    factor = 4 * 3600 / (now - began)
    with _stopped(lab, workers):
        for table, (key, columns) in tables.items():
            moved = ", ".join(f"{name} = {now} - ({now} - {name}) * {factor}" for name in columns)
            lab.sql(f"UPDATE {table} SET {moved} WHERE {key} IN {real}")
        ((started,),) = lab.sql("SELECT started_at FROM jobs WHERE name = 'dino-distill'")
        lines = []
        for nth in range(200):
            busy = 35 if nth % 22 == 21 else min(nth * 30, 93 + 3 * math.sin(nth * nth))
            sample = {"at": started + (now - started) * nth / 200, "busy": busy}
            sample |= {"least_busy": busy * 0.9, "memory_used": min(nth, 3) * 150_000 * MIB}
            lines.append(json.dumps(sample | {"memory": 8 * 81559 * MIB}))
        (lab.home / "logs" / f"{running['dino-distill']}.1.gpus").write_text("\n".join(lines))


def _keep_busy(lab, machines, running):
    dice = random.Random(0)
    nodes = lab.get("/api/v1/nodes")["nodes"]
    holders = {
        gpu["uuid"]: [each["job_id"] for each in gpu["holders"]]
        for node in nodes
        for gpu in node["devices"]
    }
    for node, cards in machines.items():
        for device in (device for device in cards if holders[device["uuid"]]):
            idles = running["notebook"] in holders[device["uuid"]]
            device |= {"busy": 0 if idles else dice.randint(78, 100), "used": 56_000 * MIB}
        FakeNvml(lab.folder / f"{node}.json").set(*cards)

    def has_idled():
        return (lab.job(running["notebook"])["gpu_use"][0]["idle_seconds"] or 0) > 62

    eventually(has_idled, "a GPU to be flagged as idle", timeout=120)
