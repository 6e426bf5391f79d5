"""What the launches of a job with a runner have beyond those of other jobs."""

import os
import secrets

from msgspec import json
from msgspec.structs import replace

from dibs.control.people import job_tokens
from dibs.model.backend_messages import Launch
from dibs.model.job import Attempt, JobRecord
from dibs.model.resources import CPU
from dibs.model.runners import FACTS_VARIABLE, TOKEN_VARIABLE, RunnerFacts
from dibs.model.units import UNIT


def without_launcher_variables(rendezvous: dict[str, str]) -> dict[str, str]:
    """Returns what such a job keeps of a replica's variables for torchrun.

    Its script starts the ranks itself, on nodes of its own choice, and the gang's port is the
    runner's. A job on one node keeps a port that no other job's torchrun has.
    """
    if "MASTER_PORT" in rendezvous:
        return {}
    return {name: value for name, value in rendezvous.items() if name == "PET_MASTER_PORT"}


def for_runners(
    job: JobRecord, attempt: Attempt, launches: list[Launch], rendezvous: dict[str, str]
) -> list[Launch]:
    """Returns the launches with each runner's facts and token, given rank 0's `rendezvous`."""
    spec, secret, told = job.spec, secrets.token_hex(32), []
    for rank, (replica, launch) in enumerate(zip(attempt.parts, launches, strict=True)):
        facts: RunnerFacts = {
            "name": spec.name or os.path.basename(spec.command[0]),
            "queue": spec.queue,
            "nodes": list(attempt.nodes),
            "rank": rank,
            "gpus": list(replica.gpus),
            "cpus": max(1, dict(spec.request.resources).get(CPU, 0) // UNIT),
            "warn_signal": spec.warn_signal,
            "address": rendezvous.get("MASTER_ADDR", ""),
            "port": int(rendezvous.get("MASTER_PORT", 0)),
            "secret": secret,
        }
        own = {
            FACTS_VARIABLE: json.encode(facts).decode(),
            TOKEN_VARIABLE: job_tokens.issue(job, replica),
        }
        told.append(replace(launch, env=launch.env | own))
    return told
