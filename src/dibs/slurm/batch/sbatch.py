"""`sbatch`, which queues a batch script."""

import math
import os
import re
import sys
import time
from typing import Any

from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.origin import commit_of
from dibs.client.surroundings import check_cwd
from dibs.model.errors import Invalid, NotFound, Rejected
from dibs.slurm import console
from dibs.slurm.batch.job import batch_job, request_of
from dibs.slurm.batch.script import NO_HETEROGENEOUS_JOBS, read_script
from dibs.slurm.batch.script_text import read_file, text_of
from dibs.slurm.hostlist import compress_hosts
from dibs.slurm.options import flags_of, help_or_version
from dibs.slurm.parser import parse
from dibs.slurm.submission import Translation

_USAGE = "sbatch [OPTION...] [SCRIPT [ARGUMENT...]]"


def main(arguments: list[str]) -> int:
    given, words = parse(arguments, flags_of("sbatch"))
    stated = dict(given)
    if answer := help_or_version("sbatch", _USAGE, stated):
        print(answer)
        return 0
    if words[:1] == [":"]:
        raise Invalid(NO_HETEROGENEOUS_JOBS)
    path = None
    if "wrap" in stated:
        if words:
            raise Invalid("Script arguments not permitted with --wrap option")
        # The first command ends the directives, so that the wrapped text can hold none.
        script = read_script("#!/bin/sh\n")._replace(text=f"#!/bin/sh\n{stated['wrap']}\n")
    else:
        path = _find_script(words[0], stated.get("chdir")) if words else None
        script = read_script(text_of(read_file(path)))
    request = request_of(script, given)
    connection = console.connect()
    in_array = request.array is not None
    job = batch_job(connection, script, request, path, [_plain(w, in_array) for w in words[1:]])
    is_quiet = request.has("quiet")
    if not is_quiet:
        console.say(*job.remarks)
    reply = _submit(connection, job.fields)
    if not is_quiet:
        console.say(*reply["warnings"])
    if reply["dry_run"]:
        console.say(_forecast(connection, job, reply))
        return 0
    number = reply["group_number"] if in_array else reply["number"]
    if reply["status"] == "cancelled":
        console.say(f"job {number} was {reply['reason']}")
    elif reply["requires_approval"] and not is_quiet:
        console.say(f"job {number} waits: {reply['reason']}")
    if not is_quiet or request.has("parsable"):
        print(number if request.has("parsable") else f"Submitted batch job {number}")
    if not request.has("wait"):
        return 0
    sys.stdout.flush()
    return _exit_code(connection, reply)


def _find_script(word: str, chdir: str | None) -> str:
    """Returns a script's path. A bare name is looked for in `--chdir`, here, and along PATH."""
    if word.startswith((".", "/")):
        return word
    folders = [chdir or "", "", *os.get_exec_path()]
    paths = (os.path.join(folder, word) for folder in folders)
    return next((path for path in paths if os.path.exists(path) and not os.path.isdir(path)), word)


def _plain(argument: str, in_array: bool) -> str:
    """Returns an argument in which dibs will fill in no placeholder."""
    names = "script|index" if in_array else "script"
    return re.sub(rf"(?<!\$)\{{({names})\}}", r"{\g<0>}", argument)


def _submit(connection: Connection, body: dict[str, Any]) -> dict[str, Any]:
    try:
        check_cwd(connection, body)
        reply: dict[str, Any] = connection.call("POST", "/api/v1/jobs", body | commit_of(body))
    except (Invalid, NotFound, Rejected) as refusal:
        raise Invalid(f"Batch job submission failed: {refusal}") from None
    return reply


def _forecast(connection: Connection, job: Translation, reply: dict[str, Any]) -> str:
    """Returns the line of `--test-only`. No job is made, so it has no number."""
    if reply["waiting"]:
        return f"Job 0 would wait: {reply['reason']}"
    nodes = reply["nodes"] or [connection.get("/api/v1/status")["local"]["node"]]
    cpus = job.fields["cpus"] * job.size.nodes
    return (
        f"Job 0 to start at {time.strftime('%Y-%m-%dT%H:%M:%S')} using {cpus} processors on nodes "
        f"{compress_hosts(dict.fromkeys(nodes))} in partition {job.queue}"
    )


def _exit_code(connection: Connection, reply: dict[str, Any]) -> int:
    """Waits for the job, or for all of an array, and returns the highest exit code."""
    group = reply["group_id"]
    path = f"/api/v1/groups/{group}" if group else f"/api/v1/jobs/{reply['job_id']}"
    ended = groups.await_outcome(connection, path, math.inf)
    assert ended is not None
    if ended["status"] == "completed":
        return 0
    jobs = groups.members(connection, group, None) if group else [ended]
    return max([1, *(job.get("exit_code") or 0 for job in jobs if not job.get("signal"))])
