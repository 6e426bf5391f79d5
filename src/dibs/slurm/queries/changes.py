"""What `scontrol` changes: `hold`, `release`, `requeue`, and `update` of a job or a node."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dibs.client.connection import Connection, percent_encode
from dibs.client.jobs import requeue
from dibs.client.surroundings import local_zone
from dibs.model.errors import DibsError, Forbidden, Invalid
from dibs.model.job_numbers import Numbered
from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.model.text import os_to_wire, printable
from dibs.slurm import annotations, console, values
from dibs.slurm.hostlist import expand_hosts
from dibs.slurm.queries import fetching
from dibs.slurm.queries.jobs import SlurmJob
from dibs.slurm.submission import dependency_fields
from dibs.slurm.times import read_moment

_Body = dict[str, Any]
# It gets the jobs that one id means, and the route of their group if the id is a whole array's.
_Change = Callable[[Connection, Sequence[SlurmJob], str | None], None]

_FINISHED = "Job has already finished"
_NOTES = {"comment": annotations.COMMENT, "account": annotations.ACCOUNT, "qos": annotations.QOS}


def run(command: str, words: Sequence[str]) -> int:
    if command == "update":
        return _update(words)
    change = _requeue if command == "requeue" else partial(_set_held, command != "release")
    lists = (
        word.partition("=")[2] if word.lower().startswith("job") and "=" in word else word
        for word in words
    )
    return _for_each(fetching.words_of(lists), change, takes_names=command != "requeue")


def _for_each(words: Sequence[str], change: _Change, takes_names: bool = False) -> int:
    """Makes the change for each id. One that is refused does not stop the others."""
    connection, status = console.connect(), 0
    for word in words or [""]:
        try:
            jobs, group = _meant(connection, word, takes_names)
            if not jobs:
                raise Invalid("Invalid job id specified")
            change(connection, jobs, group)
        except DibsError as error:
            cause = "Access/permission denied" if isinstance(error, Forbidden) else str(error)
            detail = f" ({error})" if isinstance(error, Forbidden) else ""
            print(printable(f"{cause} for job {word}{detail}"), file=sys.stderr)
            status = 1
    return status


def _meant(
    connection: Connection, word: str, takes_names: bool
) -> tuple[list[SlurmJob], str | None]:
    try:
        wanted = fetching.read_id(word)
    except fetching.BadJobId:
        named = (
            takes_names
            and word
            and fetching.fetch(connection, mine=True, names=[os_to_wire(word)], whole=True).jobs
        )
        return named or [], None
    if wanted.step:
        return [], None
    jobs = fetching.fetch(connection, [wanted], ended_since=0, details=True, whole=True).jobs
    is_group = jobs and wanted.indices is None and jobs[0].brief["number"] != wanted.number
    return jobs, f"/api/v1/groups/{Numbered(wanted.number).exact}" if is_group else None


def _path(job: SlurmJob) -> str:
    return f"/api/v1/jobs/{job.brief['job_id']}"


def _unfinished(jobs: Sequence[SlurmJob]) -> list[SlurmJob]:
    if not (unfinished := [job for job in jobs if job.is_unfinished]):
        raise Invalid(_FINISHED)
    return unfinished


def _set_held(
    held: bool, connection: Connection, jobs: Sequence[SlurmJob], group: str | None
) -> None:
    waiting = [job for job in _unfinished(jobs) if job.state == "PENDING"]
    if held and not waiting:
        raise Invalid("Job is no longer pending execution")
    for path in [group] if group and waiting else map(_path, waiting):
        connection.call("POST", f"{path}/{'hold' if held else 'release'}")


def _requeue(connection: Connection, jobs: Sequence[SlurmJob], _: str | None) -> None:
    """Stops running jobs and gives them back their places, or else retries those that failed."""
    if any(job.note(annotations.NO_REQUEUE) for job in jobs):
        raise Invalid("Requested operation is presently disabled")
    running = [job for job in jobs if job.is_unfinished and job.run]
    failed = [job for job in jobs if not job.is_unfinished and job.state != "COMPLETED"]
    if not (running or failed):
        is_pending = any(job.state == "PENDING" for job in jobs)
        raise Invalid("Job is pending execution" if is_pending else _FINISHED)
    for job in failed:
        reply = connection.call("POST", f"{_path(job)}/retry", {})
        if not job.array_number:
            console.say(f"job {job.label} had ended, so it runs again as job {reply['number']}")
    for job in running:
        requeue(connection, job.brief["job_id"], len(job.attempts))


def _update(words: Sequence[str]) -> int:
    stated = _pairs(words)
    for key in ("jobid", "job"):
        if key in stated:
            ids = fetching.words_of([stated.pop(key)])
            return _for_each(ids, _job_update(stated))
    for key in ("nodename", "node"):
        if key in stated:
            return _update_nodes(expand_hosts(stated.pop(key)), stated)
    for key in ("partitionname", "partition"):
        if key in stated:
            return _update_partition(stated.pop(key), stated)
    raise Invalid("No valid entity in update command; give JobId=, NodeName= or PartitionName=")


def _pairs(words: Sequence[str]) -> dict[str, str]:
    """Returns the values by their keys in lower case. `TimeLimit+=5` is `TimeLimit=+5`."""
    if len(words) > 1 and "=" not in words[0] + words[1]:  # as in `update job 123 TimeLimit=5`
        words = [f"{words[0]}={words[1]}", *words[2:]]
    stated = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise Invalid(f"Invalid input: {word}; write KEY=VALUE")
        bare = key.rstrip("+-")
        stated[bare.lower()] = key[len(bare) :] + os_to_wire(value)
    return stated


def _not_supported(key: str, supported: str) -> Invalid:
    return Invalid(f"Update of this parameter is not supported: {key}; dibs updates {supported}")


def _job_update(stated: dict[str, str]) -> _Change:
    """Reads all that is stated before anything changes."""
    if not stated:
        raise Invalid("No changes specified")
    body: _Body = {}
    sign, seconds, priority = "", None, None
    for key, text in stated.items():
        try:
            if key in ("timelimit", "time"):
                sign = text[0] if text[:1] in ("+", "-") and text != "-1" else ""
                seconds = values.time_limit(text.removeprefix(sign))
            elif key == "priority":
                priority = values.count(text)
            elif key in _NOTES:
                body.setdefault("annotations", {})[_NOTES[key]] = text
            else:
                body |= _edit_fields(key, text)
        except ValueError as error:
            raise Invalid(f"Invalid {key} value: {error}") from None

    def limit_of(job: SlurmJob) -> _Body:
        if seconds is None:
            return {}
        limit = float(seconds)
        if sign and not job.time_limit:
            raise Invalid("No time limit to add to or take from")
        if sign and (limit := (job.time_limit or 0) + int(f"{sign}{seconds}")) <= 0:
            raise Invalid("Job time limit decrement too large")
        return {"time_limit": f"{limit:.0f}s" if limit else "none"}

    def change(connection: Connection, jobs: Sequence[SlurmJob], group: str | None) -> None:
        singly = _unfinished(jobs)
        waiting = [job for job in singly if job.state == "PENDING"]
        edits = []
        if group and (waiting or "max_parallel" in body) and not sign:
            edits.append((group, body | (limit_of(waiting[0]) if waiting else {})))
            edits += [(_path(job), limit_of(job)) for job in singly if job.state != "PENDING"]
        else:
            edits += [(_path(job), body | limit_of(job)) for job in singly]
        for path, edit in edits:
            warnings = connection.call("PATCH", path, edit)["warnings"] if edit else []
            # The server says that a group's running jobs stay as they are, but they get the limit.
            console.say(*(each for each in warnings if body or "running jobs" not in each))
        if priority == 0:
            _set_held(True, connection, jobs, group)
        elif priority:
            for path in [group] if group else map(_path, singly):
                connection.call("POST", f"{path}/priority", {"priority": priority - 1})

    return change


def _edit_fields(key: str, text: str) -> _Body:
    match key:
        case "name" | "jobname":
            return {"name": text}
        case "partition":
            return {"queue": text}
        case "dependency":
            lifted = {"after": [], "after_any": [], "after_failed": [], "one_at_a_time": False}
            return lifted | dependency_fields(values.conditions(text))
        case "starttime" | "eligibletime":
            then = read_moment(text)
            at = then.isoformat() if then.timestamp() > time.time() + 1 else "none"
            return {"at": at, "timezone": local_zone()}
        case "arraytaskthrottle":
            return {"max_parallel": values.count(text) or MAX_BATCH_JOBS}
        case "minmemorynode":
            return {"memory": f"{values.mebibytes(text)}Mi"}
        case "reqnodelist" | "nodelist":
            return {"node": expand_hosts(text)}
        case "excnodelist":
            return {"exclude_node": expand_hosts(text)}
    raise _not_supported(
        key,
        "TimeLimit, JobName, Partition, Dependency, StartTime, ArrayTaskThrottle, MinMemoryNode, "
        "ReqNodeList, ExcNodeList, Priority, Comment, Account and QOS",
    )


def _update_nodes(names: Sequence[str], stated: dict[str, str]) -> int:
    state, reason = stated.pop("state", "").upper(), stated.pop("reason", None)
    if stated or state not in ("DRAIN", "RESUME", "UNDRAIN", "IDLE") or not names:
        raise _not_supported(min(stated, default=f"State={state}"), "State=DRAIN and State=RESUME")
    connection = console.connect()
    for name in names:
        if state == "DRAIN":
            connection.call("POST", "/api/v1/nodes/drain", {"node": name, "reason": reason})
        else:
            connection.call("POST", "/api/v1/nodes/resume", {"node": name})
    return 0


def _update_partition(name: str, stated: dict[str, str]) -> int:
    state = stated.pop("state", "").upper()
    if stated or state not in ("UP", "DRAIN"):
        raise _not_supported(min(stated, default=f"State={state}"), "State=DRAIN and State=UP")
    action = "open" if state == "UP" else "close"
    console.connect().call("POST", f"/api/v1/queues/{percent_encode(name)}/{action}")
    return 0
