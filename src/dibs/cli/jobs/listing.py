"""`dibs list`, and the words for a job's status and a group's progress."""

import json
import shlex
from typing import Any

import click

from dibs.cli import gpu_words
from dibs.cli.common import JOB, STATUS_WORDS, TEXT, connect, examples, since_option
from dibs.cli.output import line, local_time, print_json, print_table
from dibs.client import groups
from dibs.client import jobs as client
from dibs.client.connection import Connection
from dibs.client.groups import Group
from dibs.client.jobs import Job
from dibs.model.errors import Invalid
from dibs.model.text import did_you_mean, listing, quote
from dibs.model.units import format_duration

_USUAL_LIMIT = 50
_LONGEST_CAUSE = 160  # in a table; `dibs show JOB` has all of it
_OWNER_ID = 1  # the only user of a personal server
_NOT_COMPLETED = ("failed", "cancelled", "running", "pending", "blocked")
_HEADINGS = ("ID", "STATUS", "NAME", "GPUS", "SUBMITTED", "RAN", "NOTE")
# SimpleTuner's client takes these short names too.
_SHORT_NAMES = {"run_name": "metadata.run_name", "duration": "duration_seconds"}


@click.command("list")
@click.argument("group", type=JOB, required=False)
@click.option(
    "-s",
    "--status",
    type=click.Choice(STATUS_WORDS),
    multiple=True,
    help="Only jobs in this state; queued means pending.",
)
@click.option("-l", "--limit", type=click.IntRange(1), help="The newest so many.")
@click.option("-q", "--queue", type=TEXT, help="Only this queue's.")
@click.option("--user", type=TEXT, help="Only this user's.")
@since_option
@click.option("--mine", is_flag=True, help="Only your own.")
@click.option("-o", "--output", metavar="FIELDS", help="The table's columns: fields of the JSON.")
@click.option(
    "--sort", type=TEXT, metavar="KEYS", help="A group's jobs, by values or results; -KEY descends."
)
@click.option("--cause", type=TEXT, metavar="ID", help="Only a group's failures of this cause.")
@click.option(
    "--format",
    "-f",
    "form",
    type=click.Choice(["table", "json", "csv"]),
    default="table",
    help="How to print the result.",
)
@examples(
    "dibs list --status pending",
    "dibs list scan --status failed",
    "dibs list scan --sort loss -l 5",
    "dibs list scan --sort=-accuracy --format csv > scan.csv",
    "dibs list -o job_id,status,metadata.run_name",
)
def list_jobs(
    group: str | None, limit: int | None, output: str | None, form: str, **filters: Any
) -> None:
    """List jobs: running, then waiting by rank, then ended.

    A sweep or an array is one row, and naming it lists its jobs with their values and results.
    With any option, jobs are listed one by one, the newest first.
    """
    connection, as_json, of_group = connect(), form == "json", None
    fields = [field.strip() for field in (output or "").split(",") if field.strip()]
    if group is None and (filters["sort"] or filters["cause"]):
        raise click.UsageError("--sort and --cause are for the jobs of one group; name it")
    if form == "csv":
        _print_csv(connection, group, limit, fields, filters)
        return
    # One job more than is shown is fetched, to know whether there are more.
    if group is not None:
        limit, of_group = limit or _USUAL_LIMIT, _group(connection, group)
        found = groups.members(connection, of_group["group_id"], limit + 1, **filters)
    elif limit or output or as_json or any(filters.values()):
        limit = limit or _USUAL_LIMIT
        found = client.list_jobs(connection, limit + 1, **filters)
    else:
        limit = _USUAL_LIMIT
        found = connection.get("/api/v1/jobs-and-groups", limit=limit + 1)["entries"]
        found = [groups.unwrap(entry) for entry in found]
    jobs = found[:limit]
    if as_json:
        print_json(jobs)
    elif fields:
        rows = [[_cell(value) for value in row] for row in _fields_of(jobs, fields)]
        print_table(fields, rows, elastic=[field for field in fields if field != "job_id"])
    elif jobs:
        _print_rows(jobs, of_group, filters["sort"])
        if len(found) > limit:
            line(f"There are more than these {limit}; -l shows more, and -s narrows them.")
        if of_group and set(filters["status"]) <= {"failed"} and not filters["cause"]:
            print_causes(of_group)
    elif any(filters.values()):
        line("No jobs match.")
    elif any(connection.get("/api/v1/status")["by_status"].values()):
        line("Each job here is someone else's, and job_visibility hides those.")
    else:
        line("No jobs yet. Try: dibs run -- echo hello")


def shown_status(job: Job) -> str:
    is_held = job["held"] and job["status"] == "pending"
    return "held" if is_held else "stopping" if job["stopping"] else job["status"]


def progress(group: Group) -> str:
    counts = group["counts"]
    held = min(group.get("held", 0), counts["pending"])
    counts = counts | {"pending": counts["pending"] - held, "held": held}
    others = (f"{counts[each]:,} {each}" for each in (*_NOT_COMPLETED, "held") if counts[each])
    words = ", ".join([f"{counts['completed']:,} of {group['size']:,} completed", *others])
    return f"{words} ({group['deleted']:,} deleted)" if group["deleted"] else words


def values_of(job: Job) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in job["values"].items())


def error_line(job: Job) -> str | None:
    """Returns what a failed job's output says of why, unless that adds nothing to how it ended."""
    said: str | None = job.get("error_line")
    return None if said == job.get("error_message") else said


def print_causes(group: Group) -> None:
    """Prints why a group's jobs failed, with each cause once."""
    if not (causes := group.get("causes")):
        return
    rows = [(c["cause"], c["count"], c["job_ids"][0], _clipped(c["error_line"])) for c in causes]
    line()
    print_table(("CAUSE", "FAILED", "FIRST", "ERROR"), rows, wrapped="ERROR")
    if others := group["other_causes"]:
        line(f"And {others:,} more; --format csv has the error line of every job.")
    if len(causes) > 1:
        line(f"To run the jobs of one again: dibs retry {group['group_id']} --cause {rows[0][0]}")


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_CAUSE else f"{text[: _LONGEST_CAUSE - 3]}..."


def _group(connection: Connection, reference: str) -> Group:
    found = groups.find(connection, reference)
    if not groups.is_group(found):
        raise Invalid(f"{quote(reference)} is one job; `dibs show {found['job_id']}` describes it")
    return found


def _print_csv(
    connection: Connection,
    group: str | None,
    limit: int | None,
    fields: list[str],
    filters: dict[str, Any],
) -> None:
    """Prints every job that matches, unless there is a limit."""
    from dibs.cli.jobs import sweep_table

    if group is None:
        jobs = client.list_jobs(connection, limit, **filters)
    else:
        group_id = _group(connection, group)["group_id"]
        if not (fields or limit) and sweep_table.print_whole_group(connection, group_id, filters):
            return
        jobs = groups.members(connection, group_id, limit, **filters)
    if fields:
        sweep_table.print_fields_csv(fields, _fields_of(jobs, fields))
    else:
        sweep_table.print_jobs_csv(jobs)


def _print_rows(entries: list[Job | Group], of_group: Group | None, sort: str | None) -> None:
    jobs: list[Job] = [entry.get("foremost", entry) for entry in entries]
    rows = [
        _group_row(entry) if groups.is_group(entry) else _row(entry, above)
        for above, entry in zip([None, *jobs], entries, strict=False)
    ]
    headings: list[Any] = list(_HEADINGS)
    if of_group:
        from dibs.cli.jobs.sweep_table import print_members

        return print_members(jobs, headings, rows, sort)
    if any(job["user_id"] != _OWNER_ID for job in jobs):
        for row, user in zip([headings, *rows], ["USER", *(j["user"] for j in jobs)], strict=True):
            row.insert(2, user)
    return print_table(headings, rows, elastic=("NAME",), wrapped="NOTE")


def _group_row(group: Group) -> list[object]:
    job, note = group["foremost"], progress(group)
    if causes := group.get("causes"):
        count = len(causes) + group["other_causes"]
        which = f"{count} causes, the commonest: " if count > 1 else ""
        note += f"; {which}{_clipped(causes[0]['error_line'])}"
    if job["waiting"] and not group["counts"]["running"]:
        wait = job["estimated_wait_seconds"]
        when = f"the next in about {format_duration(wait)}: " if wait else ""
        note += f"; {when}{job['waiting']['message']}"
    status = "held" if job["held"] and group["status"] == "pending" else group["status"]
    each = gpu_words.wanted(job)
    gpus = f"{each} each" if each else None
    submitted = local_time(job["queued_at"])
    return [group["group_id"], status, group["name"], gpus, submitted, None, note]


def _row(job: Job, above: Job | None) -> list[object]:
    gpus = gpu_words.indices(job["allocated_gpus"], job["gpu_fraction"])
    gpus += " (sim)" if job["simulated"] else ""
    if job["job_type"] == "cloud":
        gpus = f"cloud {job['hardware_type']}"
    elif not gpus and job["num_processes"]:
        gpus = f"wants {gpu_words.wanted(job)}"
    note = job["error_message"] or job["stop_cause"] or ""
    if said := error_line(job):
        note = _clipped(said)
    if trouble := job.get("result_error"):
        note = "; ".join(filter(None, [note, f"result: {trouble}"]))
    if job["waiting"]:
        wait = job["estimated_wait_seconds"]
        when = f", in about {format_duration(wait)}" if wait else ""
        repeated = above and above["waiting"] == job["waiting"]
        note = "likewise" if repeated else job["waiting"]["message"]
        note = f"#{job['position']}{when}: {note}" if job["position"] else note
    elif job["status"] == "running" and job["attempt"] > 1:
        note = f"attempt {job['attempt']}"
    if job["warnings"] and not job["stopping"]:
        note = f"WARNING: {job['warnings'][-1]}"
    if job["unwatched"]:
        note = f"UNWATCHED: {job['unwatched']}"
    if job["status"] == "running" and job["away"]:
        note = "; ".join(filter(None, [f"on {listing(job['nodes'])}", note]))
    ran = job["duration_seconds"]
    return [
        job["job_id"],
        shown_status(job),
        job["metadata"]["run_name"],
        gpus or None,
        local_time(job["queued_at"]),
        None if ran is None else format_duration(ran),
        note,
    ]


def _fields_of(jobs: list[Job], fields: list[str]) -> list[list[Any]]:
    """Returns each job's fields. Where no field has a name, a value or a result may."""
    named = {key for job in jobs for key in (*job["values"], *(job.get("result") or ()))}
    for field in fields:
        first = _SHORT_NAMES.get(field, field).partition(".")[0]
        if jobs and first not in jobs[0] and named.isdisjoint([first, field]):
            hint = did_you_mean(first, [*jobs[0], *named])
            raise click.UsageError(f"a job has no field {quote(first)}{hint}")
    return [[_dig(job, field) for field in fields] for job in jobs]


def _dig(job: Job, field: str) -> Any:
    first, *rest = _SHORT_NAMES.get(field, field).split(".")
    if first not in job or (first == "result" and rest):
        from dibs.cli.jobs.sweep_table import value_named

        return value_named(job, field)
    value = job[first]
    for key in rest:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell(value: object) -> object:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return value
