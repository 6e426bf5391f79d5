"""`usage` and `audit`."""

import csv
import sys
from typing import Any

import click

from dibs.cli.common import TEXT, connect, examples, format_option, in_own_zone, since_option
from dibs.cli.output import line, local_time, print_json, print_table, say
from dibs.model.size_limits import MAX_PAGE_ROWS
from dibs.model.text import printable, spreadsheet_text
from dibs.model.units import format_duration

_COLUMNS = ("jobs", "gpu_hours", "mean_wait_seconds", "max_wait_seconds", "usd", "idle_gpu_hours")


@click.command()
@click.option(
    "--by", type=click.Choice(["user", "team", "queue"]), default="user", help="A row for each."
)
@since_option
@click.option(
    "--until", type=TEXT, metavar="DATE", callback=in_own_zone, help="Up to the start of it."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "csv"]),
    default="table",
    help="How to print the result.",
)
@examples("dibs usage --by team --since 2026-01-01 --format csv")
def usage(by: str, since: str | None, until: str | None, form: str) -> None:
    """Add up GPU-hours, idle ones, waits and dollars: everyone's for a lead, else your own."""
    report = connect().get("/api/v1/usage", by=by, since=since, until=until)
    totals = report["usage"]
    if by != "user" and report.get("only_user"):
        say(f"this counts only your own jobs; a lead sees all of each {by}'s")
    if form == "json":
        print_json([{by: total["name"]} | total for total in totals])
    elif form == "csv":
        rows = (
            [spreadsheet_text(printable(total["name"] or "")), *(total[key] for key in _COLUMNS)]
            for total in totals
        )
        csv.writer(sys.stdout, lineterminator="\n").writerows([(by, *_COLUMNS), *rows])
    elif totals:
        headings = (by.upper(), "JOBS", "GPU-HOURS", "IDLE", "MEAN WAIT", "LONGEST WAIT", "COST")
        print_table(headings, [_row(total) for total in totals])
    else:
        line("Nothing ran in that time.")


@click.command()
@click.option("--user", "actor", type=TEXT, help="Only what this user did.")
@click.option("--action", type=TEXT, help="Only this action, such as user.add, or all of budget.")
@since_option
@click.option(
    "-l", "--limit", type=click.IntRange(1, MAX_PAGE_ROWS), default=50, help="The newest so many."
)
@click.option("--offset", type=click.IntRange(0), help="Skip so many of the newest.")
@format_option()
@examples("dibs audit --action budget --since 7d")
def audit(as_json: bool, **query: Any) -> None:
    """List who changed what, and when; newest first."""
    entries = connect().get("/api/v1/audit", **query)["entries"]
    if as_json:
        return print_json(entries)
    if not entries:
        is_filtered = query["action"] or query["actor"]
        return line("No entries match." if is_filtered else "Nothing is on record.")
    rows = [
        (local_time(e["at"]), e["actor"], e["action"], e["target"], e["detail"]) for e in entries
    ]
    return print_table(("WHEN", "WHO", "DID", "TO", "DETAIL"), rows, wrapped="DETAIL")


def _row(total: dict[str, Any]) -> list[object]:
    waits = (total[key] for key in ("mean_wait_seconds", "max_wait_seconds"))
    return [
        total["name"] or "(none)",
        total["jobs"],
        f"{total['gpu_hours']:,.2f}",
        f"{total['idle_gpu_hours']:,.2f}",
        *(None if wait is None else format_duration(wait) for wait in waits),
        f"${total['usd']:,.2f}",
    ]
