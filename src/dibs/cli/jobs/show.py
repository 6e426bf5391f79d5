"""`show` and `why`."""

import re
import shlex
from typing import Any, cast

import click

from dibs.cli import gpu_words
from dibs.cli.common import JOB, connect, examples, format_option
from dibs.cli.jobs.files import describe_tree
from dibs.cli.jobs.listing import error_line, print_causes, progress, shown_status, values_of
from dibs.cli.output import line, local_time, print_fields, print_json, print_table
from dibs.client import groups
from dibs.client.groups import Group
from dibs.client.jobs import Job
from dibs.model.forecast_scope import NEEDS_NO_FORECAST
from dibs.model.text import listing
from dibs.model.units import format_duration, format_size

_BASES = {
    "time_limits": ", going by time limits.",
    "history": ", going by past runs of like jobs.",
    "time_limits_and_history": ", going by time limits and past runs of like jobs.",
    "closure": ", when the maintenance or booking in its way is over.",
    "nothing": ".",
}
_TREES = {
    None: "",
    False: " (the tree did not change between submission and start)",
    True: " (the tree CHANGED between submission and start)",
}


@click.command()
@click.argument("job", type=JOB)
@format_option("-f")
@examples("dibs show a3f9")
def show(job: str, as_json: bool) -> None:
    """Show a job, its attempts and its story; or a sweep and its progress."""
    connection = connect()
    found = connection.get(groups.path_of(groups.find(connection, job)))
    if as_json:
        return print_json(found)
    if groups.is_group(found):
        print_fields(_group_fields(found))
        return print_causes(found)
    print_fields(_fields(found))
    if found["attempts"]:
        line()
        headings = ("ATTEMPT", "OUTCOME", "GPUS", "STARTED", "ENDED", "EXIT", "NODE")
        print_table(headings, list(map(_attempt_row, found["attempts"])), elastic=("NODE",))
    line()
    events = [(local_time(e["at"]), e["kind"], e["actor"], e["cause"]) for e in found["events"]]
    return print_table(("WHEN", "EVENT", "BY", "CAUSE"), events, wrapped="CAUSE")


@click.command()
@click.argument("job", type=JOB)
@format_option()
@examples("dibs why a3f9")
def why(job: str, as_json: bool) -> None:
    """Say what holds a job back, and what would free it, and when it should start."""
    connection = connect()
    found = groups.find(connection, job)
    answer = connection.get(groups.path_of(found.get("foremost", found)) + "/why")
    group_id = found["group_id"] if groups.is_group(found) else None
    if as_json:
        print_json(answer)
    elif answer["reason"] is None and groups.is_group(found) and found["foremost"]["waiting"]:
        # That job has moved on between the two requests, as a sweep's short jobs do.
        then = found["foremost"]
        print_wait(f"{then['job_id']} waits", then["position"], then["waiting"], None, group_id)
    elif answer["reason"] is None and groups.is_group(found):
        line(f"No job of {found['group_id']} is waiting: {progress(found)}.")
    elif answer["reason"] is None:
        line(f"{answer['job_id']} is not waiting: {answer['message']}.")
    else:
        forecast = describe_forecast(answer)
        print_wait(f"{answer['job_id']} waits", answer["position"], answer, forecast, group_id)


def at_position(position: int | None) -> str:
    """Returns the words for a position, or none for a job without one, such as a blocked job."""
    return f" at position {position}" if position else ""


def print_wait(
    subject: str,
    position: int | None,
    reason: dict[str, Any],
    forecast: str | None,
    group_id: str | None,
) -> None:
    """Says why a job waits. With `group_id`, the job stands for that whole group."""
    line(f"{subject}{at_position(position)}: {reason['message']}.")
    if forecast:
        line(forecast)
    if remedy := reason["remedy"]:
        if group_id:
            remedy = re.sub(r"^dibs release \w+", f"dibs release {group_id}", remedy)
        line(f"To start it{' sooner' if _has_blockers(reason) else ''}: {remedy}")


def _has_blockers(reason: dict[str, Any]) -> bool:
    return bool(reason["blockers"]) or "hidden_blockers" in reason["numbers"]


def describe_forecast(why: dict[str, Any]) -> str | None:
    wait, after = why["estimated_wait_seconds"], why["starts_after"]
    after = "someone else's job" if why["starts_after_hidden"] else after
    if why["reason"] is None or why["reason"] in NEEDS_NO_FORECAST:
        return None
    if why["forecast_basis"] == "clock":
        return f"That is in {format_duration(wait)}."
    if wait is None:
        return cast(str | None, why["no_forecast"])
    when = "It should start " + (f"in about {format_duration(wait)}" if wait >= 1 else "soon")
    if after:
        ending = "reaches its time limit" if why["starts_after_time_limit"] else "ends"
        when += f", when {after} {ending}"
    by_limit_alone = why["forecast_basis"] == "time_limits" and after
    return when + ("." if by_limit_alone else _BASES[why["forecast_basis"]])


def _attempt_row(attempt: dict[str, Any]) -> list[object]:
    return [
        attempt["number"],
        attempt["outcome"] or "running",
        gpu_words.indices(attempt["gpus"], attempt["gpu_fraction"]) or None,
        local_time(attempt["started_at"]),
        local_time(attempt["ended_at"]),
        f"signal {attempt['signal']}" if attempt["signal"] else attempt["exit_code"],
        ",".join(attempt["nodes"]),
    ]


def _group_fields(group: Group) -> list[tuple[str, object]]:
    job, group_id = group["foremost"], group["group_id"]
    again = group["counts"]["failed"] and f"dibs retry {group_id} --failed"
    return [
        ("Group", group_id),
        ("Number", group.get("number")),
        ("Name", group["name"]),
        ("Status", group["status"]),
        ("Progress", progress(group)),
        ("Next", job["waiting"] and f"{job['job_id']} waits: {job['waiting']['message']}"),
        ("Varies", listing(list(job["values"]), most=16)),
        ("At once", group["max_parallel"]),
        ("One job asks", _request(job)),
        ("Directory", job["cwd"] or None),
        ("After", listing([*job["after"], *job["after_any"]], most=16)),
        ("After failure of", listing(job.get("after_failed", ()), most=16)),
        ("User", job["user"]),
        ("Queue", job["queue"]),
        ("Its jobs", f"dibs list {group_id}"),
        ("To retry", again or None),
    ]


def _number(job: Job) -> object:
    if job.get("array_index") is None:
        return job["id"]
    return f"{job['id']}, or {job['group_number']}_{job['array_index']}"


def _fields(job: Job) -> list[tuple[str, object]]:
    waiting, ran = job["waiting"] or {}, job["duration_seconds"]
    waits = f"{at_position(job['position'])}: {waiting['message']}" if waiting else ""
    expected, priority = job["estimated_wait_seconds"], job["effective_priority"]
    boost = (job["rank"] or 0) - priority
    gpus, files = listing(job["allocated_gpus"], most=16), listing(job["output_files"], most=16)
    use = "; ".join(filter(None, map(describe_use, job["gpu_use"])))
    if (job["gpu_fraction"] or 1) < 1:
        gpus, use = gpu_words.granted(job), use and f"{use}, by all jobs on the card"
    source = "a terminal" if job.get("terminal") else "piped"
    in_cloud, cost = job["job_type"] == "cloud", f"estimated at ${job['estimated_cost']:,.2f}"
    cost = f"${job['cost_usd']:,.2f} ({cost})" if job["is_terminal"] else cost
    return [
        ("Job", job["job_id"]),
        ("Number", _number(job)),
        ("Name", job["name"]),
        ("Status", shown_status(job)),
        ("Waits", waits.lstrip(": ")),
        ("Starts in", None if expected is None else f"about {format_duration(expected)}"),
        ("Remedy", waiting.get("remedy")),
        ("Cause", job["error_message"] or job["stop_cause"]),
        ("Error", error_line(job)),
        *_result(job),
        ("Result error", job.get("result_error")),
        *(("Warning", warning) for warning in job["warnings"]),
        ("Unwatched", job["unwatched"]),
        ("Config", job["config_name"]),
        ("Command", None if in_cloud else shlex.join(job["command"])),
        ("Script", _script(job)),
        ("Input", source if job.get("interactive") else None),
        ("Image", job["image"]),
        ("Directory", None if job["booking"] else job.get("directory", job["cwd"])),
        ("Snapshot of", job["snapshot_of"]),
        *(("Files", describe_tree(tree)) for tree in job.get("trees", ())),
        ("Git commit", job["git_commit"] and job["git_commit"] + _TREES[job["tree_changed"]]),
        ("Asks for", _request(job)),
        ("Only on", listing(job.get("node", ()), most=16)),
        ("Never on", listing(job.get("exclude_node", ()), most=16)),
        ("Nodes", listing(job["nodes"], most=16) if not in_cloud else None),
        ("GPUs", gpus and f"{gpus}: {job['hardware_type'] or 'no longer here'}"),
        ("GPU use", use),
        ("Port", job.get("port")),
        *((f"To {name}", typed) for name, typed in job.get("commands", {}).items()),
        ("Cloud", f"{job['provider']}, {job['hardware_type']}" if in_cloud else None),
        ("Cost", cost if in_cloud else None),
        ("Output", " ".join(job["outputs"])),
        ("Output files", files and f"{files} (dibs fetch {job['job_id']})"),
        ("User", job["user"] + (f", of team {job['team_id']}" if job["team_id"] else "")),
        ("Queue", job["queue"]),
        ("Priority", f"{priority} (+{boost} for waiting)" if boost > 0 else priority),
        ("Time limit", job["time_limit"] and format_duration(job["time_limit"])),
        ("Warned by", _warning_signal(job)),
        ("Retries", job["retries"] or None),
        ("Retry of", job["retry_of"]),
        ("Group", job["group_id"] and f"{job['group_id']}, with {values_of(job)}"),
        ("After", listing(job["after"], most=16)),
        ("After any end of", listing(job["after_any"], most=16)),
        ("After failure of", listing(job.get("after_failed", ()), most=16)),
        ("One at a time", "by name" if job.get("one_at_a_time") else None),
        ("Not before", job["not_before"] and local_time(job["not_before"], full=True)),
        ("Notify", ", ".join(job["notify"])),
        ("Window", job["window"] and f"{job['window']}, {job['timezone']}"),
        ("Submitted", local_time(job["queued_at"], full=True)),
        ("Started", job["started_at"] and local_time(job["started_at"], full=True)),
        ("Ended", job["completed_at"] and local_time(job["completed_at"], full=True)),
        ("Ran for", None if ran is None else format_duration(ran)),
        ("Peak memory", _peak_memory(job)),
        ("CPU time", _cpu_time(job)),
        ("Log", _describe_log(job)),
        ("Writes to", job.get("output_path")),
        ("Errors to", job.get("error_path")),
        *(("Annotation", f"{key}={value}") for key, value in job.get("annotations", {}).items()),
    ]


def _script(job: Job) -> str | None:
    size = job.get("script_bytes")
    return f"a copy, of {size:,} bytes" if size else None


def _warning_signal(job: Job) -> str | None:
    if not (name := job.get("warn_signal")):
        return None
    return f"{name}, {format_duration(job['warn_before'])} before its time limit"


def _result(job: Job) -> list[tuple[str, object]]:
    if (result := job.get("result")) is None:
        return []
    from dibs.model.job_results import flattened, value_text

    lines = [f"{key} = {value_text(value)}" for key, value in flattened(result).items()]
    return [("" if nth else "Result", text) for nth, text in enumerate(lines or ["{}"])]


def _peak_memory(job: Job) -> str | None:
    if (peak := job.get("peak_memory")) is None:
        return None
    return format_size(peak) + (" in one replica" if job["request"]["nodes"] > 1 else "")


def _cpu_time(job: Job) -> str | None:
    if (seconds := job.get("cpu_seconds")) is None:
        return None
    ran = job["duration_seconds"]
    cores = f" ({seconds / ran:.1f} cores on average)" if ran >= 1 else ""
    return (format_duration(seconds) if seconds >= 0.1 else "under 0.1s") + cores


def describe_use(use: dict[str, int | None]) -> str:
    busy, memory, idle = use["utilization_percent"], use["memory_used"], use["idle_seconds"]
    parts = (
        None if busy is None else f"{busy}%",
        None if memory is None else format_size(memory),
        f"idle for {format_duration(idle)}" if idle else None,
    )
    return ", ".join(filter(None, parts))


def _request(job: Job) -> str:
    request = job["request"]
    gpus = gpu_words.describe_request(request)
    if request["devices"]:
        gpus += f" ({listing(request['devices'], most=16)})"
    if request["gpu_memory"]:
        gpus += f" with {format_size(request['gpu_memory'])}"
    others = [f"{name}={amount}" for name, amount in request["resources"].items()]
    each = f" on each of {request['nodes']} nodes" if request["nodes"] > 1 else ""
    return ", ".join([gpus if request["gpus"] else "no GPUs", *others]) + each


def _describe_log(job: Job) -> str | None:
    if job["logs_removed"]:
        return f"removed, since {job['logs_removed']}"
    return job["attempts"][-1]["log_path"] if job["attempts"] else None
