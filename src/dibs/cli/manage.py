"""`cancel`, `hold`, `release`, `priority`, `delete` and `purge`."""

import sys
from collections import Counter

import click

from dibs.cli.common import (
    JOB,
    SENT_DURATION,
    STATUS_WORDS,
    confirm,
    connect,
    force_option,
    format_option,
)
from dibs.cli.output import line, print_json, say
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.jobs import Job
from dibs.model.errors import DibsError, WrongState
from dibs.model.states import ENDED
from dibs.model.text import listing, plural, quote

_UNFINISHED_WORDS = [word for word in STATUS_WORDS if word not in ENDED]
_PURGEABLE_WORDS = [word for word in STATUS_WORDS if word != "running"]

jobs_argument = click.argument("jobs", nargs=-1, type=JOB, required=True, metavar="JOB...")


@click.command()
@click.argument("jobs", nargs=-1, type=JOB, metavar="[JOB]...")
@click.option("--all", "everything", is_flag=True, help="All of your unfinished jobs, at once.")
@click.option(
    "-s",
    "--status",
    type=click.Choice(_UNFINISHED_WORDS),
    multiple=True,
    help="All of your jobs in this state.",
)
@force_option
@format_option()
def cancel(
    jobs: tuple[str, ...], everything: bool, status: tuple[str, ...], force: bool, as_json: bool
) -> None:
    """Cancel pending or running jobs, or whole sweeps.

    A running job gets its stop signal, then its grace period, then SIGKILL.

    \b
    Examples:
      dibs cancel a3f9 7c21
      dibs cancel --all
    """
    if bool(jobs) == (everything or bool(status)):
        raise click.UsageError("name some jobs, or give --all or --status")
    if not jobs:
        confirm(f"Cancel all of your {' and '.join(status) or 'unfinished'} jobs?", force)
    body = {"jobs": jobs} if jobs else {"all": True, "status": status}
    reply = connect().call("POST", "/api/v1/cancel", body)
    if as_json:
        return print_json(reply)
    said = {"cancelled": "is cancelled", "running": "is stopping"}
    tally = Counter((job["group_id"] or job["job_id"], job["status"]) for job in reply["jobs"])
    for job in reply["jobs"]:
        count = tally.pop((job["group_id"] or job["job_id"], job["status"]), 0)
        state = said.get(job["status"], "had already " + job["status"])
        if count > 1:
            line(f"{count:,} jobs of {job['group_id']} {state.replace('is ', 'are ')}.")
        elif count:
            line(f"{job['job_id']} {state}.")
        if job["unwatched"]:
            say(f"it may run on until dibs can reach it: {job['unwatched']}")
    return None if reply["jobs"] else line("There is nothing to cancel.")


@click.command()
@jobs_argument
@format_option()
def hold(jobs: tuple[str, ...], as_json: bool) -> None:
    """Keep pending jobs from starting until they are released.

    \b
    Example:
      dibs hold a3f9
    """
    _each(jobs, "POST", "/hold", "is held", as_json)


@click.command()
@jobs_argument
@format_option()
def release(jobs: tuple[str, ...], as_json: bool) -> None:
    """Let held jobs start.

    \b
    Example:
      dibs release a3f9
    """
    _each(jobs, "POST", "/release", "is released", as_json)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job", type=JOB)
@click.argument("value", metavar="N")
@format_option()
def priority(job: str, value: str, as_json: bool) -> None:
    """Set a pending job's priority, from 0 to 50.

    For leads and admins. Higher goes first. `none` returns it to that of its owner's role.

    \b
    Example:
      dibs priority a3f9 40
    """
    if value not in (*map(str, range(51)), "none"):
        raise click.UsageError(f"the priority must be from 0 to 50, or none, not {quote(value)}")
    connection = connect()
    body = {"priority": None if value == "none" else int(value)}
    path = groups.path_of(groups.find(connection, job))
    changed = connection.call("POST", path + "/priority", body)
    if as_json:
        return print_json(changed)
    if groups.is_group(changed):
        level = changed["foremost"]["effective_priority"]
        return line(f"The waiting jobs of {changed['group_id']} have priority {level}.")
    where = (
        f"is at position {changed['position']}"
        if changed["position"]
        else f"is {changed['status']}"
    )
    return line(f"{changed['job_id']} has priority {changed['effective_priority']}, and {where}.")


@click.command()
@jobs_argument
@force_option
@format_option()
def delete(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Erase ended jobs, with their logs and environment.

    \b
    Example:
      dibs delete a3f9
    """
    confirm(f"Delete {listing(jobs)}, logs included?", force)
    _each(jobs, "DELETE", "", "is deleted", as_json)


@click.command()
@click.option(
    "-s",
    "--status",
    type=click.Choice(_PURGEABLE_WORDS),
    multiple=True,
    help="Your jobs in this state. Repeatable.",
)
@click.option("--all", "everything", is_flag=True, help="All of yours that are not running.")
@click.option("--older-than", type=SENT_DURATION, help="Only jobs that ended this long ago.")
@force_option
@format_option()
def purge(
    status: tuple[str, ...], everything: bool, older_than: str | None, force: bool, as_json: bool
) -> None:
    """Erase many jobs, with their logs and environment.

    Waiting jobs go too, if --all or --status includes them; that needs a yes, or --force.

    \b
    Examples:
      dibs purge --older-than 30d
      dibs purge --status failed --status cancelled
    """
    if not (status or everything or older_than):
        raise click.UsageError("say which jobs: --status, --older-than or --all")
    if older_than and older_than.replace(".", "").strip().isdecimal():
        raise click.UsageError(f"give --older-than a unit, as in {older_than.strip()}d")
    connection = connect()
    statuses = list(status or _PURGEABLE_WORDS)
    if not force:
        ended = [word for word in statuses if word in ENDED]
        waiting = 0 if older_than else _count(connection, [w for w in statuses if w not in ENDED])
        if waiting and not (sys.stdin and sys.stdin.isatty()):
            raise WrongState(f"that would cancel {plural(waiting, 'waiting job')} too; add --force")
        statuses = statuses if waiting else ended
        which = (
            f"the jobs that ended over {older_than} ago"
            if older_than
            else plural(_count(connection, ended), "ended job")
        )
        also = f", and cancel {plural(waiting, 'waiting job')}" if waiting else ""
        confirm(f"Delete {which}, logs included{also}?", force)
    body = {"status": statuses, "older_than": older_than}
    reply = connection.call("POST", "/api/v1/purge", body) if statuses else {"deleted": 0}
    return print_json(reply) if as_json else line(f"Deleted {plural(reply['deleted'], 'job')}.")


def _count(connection: Connection, statuses: list[str]) -> int:
    if not statuses:
        return 0
    return int(connection.get("/api/v1/jobs", status=statuses, mine=True, limit=1)["total"])


def _each(references: tuple[str, ...], method: str, action: str, done: str, as_json: bool) -> None:
    """A misspelt job stops it before anything changes; one in the wrong state does not."""
    connection = connect()
    named = [groups.find(connection, reference) for reference in references]
    results: list[Job] = []
    refusals = []
    for its_id, path in {groups.id_of(each): groups.path_of(each) for each in named}.items():
        try:
            results.append(connection.call(method, path + action))
        except WrongState as refusal:
            refusals.append(str(refusal))
        else:
            if not as_json:
                line(f"{its_id} {done}.")
    if as_json:
        print_json(results)
    if refusals:
        raise DibsError("; ".join(refusals))
