"""A made-up past, written straight into the database of a server that is stopped."""

import random
import time
from itertools import count

from msgspec.structs import replace

from dibs.control.state.usage import usage_of
from dibs.model.job import GROUP_PREFIX, Attempt, Event, JobRecord, JobSpec, Replica, SweepPoint
from dibs.model.node import Place
from dibs.model.resources import Request
from dibs.model.states import Outcome, Status
from dibs.model.transaction import Changes
from dibs.store import Store

TASKS = {
    "vision": ["vit-b16", "dino-distill", "sam-lora", "clip-probe", "depth-v2"],
    "speech": ["whisper-ft", "tts-vocoder", "ctc-baseline", "diarize"],
    "language": ["sft-8b", "dpo-8b", "reward-model", "eval-mmlu", "moe-ablation"],
    "robotics": ["grasp-policy", "sim2real", "world-model"],
}
_SPLITS = [(8,), (4, 4), (4, 2, 2), (4, 2, 1, 1), (2, 2, 2, 1, 1)]
_AT_A_TIME = 5000


def write_history(db, nodes, people, jobs, seconds, busy_since=None, sweep=0):
    """About so many ended jobs, over so long, on nodes of eight GPUs. Returns the last of them.

    `people` are (id, name, queue). `busy_since` says from when each (node, GPU) is taken.
    The last `sweep` jobs are one array, of the first person.
    """
    dice, now, runs = random.Random(0), time.time(), []
    lanes = []
    for nth, node in enumerate(nodes):
        indices = count()
        lanes += [(node, tuple(next(indices) for _ in range(n))) for n in _SPLITS[nth % 5]]
    mean = seconds * len(lanes) / jobs
    for node, gpus in lanes:
        end = min((busy_since or {}).get((node, gpu), now) for gpu in gpus)
        for _ in range(-(-jobs // len(lanes))):
            end -= mean * dice.choice((0.01, 0.02, 0.05, 0.5))
            runs.append((end - mean * dice.uniform(0.2, 1.5), end, node, gpus))
            end = runs[-1][0]
    store = Store.open(db)
    try:
        with store.read() as reader:
            first = reader.last_job_number() + 1
        changes = Changes(payloads={"made-up": b"{}"})
        group_number = first + jobs - sweep
        for number, run in enumerate(sorted(runs)[-jobs:], first):
            if number < group_number:
                job = _add(changes, dice, number, dice.choice(people), *run)
            else:
                job = _add(changes, dice, number + 1, people[0], *run)
                _join_array(job, group_number)
            if len(changes.new_jobs) == _AT_A_TIME:
                store.commit(changes)
                changes = Changes()
        store.commit(changes)
    finally:
        store.close()
    return job


def _join_array(job, group_number):
    job.group_id, job.group_number = f"{GROUP_PREFIX}{_id_of(group_number + 1)}", group_number
    job.array_index = job.number - group_number
    point = SweepPoint((("index", str(job.array_index)),), "grid")
    job.spec = replace(job.spec, name="grid", point=point)


def _id_of(number):
    return f"{number * 0x9E3779B1 % 2**31:08x}"  # with a digit first, unlike the server's own


def _add(changes, dice, number, person, started, ended, node, gpus):
    user_id, user, queue = person
    task = dice.choice(TASKS.get(queue, TASKS["vision"]))
    outcome = dice.choices((Outcome.COMPLETED, Outcome.FAILED, Outcome.CANCELLED), (92, 4, 4))[0]
    error = {Outcome.FAILED: "exit code 1", Outcome.CANCELLED: f"cancelled by {user}"}.get(outcome)
    cards = {"gpus": gpus, "gpu_uuids": tuple(f"GPU-{node}-{gpu}" for gpu in gpus)}
    part = Replica(handle=f"made-up-{number}", node=node, place=Place.WORKER, **cards)
    attempt = Attempt(
        number=1,
        handle=part.handle,
        nodes=(node,),
        **cards,
        started_at=started,
        started_steady=0.0,
        ended_at=ended,
        exit_code=int(outcome is not Outcome.COMPLETED),
        outcome=outcome,
        detail=error,
        parts=[part],
    )
    spec = JobSpec(
        command=("python", "train.py", "--config", f"configs/{task}.yaml", f"--seed={number}"),
        cwd=f"/home/{user}/{task}",
        request=Request(gpus=len(gpus)),
        name=f"{task}-{dice.randrange(2, 40)}",
        queue=queue,
    )
    job = changes.new_jobs[number] = JobRecord(
        number=number,
        id=_id_of(number),
        user_id=user_id,
        user=user,
        team=queue,
        spec=spec,
        payload_digest="made-up",
        queued_at=started - dice.expovariate(1 / 400),
        priority=10,
        max_attempts=3,
        status=Status(outcome.value),
        started_at=started,
        completed_at=ended,
        error=error,
        attempts=[attempt],
    )
    changes.usage.append(usage_of(job, attempt, ended))
    changes.events += [
        (number, Event(job.queued_at, "submitted", user, f"to queue {queue}")),
        (number, Event(started, "started", "dibs", f"attempt 1 on {node}")),
        (number, Event(ended, outcome.value, "dibs", error or "exit code 0")),
    ]
    return job
