"""`cancel`, `hold`, `release`, `priority`, `delete`, `purge` and `requeue`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import click

from dibs.cli.common import (
    JOB,
    SENT_DURATION,
    STATUS_WORDS,
    TEXT,
    confirm,
    connect,
    examples,
    force_option,
    format_option,
    has_terminal,
    stacked,
)
from dibs.cli.output import line, print_json, print_result, say
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.jobs import Job
from dibs.client.jobs import requeue as send_requeue
from dibs.model.errors import DibsError, WrongState
from dibs.model.states import ENDED
from dibs.model.text import listing, plural, printable, quote

_UNFINISHED_WORDS = [word for word in STATUS_WORDS if word not in ENDED]
_PURGEABLE_WORDS = [word for word in STATUS_WORDS if word != "running"]

jobs_argument = click.argument("jobs", nargs=-1, type=JOB, required=True, metavar="JOB...")
_whose_options = stacked(
    click.option("--user", type=TEXT, metavar="NAME", help="This user's jobs. For admins."),
    click.option("--all-users", is_flag=True, help="Everyone's jobs. For admins."),
)


def _whose(user: str | None, all_users: bool) -> tuple[dict[str, object], str]:
    """Returns the request's fields that say whose jobs are meant, and the same in words."""
    if all_users and user is not None:
        raise click.UsageError("give either --user or --all-users")
    if all_users:
        return {"all_users": True}, "everyone's"
    return ({}, "your") if user is None else ({"user": user}, f"{printable(user)}'s")


def _tell_others_left(reply: dict[str, Any]) -> None:
    if left := reply.get("others_left"):
        line(f"Left {plural(left, 'job')} of other people: add --all-users, or --user NAME.")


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
@_whose_options
@force_option
@format_option()
@examples("dibs cancel a3f9 7c21", "dibs cancel --all", "dibs cancel --user ada")
def cancel(
    jobs: tuple[str, ...],
    everything: bool,
    status: tuple[str, ...],
    user: str | None,
    all_users: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Cancel pending or running jobs, or whole sweeps.

    A running job gets its stop signal, then its grace period, then SIGKILL.
    """
    whose, owners = _whose(user, all_users)
    if jobs and whose:
        raise click.UsageError("--user and --all-users take whole sets of jobs, so name none")
    if bool(jobs) == (everything or bool(status) or user is not None):
        raise click.UsageError("name some jobs, or give --all, --status or --user")
    if not jobs:
        confirm(f"Cancel all of {owners} {' and '.join(status) or 'unfinished'} jobs?", force)
    body = {"jobs": jobs} if jobs else {"all": True, "status": status, **whose}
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
    if not reply["jobs"]:
        line(f"{'You have' if 'others_left' in reply else 'There is'} nothing to cancel.")
    return _tell_others_left(reply)


@click.command()
@jobs_argument
@format_option()
@examples("dibs hold a3f9")
def hold(jobs: tuple[str, ...], as_json: bool) -> None:
    """Keep pending jobs from starting until they are released."""
    _each(jobs, "POST", "/hold", "is held", as_json)


@click.command()
@click.argument("jobs", nargs=-1, type=JOB, metavar="[JOB]...")
@click.option("--restored", is_flag=True, help="All that are held since a backup was restored.")
@format_option()
@examples("dibs release a3f9")
def release(jobs: tuple[str, ...], restored: bool, as_json: bool) -> None:
    """Let held jobs start."""
    if bool(jobs) == restored:
        raise click.UsageError("name some jobs, or give --restored")
    if jobs:
        return _each(jobs, "POST", "/release", "is released", as_json)
    reply = connect().call("POST", "/api/v1/release-restored")
    return print_result(reply, as_json, f"Released {plural(reply['released'], 'job')}.")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job", type=JOB)
@click.argument("value", metavar="N")
@format_option()
@examples("dibs priority a3f9 40")
def priority(job: str, value: str, as_json: bool) -> None:
    """Set a pending job's priority, from 0 to 50.

    For leads and admins. Higher goes first. `none` returns it to that of its owner's role.
    """
    if value not in (*map(str, range(51)), "none"):
        raise click.UsageError(f"the priority must be from 0 to 50, or none, not {quote(value)}")
    connection = connect()
    body = {"priority": None if value == "none" else int(value)}
    path = groups.path_of(groups.find(connection, job, to_change=True))
    changed = connection.call("POST", path + "/priority", body)
    if as_json:
        return print_json(changed)
    level = changed.get("foremost", changed)["effective_priority"]
    if groups.is_group(changed):
        return line(f"The waiting jobs of {changed['group_id']} have priority {level}.")
    where = f"at position {changed['position']}" if changed["position"] else changed["status"]
    return line(f"{changed['job_id']} has priority {level}, and is {where}.")


@click.command()
@jobs_argument
@force_option
@format_option()
@examples("dibs delete a3f9")
def delete(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Erase ended jobs, with their logs and environment."""
    connection = connect()
    # What a word such as `last` means may change while the question waits.
    ids = tuple(groups.id_of(groups.find(connection, job, to_destroy=True)) for job in jobs)
    confirm(f"Delete {listing(ids)}, logs included?", force)
    _each(ids, "DELETE", "", "is deleted", as_json)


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
@_whose_options
@force_option
@format_option()
@examples(
    "dibs purge --older-than 30d --all-users", "dibs purge --status failed --status cancelled"
)
def purge(
    status: tuple[str, ...],
    everything: bool,
    older_than: str | None,
    user: str | None,
    all_users: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Erase many jobs, with their logs and environment.

    Waiting jobs go too, if --all or --status includes them; that needs a yes, or --force.
    """
    if not (status or everything or older_than):
        raise click.UsageError("say which jobs: --status, --older-than or --all")
    if older_than and older_than.replace(".", "").strip().isdecimal():
        raise click.UsageError(f"give --older-than a unit, as in {older_than.strip()}d")
    whose, owners = _whose(user, all_users)
    connection = connect()
    statuses = list(status or _PURGEABLE_WORDS)
    if not force:
        ended = [word for word in statuses if word in ENDED]
        unended = [word for word in statuses if word not in ENDED]
        waiting = 0 if older_than else _count(connection, unended, user, all_users)
        if waiting and not has_terminal():
            raise WrongState(f"that would cancel {plural(waiting, 'waiting job')} too; add --force")
        statuses = statuses if waiting else ended
        which = (
            f"{owners} jobs that ended over {older_than} ago"
            if older_than
            else f"{owners} {plural(_count(connection, ended, user, all_users), 'ended job')}"
        )
        also = f", and cancel {plural(waiting, 'waiting job')}" if waiting else ""
        confirm(f"Delete {which}, logs included{also}?", force)
    body = {"status": statuses, "older_than": older_than, **whose}
    reply: Job = {"deleted": 0}
    if statuses:
        # A long history takes minutes, and a repeat would count only the jobs that were left.
        reply = connection.call("POST", "/api/v1/purge", body, reply_seconds=None)
    if not (statuses or whose or older_than):
        reply |= _others_waiting(connection, list(status))
    if as_json:
        return print_json(reply)
    line(f"Deleted {plural(reply['deleted'], 'job')}.")
    say(*reply.get("warnings", ()))
    return _tell_others_left(reply)


def _others_waiting(connection: Connection, statuses: list[str]) -> dict[str, int]:
    """Returns `others_left` for a purge that was not sent, as the caller has no such jobs."""
    if connection.get("/api/v1/me")["role"] != "admin":
        return {}
    left = _count(connection, statuses, user=None, all_users=True)
    return {"others_left": left} if left else {}


def _count(connection: Connection, statuses: list[str], user: str | None, all_users: bool) -> int:
    if not statuses:
        return 0
    mine = user is None and not all_users
    page = connection.get("/api/v1/jobs", status=statuses, user=user, mine=mine, limit=1)
    return int(page["total"])


def _each(references: tuple[str, ...], method: str, action: str, done: str, as_json: bool) -> None:
    """Sends one request for each job or group. A misspelt name stops it before anything changes."""
    connection = connect()
    named = [groups.find(connection, reference, to_change=True) for reference in references]

    def send(found: Job) -> Any:
        return connection.call(method, groups.path_of(found) + action)

    _send_each(named, send, lambda its_id, _: line(f"{its_id} {done}."), as_json)


def _send_each(
    named: list[Job], send: Callable[[Job], Job], tell: Callable[[str, Job], None], as_json: bool
) -> None:
    """Sends once for each job or group. One in the wrong state does not stop the others."""
    results, refusals = [], []
    for its_id, found in {groups.id_of(each): each for each in named}.items():
        try:
            results.append(send(found))
        except WrongState as refusal:
            refusals.append(str(refusal))
        else:
            if not as_json:
                tell(its_id, results[-1])
    if as_json:
        print_json(results)
    if refusals:
        raise DibsError("; ".join(refusals))


@click.command()
@jobs_argument
@click.option(
    "--force",
    is_flag=True,
    help="Give up a job whose node is away. If it still runs there, it then runs twice at once.",
)
@format_option()
@examples("dibs requeue a3f9", "dibs requeue a3f9 --force")
def requeue(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Stop running jobs, and give them back their places.

    A job gets its stop signal and its grace. The attempt counts as neither a failure nor a loss.
    """
    connection = connect()
    found = [connection.get("/api/v1/lookup", job=reference, to_destroy=True) for reference in jobs]

    def send(job: Job) -> Any:
        return send_requeue(connection, job["job_id"], job["attempt"], force)

    def tell(job_id: str, job: Job) -> None:
        line(f"{job_id} {_describe(job)}.")
        if job["unwatched"]:
            say(f"it may run on until dibs can reach it: {job['unwatched']}")

    _send_each(found, send, tell, as_json)


def _describe(job: Job) -> str:
    if job["stopping"]:
        return f"is stopping: {job['stop_cause']}"
    if job["status"] == "running":
        return f"was given up, and runs again as attempt {job['attempt']}"
    if job["is_terminal"]:
        return f"was given up, and is {job['status']}"
    return "was given up, and is back at its place"
