"""`dibs approval`: requests for approval, and the rules that call for them."""

import re
from collections.abc import Iterator
from itertools import count, groupby, islice
from typing import Any

import click

from dibs.cli.common import ROLE, TEXT, connect, examples, format_option, named_path
from dibs.cli.output import line, local_time, print_json, print_result, print_table
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.model.size_limits import MAX_PAGE_ROWS
from dibs.model.text import plural

_APPROVALS = "/api/v1/approvals"
_RULES = "/api/v1/approval-rules"
_STATUSES = ["pending", "approved", "rejected", "expired", "cancelled"]
_CONDITIONS = [
    *("cost_exceeds", "gpu_hours_exceed", "hardware_type", "provider", "user_level"),
    *("daily_jobs_exceed", "first_job", "config_pattern"),
]
_JOB_ID_LENGTH = 8

Request = dict[str, Any]

limit_option = click.option(
    "-l", "--limit", type=click.IntRange(1, MAX_PAGE_ROWS), default=50, help="At most so many."
)
request_argument = click.argument("request", type=TEXT, metavar="ID")
reason_option = click.option("-r", "--reason", type=TEXT, help="For the submitter, and the record.")


@click.group()
@examples("dibs approval pending", "dibs approval approve 12")
def approval() -> None:
    """See and answer requests for approval, and set the rules that call for one."""


@approval.command("list")
@click.option("-s", "--status", type=click.Choice(_STATUSES), help="Only requests in this state.")
@limit_option
@format_option("-f")
@examples("dibs approval list --status rejected")
def list_requests(status: str | None, limit: int, as_json: bool) -> None:
    """List requests, newest first: everyone's for a lead, and else your own."""
    requests = _requests(connect(), status, limit if as_json else MAX_PAGE_ROWS)
    if as_json:
        return print_json(list(islice(requests, limit)))
    if not (rows := [_row(alike) for alike in _by_sweep(requests, limit)]):
        return line(f"There are no {status + ' ' if status else ''}requests.")
    headings = ("ID", "STATUS", "JOB", "USER", "GPU-HOURS", "ASKED", "WHAT AND WHY")
    return print_table(headings, rows, wrapped="WHAT AND WHY")


@approval.command()
@limit_option
@format_option("-f")
@click.pass_context
@examples("dibs approval pending")
def pending(context: click.Context, /, **options: Any) -> None:
    """List the requests that await an answer."""
    context.invoke(list_requests, status="pending", **options)


@approval.command()
@request_argument
@reason_option
@format_option()
@examples("dibs approval approve 12")
def approve(request: str, reason: str | None, as_json: bool) -> None:
    """Let a blocked job into the queue. ID is the one that `dibs approval pending` shows.

    A job's or a sweep's own id will do until it is edited.
    """
    _answer(request, "approve", reason, as_json)


@approval.command()
@request_argument
@reason_option
@format_option()
@examples("dibs approval reject 12 --reason 'try it on one GPU first'")
def reject(request: str, reason: str | None, as_json: bool) -> None:
    """Fail a blocked job. ID is the request's, its job's, or a sweep's."""
    _answer(request, "reject", reason, as_json)


@approval.group(invoke_without_command=True)
@format_option("-f")
@click.pass_context
@examples("dibs approval rules", "dibs approval rules add cost_exceeds 50")
def rules(context: click.Context, as_json: bool) -> None:
    """List the rules, strictest first; or change them."""
    if context.invoked_subcommand is None:
        found = connect().get(_RULES)["rules"]
        if as_json:
            print_json(found)
        elif found:
            _print_rules(found)
        else:
            line("No rules yet. Try: dibs approval rules add cost_exceeds 50")


@rules.command("add")
@click.argument("condition", type=click.Choice(_CONDITIONS), metavar="CONDITION")
@click.argument("threshold", type=TEXT, required=False)
@click.option("-n", "--name", type=TEXT, help="What submitters are told.")
@click.option("--priority", type=int, help="Of equally strict rules, the highest is named.")
@click.option(
    "--provider",
    "applies_to_provider",
    type=click.Choice(["local", "replicate"]),
    help="Only its jobs.",
)
@click.option("--role", "applies_to_level", type=ROLE, help="Only jobs of this role.")
@click.option("--exempt", "exempt_levels", type=ROLE, multiple=True, help="Not jobs of this role.")
@click.option(
    "--approver",
    "required_approver_level",
    type=click.Choice(["lead", "admin"]),
    help="Who may approve.  [default: lead]",
)
@format_option()
@examples("dibs approval rules add cost_exceeds 50 --exempt admin")
def add_rule(as_json: bool, **form: Any) -> None:
    """Make the jobs that meet a condition wait for approval.

    \b
    Conditions:
      cost_exceeds USD      gpu_hours_exceed N     provider local|replicate
      user_level ROLE       daily_jobs_exceed N    config_pattern GLOB
      hardware_type GLOB    first_job
    """
    added = connect().call("POST", _RULES, {k: v for k, v in form.items() if v is not None})
    return print_json(added) if as_json else _print_rules([added])


@rules.command("delete")
@click.argument("number", type=click.IntRange(1), metavar="ID")
@format_option()
@examples("dibs approval rules delete 2")
def delete_rule(number: int, as_json: bool) -> None:
    """Delete a rule. Jobs that it has blocked still need an answer."""
    deleted = connect().call("DELETE", f"{_RULES}/{number}")
    print_result(deleted, as_json, f"Deleted rule {number}, {deleted['name']}.")


def _answer(given: str, verb: str, reason: str | None, as_json: bool) -> None:
    connection, body = connect(), dict[str, object](reason=reason)
    if sweep := re.fullmatch("(g[0-9a-f]+)@([0-9]{1,18})", given):
        given, body["as_of"] = sweep[1], int(sweep[2])
    done = connection.call("POST", f"{_path(connection, given, verb)}/{verb}", body)
    if as_json:
        return print_json(done)
    if "answered" not in done:
        return line(f"Request {done['request_id']}, for job {done['job_id']}, is {done['status']}.")
    jobs = f"{plural(done['answered'], 'job')} of {done['group_id']}"
    if verb == "reject":
        return line(f"Rejected {jobs}.")
    return line(f"Approved {jobs}, each with {done['asked_for']}.")


def _path(connection: Connection, given: str, verb: str) -> str:
    if given.isascii() and given.isdigit() and len(given) < _JOB_ID_LENGTH:
        return f"{_APPROVALS}/{int(given)}"
    found = groups.find(connection, given, to_change=True, to_destroy=verb == "reject")
    if verb == "approve":  # the server must see whether it was given an id or a name
        return named_path("/api/v1/groups" if groups.is_group(found) else "/api/v1/jobs", given)
    return groups.path_of(found)


def _requests(connection: Connection, status: str | None, page_size: int) -> Iterator[Request]:
    for offset in count(0, page_size):
        page = connection.get(_APPROVALS, status=status, limit=page_size, offset=offset)
        yield from page["approvals"]
        if len(page["approvals"]) < page_size:
            return


def _by_sweep(requests: Iterator[Request], most: int) -> Iterator[list[Request]]:
    """Groups requests into rows, so that one sweep cannot push all others off the page."""
    seen: set[str] = set()

    def is_new(request: Request) -> bool:
        """Whether a request is shown. A sweep's first open request stands for the others."""
        if not request["sweep"]:
            return True
        is_first = request["group_id"] not in seen
        seen.add(request["group_id"])
        return is_first

    runs = groupby(filter(is_new, requests), lambda r: (r["group_id"] or r["id"], r["status"]))
    return (list(alike) for _, alike in islice(runs, most))


def _row(alike: list[Request]) -> list[object]:
    request, sweep = alike[-1], alike[-1]["sweep"]
    reference, jobs, what = request["id"], request["job_id"], request["summary"]
    hours, changed = [each["gpu_hours"] for each in alike], request["changed"]
    if sweep and sweep["jobs"] > 1:
        reference, jobs = sweep["reference"], plural(sweep["jobs"], "job")
        hours, changed = [sweep["gpu_hours"]], sweep["changed"]
        what = f"{sweep['title']}, {sweep['summary']}"
    elif len(alike) > 1:
        reference, jobs = request["group_id"], plural(len(alike), "job")
    text = f"{what}: {request['cause']}"
    if changed:
        text += f" ({changed})"
    if answer := ": ".join(filter(None, [request["reviewer"], request["review_notes"]])):
        text += f" (answered by {answer})"
    total = None if None in hours else f"{sum(hours):,.1f}"
    if total is None and (sweep or any(each["unbounded"] for each in alike)):
        total = "unbounded"
    asked = local_time(request["requested_at"])
    return [reference, request["status"], jobs, request["user"], total, asked, text]


def _print_rules(found: list[dict[str, Any]]) -> None:
    def scope(rule: dict[str, Any]) -> str:
        only = [f"only {rule[k]}" for k in ("applies_to_provider", "applies_to_level") if rule[k]]
        exempt = [f"not {level}" for level in rule["exempt_levels"]]
        applies_to = ", ".join([*only, *exempt]) or "all jobs"
        return applies_to if rule["is_active"] else "nothing: it is off"

    keys = ("id", "name", "condition", "threshold", "priority", "required_approver_level")
    rows = [[*(rule[key] for key in keys), scope(rule)] for rule in found]
    headings = ("ID", "NAME", "CONDITION", "THRESHOLD", "PRIORITY", "APPROVER", "APPLIES TO")
    print_table(headings, rows, elastic=("NAME",), wrapped="APPLIES TO")
