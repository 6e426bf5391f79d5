"""`logs` and `wait`."""

import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TextIO

import click

from dibs.cli import gpu_words
from dibs.cli.common import DURATION, JOB, STATUS_WORDS, TEXT, connect, examples, format_option
from dibs.cli.jobs.listing import print_causes, progress
from dibs.cli.jobs.show import at_position
from dibs.cli.jobs.warnings import passing_on_warnings
from dibs.cli.output import line, print_json, say, saying_through
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.groups import Group, outcome_of
from dibs.client.jobs import Follower, Job, ends_of, list_jobs, retries_of, wait_for_end
from dibs.model.errors import DibsError, Unavailable
from dibs.model.states import UNFINISHED
from dibs.model.text import failure_cause, listing, quote
from dibs.model.units import parse_duration

_TAIL_BYTES = 4096


class Narrator:
    """Says why a job waits, and when it runs again, each time that this is news."""

    def __init__(self) -> None:
        self._reason: object = None
        self._attempt: int | None = None

    def __call__(self, job: Job) -> None:
        waiting, again = job["waiting"], job["attempt"] > (self._attempt or job["attempt"])
        if again:
            remark(f"{job['job_id']} goes on to attempt {job['attempt']} (`dibs show` says why)")
        if job["attempt"] < (self._attempt or 0) and job["status"] != "cancelled":
            remark(f"{job['job_id']} goes on with attempt {job['attempt']}, whose worker is back")
        elif waiting and waiting["message"] != self._reason:
            say(f"{job['job_id']} waits{at_position(job['position'])}: {waiting['message']}")
            if waiting["remedy"]:
                say(f"to start it{' sooner' if waiting['blockers'] else ''}: {waiting['remedy']}")
        elif self._reason and not waiting and job["started_at"] and job["status"] != "cancelled":
            gpus = f" on {gpu_words.granted(job)}" if job["allocated_gpus"] else ""
            say(f"{job['job_id']} started{gpus}{' (simulated)' if job['simulated'] else ''}")
        self._reason, self._attempt = waiting and waiting["message"], job["attempt"]


class _Cursor:
    """Whether a job's output has left the cursor in mid-line, as a progress bar does."""

    mid_line = False


class _Shown:
    """The end of the output that the user's terminal has shown."""

    tail = b""


def note_shown(output: bytes) -> None:
    _Shown.tail = (_Shown.tail + output[-_TAIL_BYTES:])[-_TAIL_BYTES:]


def _without_repeat(message: str) -> str:
    """Leaves out why a job could not start, if its output has just said so on the terminal."""
    said = _Shown.tail.decode(errors="replace").rpartition("dibs: ")[2].strip()
    if not (said and sys.stderr.isatty()):
        return message
    return message.replace(f"could not start: {said}", "could not start")


def remark(message: str) -> None:
    """Prints a remark as `say` does, but first ends a line that a job's output left open."""
    if _Cursor.mid_line and sys.stderr.isatty():
        print(file=sys.stderr)
    _Cursor.mid_line = False
    say(message)


def copy_out(chunks: Iterable[bytes], out: TextIO) -> None:
    is_shown = out.isatty()
    for chunk in chunks:
        if is_shown:
            note_shown(chunk)
        out.buffer.write(chunk)
        out.buffer.flush()
        _Cursor.mid_line = not chunk.endswith(b"\n")


def _show_terminal_log(chunks: Iterable[bytes], out: TextIO) -> None:
    from dibs.cli.screen import Screen, log_without_queries

    with closing(Screen(out.fileno())) as screen, saying_through(screen.remark):
        for output in log_without_queries(chunks):
            screen.show(output)


def describe_end(job: Job | Group) -> str:
    if groups.is_group(job):
        return f"{job['group_id']} has ended: {progress(job)}"
    if job.get("deleted"):
        return f"{job['job_id']} ended as {job['status']}, and has been deleted"
    error = job.get("error_message")  # a wait has only the outcome if the server has gone since
    if error and job["status"] == "cancelled":
        return f"{job['job_id']} was {error}"
    said = failure_cause(error, job.get("error_line"))
    cause = f": {said}" if said else ""
    if rank := re.match(r": rank ([1-9][0-9]*) ", cause):
        cause += f"; `dibs logs --rank {rank[1]} {job['job_id']}` has its output"
    return f"{job['job_id']} {job['status']}{cause}"


def exit_with_job(connection: Connection, job_id: str, as_json: bool = False) -> None:
    """Waits for the job's end and, unless it completed, says why and exits with its code."""
    job = wait_for_end(connection, job_id, float("inf"))
    assert job is not None
    if as_json:
        print_json(job)
    if trouble := job.get("result_error"):
        remark(f"the result of {job_id}: {trouble}")
    if job["status"] != "completed":
        # Its output has just been shown, and the error line with it.
        remark(_without_repeat(describe_end(job | {"error_line": None})))
        raise click.exceptions.Exit(128 + job["signal"] if job["signal"] else job["exit_code"] or 1)


@click.command()
@click.argument("job", type=JOB)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("--grep", metavar="PATTERN", help="Only lines that match this regular expression.")
@click.option(
    "-s", "--status", type=click.Choice(STATUS_WORDS), multiple=True, help="Of a group: only these."
)
@click.option("--cause", type=TEXT, metavar="ID", help="Of a group: only failures of this cause.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="This one, not the latest.")
@click.option(
    "--rank", type=click.IntRange(0), default=0, metavar="N", help="Of a job on several nodes."
)
@examples(
    "dibs logs -f --tail 20 a3f9",
    "dibs logs scan --status failed --tail 5",
    "dibs logs scan --grep val_loss --tail 1",
)
def logs(
    job: str,
    follow: bool,
    tail: int | None,
    grep: str | None,
    attempt: int | None,
    rank: int,
    **filters: object,
) -> None:
    """Print a job's output, byte for byte; or that of each job of a sweep.

    On a terminal, that of a job with one is shown without its queries, and its modes are undone.
    With --tail or --grep, a progress bar is one line. With both, --tail counts the matches.
    """
    connection = connect()
    found = groups.find(connection, job)
    if any(filters.values()) and not groups.is_group(found):
        raise click.UsageError(f"--status and --cause are for a group, and {quote(job)} is one job")
    if grep is not None or groups.is_group(found):
        from dibs.cli.jobs import log_lines

        pattern = None if grep is None else log_lines.compile_pattern(grep)
        choice = log_lines.LineChoice(pattern, tail, attempt, rank)
        if not log_lines.print_chosen(connection, found, choice, follow, filters) and pattern:
            raise click.exceptions.Exit(1)
        return
    copy = _show_terminal_log if found.get("terminal") and sys.stdout.isatty() else copy_out
    if follow:
        follower = Follower(connection, found["job_id"], attempt, tail, rank)
        output = follower.one_attempt() if attempt else follower.to_the_end(Narrator())
        with passing_on_warnings(connection, found["job_id"], remark):
            copy(output, sys.stdout)
        return
    if found["started_at"] is None:
        say(f"{found['job_id']} has not run, so it has no output")
    path = groups.path_of(found) + "/logs"
    query = {"tail": tail, "attempt": attempt, "rank": rank, "shown": tail is not None}
    with connection.stream(path, query) as (_, chunks):
        copy(chunks, sys.stdout)


@click.command()
@click.argument("jobs", nargs=-1, type=JOB, metavar="[JOB]...")
@click.option("--all", "everything", is_flag=True, help="Your unfinished jobs and new failures.")
@click.option("--timeout", type=DURATION, help="Give up after this long.")
@format_option()
@examples("dibs wait a3f9 7c21 && python report.py", "dibs wait --all --timeout 8h")
def wait(jobs: tuple[str, ...], everything: bool, timeout: str | None, as_json: bool) -> None:
    """Wait until jobs or sweeps end; exit 0 only if all completed.

    With --all, a job that has already failed counts too: once, and only if it failed within a day
    or since the rest of this work was submitted. A retry counts in place of its job.
    """
    if everything == bool(jobs):
        raise click.UsageError("name some jobs, or give --all")
    deadline = time.monotonic() + (parse_duration(timeout) if timeout else float("inf"))
    connection = connect()
    results: list[Job | Group] = []

    def await_end(found: Job | Group) -> Job | Group:
        return tell(groups.await_outcome(connection, groups.path_of(found), deadline) or found)

    def await_own(job_ids: list[str]) -> list[Job]:
        # What to print of the jobs if the server should be away at the deadline.
        listed: dict[str, Job] = {}
        if as_json and timeout:
            unfinished = list_jobs(connection, None, status=sorted(UNFINISHED), mine=True)
            listed = {job["job_id"]: job for job in unfinished}
        return [
            tell(job if "status" in job else listed.get(job_id, job))
            if job
            else await_end({"job_id": job_id, "is_terminal": False})
            for job_id, job in ends_of(connection, job_ids, deadline, in_full=as_json)
        ]

    def tell(latest: Job | Group) -> Job | Group:
        results.append(latest)
        if latest["is_terminal"] and not as_json:
            line(describe_end(latest))
            print_causes(latest)
            if trouble := latest.get("result_error"):
                line(f"Its result: {trouble}")
            sys.stdout.flush()  # the next job may take days
        return latest

    if everything:
        succeeded = _await_all(connection, await_own)
    else:
        named = [outcome_of(connection, job) for job in dict.fromkeys(jobs)]
        ends = [await_end(found)["status"] for found in named]
        succeeded = all(status == "completed" for status in ends)
    if as_json:
        print_json(results)
    if late := [groups.id_of(job) for job in results if not job["is_terminal"]]:
        raise DibsError(f"timed out after {timeout}, still waiting for {listing(late)}")
    if not succeeded:
        raise click.exceptions.Exit(1)


def _await_all(connection: Connection, await_own: Callable[[list[str]], list[Job]]) -> bool:
    """Awaits one's unfinished jobs and unreported failures, and returns whether all completed."""
    work = connection.get("/api/v1/unreported")
    if held := work["held"]:
        say(f"held, and waited for all the same: {listing(held)}")
    if not work["job_ids"]:
        say("you have no unfinished jobs")
    due, cancelling, failures = work["job_ids"], set(work["cancelling"]), list[str]()
    while due:
        jobs = await_own(due)
        if not all(job["is_terminal"] for job in jobs):
            return False
        failures += [job["job_id"] for job in jobs if job["status"] != "completed"]
        # Someone may have retried a failure while the other jobs ran.
        own = retries_of(connection, failures)
        retries = {
            i: own[i] if i in own else outcome_of(connection, i)["retried_as"] for i in failures
        }
        due = [retry for retry in retries.values() if retry]
        failures = [i for i in failures if retries[i] is None and i not in cancelling]
    if failures:
        _mark_reported(connection, work["through"], failures)
    return not failures


def _mark_reported(connection: Connection, through: int, failures: list[str]) -> None:
    try:
        # A retry that was followed lies past `through`, but so may jobs that nobody has awaited.
        work = connection.get("/api/v1/unreported")
        if set(work["job_ids"]) <= set(failures):
            through = work["through"]
        connection.call("POST", "/api/v1/reported", {"through": through})
    except Unavailable as error:
        say(f"the next `wait --all` will count these failures again: {error}")
