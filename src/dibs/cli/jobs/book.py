"""`dibs book`, which holds GPUs for interactive use."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import click

from dibs.cli import gpu_words
from dibs.cli.common import SENT_DURATION, connect, examples, format_option
from dibs.cli.interrupts import holding_interrupts
from dibs.cli.jobs.logs_wait import Narrator, describe_end, exit_with_job
from dibs.cli.jobs.options import flags_of, stated_options, working_directory
from dibs.cli.jobs.warnings import passing_on_warnings
from dibs.cli.output import line, local_time, print_json, print_result, say
from dibs.client.connection import Connection
from dibs.client.jobs import Follower, Job, await_start, wait_for_end
from dibs.client.streams import standard_streams
from dibs.client.surroundings import surroundings
from dibs.model.errors import DibsError, Invalid, WrongState
from dibs.model.gpu_variables import without_gpu_variables
from dibs.model.machines import this_machine_id
from dibs.model.text import os_to_wire, quote

_WARNING_SECONDS = 300
_POLL_SECONDS = 10


@click.command()
@click.option("--for", "duration", type=SENT_DURATION, required=True, help="How long to hold them.")
@click.option("--enter", is_flag=True, help="Open a shell that has them, and end with it.")
@click.option("--detach", is_flag=True, help="Return at once, without waiting for its start.")
@flags_of(lambda option: option.offered == "bookings too")
@format_option()
@examples(
    "dibs book -g 2 --for 4h",
    "dibs book --gpu-share 5GB --for 4h",
    "dibs book --for 30m --enter",
    "dibs book --for 30m --enter --target worker",
    "dibs book --at 14:00 --for 2h --detach",
)
def book(duration: str, enter: bool, detach: bool, as_json: bool, **options: Any) -> None:
    """Call dibs on GPUs, for a notebook or a debugger.

    It queues and is charged like a job that cannot be preempted, and takes one GPU unless told
    otherwise. It prefers this machine's GPUs, and prints variables for no others. `dibs cancel`
    ends it early.

    With --at, it sets the GPUs aside for that time, or says why it cannot.
    """
    if enter and detach:
        raise click.UsageError("--enter waits for the booking, so it does not go with --detach")
    connection = connect()
    body = stated_options(options) | {"booking": True, "time_limit": duration}
    if "devices" not in body:
        body.setdefault("gpus", "1")
    here = _this_node(connection)
    on_server = here is not None and here["place"] == "local"
    if here and not (on_server and "label" in body):  # a label asks for a worker
        body["preferred_node"] = here["name"]
    if detach:
        return _book_and_return(connection, body, as_json)
    wants_local = "label" not in body and body.get("target", "local") == "local"
    is_local = on_server and wants_local and ("target" in body or bool(here and here["devices"]))
    if enter and is_local and not shutil.which(_shell()):
        raise Invalid(f"SHELL is {quote(_shell())}, and there is no such program")
    # Nobody could enter it any more, so a lost terminal must not leave it in the queue.
    if enter:
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    if enter and not is_local:
        return _enter_on_its_node(connection, body, as_json)
    job, host, variables = _book(connection, body | ({"target": "local"} if enter else {}))
    job_id, until = job["job_id"], _end_of(job)
    is_here = here is not None and job["nodes"] == [here["name"]]
    if as_json:
        facts = {"job_id": job_id, "host": host, "gpus": job["allocated_gpus"], "env": variables}
        print_json(facts | {"here": is_here, "until": until.isoformat()})
    else:
        simulated = " (simulated)" if job["simulated"] else ""
        cards = f"GPU {variables['CUDA_VISIBLE_DEVICES']}{simulated} on {host}"
        gpus = gpu_words.part_of(cards, job["gpu_fraction"])
        ending = "Leave this shell" if enter else f"`dibs cancel {job_id}`"
        news = (
            f"{job_id} has {gpus} until {local_time(until.isoformat())}. {ending} to end it early."
        )
        export = "export " + " ".join(f"{k}={shlex.quote(v)}" for k, v in variables.items())
        kept = without_gpu_variables(dict(os.environ)) | variables
        if stale := sorted(os.environ.keys() - kept.keys()):  # the limits of an earlier booking
            export = f"unset {' '.join(stale)}; {export}"
        # Off a terminal it may be for `eval`, which would run what the news has in backquotes.
        lines = [news, export] if sys.stdout.isatty() else [export, f"# {news}"]
        if enter:
            lines = [news]
        elif not is_here:
            lines.remove(export)
            say(
                f"{job_id} has {gpus}, which is the node {job['nodes'][0]} and not this machine, "
                f"so this shell gets no variables; log in there, and run: {export}"
            )
        for text in lines:
            line(text)
    if enter:
        sys.stdout.flush()
        raise click.exceptions.Exit(_enter(connection, job_id, variables))
    return None


def _book_and_return(connection: Connection, body: dict[str, Any], as_json: bool) -> None:
    reply = connection.call("POST", "/api/v1/jobs", body)
    say(*reply["warnings"])
    job_id = reply["job_id"]
    standing = f"waits: {reply['reason']}" if reply["reason"] else f"is {reply['status']}"
    after = f"Once it runs, `dibs logs {job_id}` prints its variables"
    print_result(reply, as_json, f"{job_id} {standing}. {after}.")


def _enter_on_its_node(connection: Connection, body: dict[str, Any], as_json: bool) -> None:
    """Makes a booking that is itself a shell, on whichever machine has its GPUs, and attaches."""
    from dibs.cli.jobs.interactive.following import take_part
    from dibs.cli.jobs.interactive.session import await_start_or_detach

    out = sys.stderr if as_json else sys.stdout
    shell = {"command": standard_streams.shell_command(), "cwd": os_to_wire(working_directory())}
    body = body | surroundings() | shell | {"interactive": True}
    if standard_streams.is_terminal(out):
        body = standard_streams.with_terminal(body)
    with holding_interrupts() as interrupts:
        reply = connection.call("POST", "/api/v1/jobs", body)
    job_id = reply["job_id"]
    try:
        if interrupts:
            raise KeyboardInterrupt
        say(*reply["warnings"])
        wait = await_start_or_detach if "terminal" in body else await_start
        if not (job := wait(connection, job_id, Narrator()))["is_terminal"]:
            gpus, until = gpu_words.granted(job), local_time(_end_of(job).isoformat())
            say(f"{job_id} has {gpus} on {job['nodes'][0]} until {until}, or until you exit")
        with passing_on_warnings(connection, job_id, say, reply["warnings"]):
            follower = Follower(connection, job_id, attempt=1)
            take_part(connection, job_id, "terminal" in body, follower, out)
    except KeyboardInterrupt:
        with suppress(WrongState):
            connection.call("POST", f"/api/v1/jobs/{job_id}/cancel")
            say(f"{job_id} is cancelled")
        raise
    if job["started_at"]:
        say(f"the booking {job_id} and its shell have ended; you are back on {os.uname().nodename}")
    exit_with_job(connection, job_id, as_json)


def _shell() -> str:
    return os.environ.get("SHELL") or "sh"


def _this_node(connection: Connection) -> dict[str, Any] | None:
    """Returns the node that has this machine's GPUs: the server's own, or else a worker."""
    own = this_machine_id()
    nodes = connection.get("/api/v1/nodes")["nodes"]
    here = [node for node in nodes if own and node["machine_id"] == own]
    # A worker that is gone may still be listed, beside the one that took its place.
    return min(
        here, key=lambda node: (not node["devices"], node["status"] == "offline"), default=None
    )


def _book(connection: Connection, body: dict[str, Any]) -> tuple[Job, str, dict[str, str]]:
    """Submits a booking and waits for its start. Returns it, its host, and its GPUs' variables."""
    connection.get("/api/v1/server")
    with holding_interrupts() as interrupts:
        reply = connection.call("POST", "/api/v1/jobs", body)
    job_id, said = reply["job_id"], b""
    try:
        if interrupts:
            raise KeyboardInterrupt
        say(*reply["warnings"])
        for chunk in Follower(connection, job_id, attempt=1).to_the_end(Narrator()):
            if (said := said + chunk).endswith(b"\n\n"):
                break
    except KeyboardInterrupt:
        connection.call("POST", f"/api/v1/jobs/{job_id}/cancel")
        say(f"{job_id} is cancelled")
        raise
    job = connection.get(f"/api/v1/jobs/{job_id}")
    if job["is_terminal"]:
        raise DibsError(describe_end(job))
    variables = dict(sorted(entry.split("=", 1) for entry in said.decode().split()))
    return job, variables.pop("host"), variables


def _end_of(job: Job) -> datetime:
    return datetime.fromisoformat(job["started_at"]) + timedelta(seconds=job["time_limit"])


def _is_near(end: datetime) -> bool:
    return end.timestamp() - time.time() < _WARNING_SECONDS


def _enter(connection: Connection, job_id: str, variables: dict[str, str]) -> int:
    """Runs a shell on the booked GPUs, and returns its exit status. Either's end ends both."""
    inherited = without_gpu_variables(dict(os.environ))
    if "ROCR_VISIBLE_DEVICES" in variables:
        inherited.pop("HIP_VISIBLE_DEVICES", None)
    try:
        shell = subprocess.Popen([_shell()], env=inherited | variables | {"DIBS_JOB_ID": job_id})
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, lambda *_: shell.send_signal(signal.SIGHUP))
        threading.Thread(target=_hang_up_at_the_end, args=(job_id, shell), daemon=True).start()
        with passing_on_warnings(connection, job_id, say):
            code = shell.wait()
    finally:
        connection.call("POST", f"/api/v1/jobs/{job_id}/cancel")
    return 128 - code if code < 0 else code


def _hang_up_at_the_end(job_id: str, shell: subprocess.Popen[bytes]) -> None:
    connection, warned_of = connect(may_start=False), None
    while shell.returncode is None:
        job = None
        with suppress(DibsError):
            job = wait_for_end(connection, job_id, time.monotonic() + _POLL_SECONDS)
        if job is None:
            time.sleep(1)
        elif job["is_terminal"] and shell.returncode is None:
            say(f"the booking {job_id} has ended, and its shell ends with it")
            return shell.send_signal(signal.SIGHUP)
        elif (end := _end_of(job)) != warned_of and _is_near(end):
            warned_of = end
            say(
                f"this shell ends at {local_time(end.isoformat())}; `dibs edit {job_id} "
                "--time-limit DURATION` extends it"
            )
    return None
