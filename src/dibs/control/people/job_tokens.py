"""The token with which a job that has a runner calls the server as its owner, while it runs.

Each replica has its own. A worker can read those of its jobs, so what such a token submits stays on
the nodes that the job has already, unless all of the job's workers are `trusted_workers`. It takes
all, since each node of a job can start processes on the others, and so read their tokens.
"""

import hmac
import secrets
from typing import NamedTuple

from dibs.control.people.tokens import digest_of
from dibs.control.state.view import StateView
from dibs.model.errors import Unauthenticated
from dibs.model.job import Attempt, JobRecord, Replica
from dibs.model.node import Place
from dibs.model.people import EVERYONE

JOB_TOKEN_PREFIX = "dibsj_"


class CallingJob(NamedTuple):
    """The job whose token a request has."""

    id: str
    user_id: int
    untrusted: tuple[str, ...]  # those of its nodes that confine it
    confined_to: tuple[str, ...]  # the only nodes on which it may run anything; none if it is free


def issue(job: JobRecord, replica: Replica) -> str:
    """Returns a new token for a replica, which keeps only its digest."""
    secret = f"{JOB_TOKEN_PREFIX}{job.id}_{secrets.token_hex(32)}"
    replica.token_digest = digest_of(secret)
    return secret


def job_of(state: StateView, secret: str) -> CallingJob:
    """Returns the job that a token was made for, or refuses one whose replica has ended."""
    job = state.jobs.get(secret.removeprefix(JOB_TOKEN_PREFIX).partition("_")[0])
    if job and (attempt := job.running_attempt):
        for replica in attempt.parts:
            if not replica.end and hmac.compare_digest(replica.token_digest, digest_of(secret)):
                untrusted = _untrusted_nodes(state, attempt)
                nodes = tuple(dict.fromkeys(attempt.nodes)) if untrusted else ()
                return CallingJob(job.id, job.user_id, untrusted, nodes)
    raise Unauthenticated("that job's token has ended with its attempt")


def _untrusted_nodes(state: StateView, attempt: Attempt) -> tuple[str, ...]:
    trusted = (state.settings.trusted_workers or "").split(",")
    if EVERYONE in trusted:
        return ()
    remote = dict.fromkeys(each.node for each in attempt.parts if each.place is not Place.LOCAL)
    return tuple(node for node in remote if node not in trusted)
