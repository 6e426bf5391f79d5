"""`dibs status`: counts, limits, GPUs and nodes."""

import time
from datetime import datetime
from typing import Any

import click

from dibs.cli import gpu_words
from dibs.cli.common import connect, examples, format_option
from dibs.cli.jobs.show import describe_use
from dibs.cli.machines.drain import describe_booked, describe_drain
from dibs.cli.machines.node import describe_faults, print_nodes
from dibs.cli.output import line, local_time, print_fields, print_json, print_table
from dibs.model.text import listing, plural
from dibs.model.units import describe_size, format_duration, format_size, parse_size

_MOST_NODES = 20


@click.command()
@format_option("-f")
@examples("dibs status")
def status(as_json: bool) -> None:
    """Show counts, limits, and each GPU with its holder."""
    connection = connect()
    stats = connection.get("/api/v1/status")
    if as_json:
        return print_json(stats)
    local, counts, wait = stats["local"], stats["by_status"], stats["avg_wait_seconds"]
    always = ("running", "pending")
    shown = [*always, *(name for name, count in counts.items() if count and name not in always)]
    only_configs = stats["local_job_cap_counts"] == "training_configs"
    caps = (
        (stats["local_job_max_concurrent"], "training config" if only_configs else "GPU job", ""),
        (stats["local_gpu_max_concurrent"], "GPU", ""),
        (stats["cpu_job_max_concurrent"], "job", " without GPUs or --cpus"),
    )
    limits = ", ".join(plural(most, noun) + rest for most, noun, rest in caps if most)
    offered = local["resources"] | {"memory": format_size(parse_size(local["resources"]["memory"]))}
    gpus = f"{gpu_words.free_of(local['devices'])} of {local['total_gpus']} free"
    if not local["devices"]:
        gpus = "none"
    elif local["simulated"]:
        gpus += " (simulated)"
    unwatched = listing(stats["unwatched"])
    cloud = (
        f"{stats['running']} of {stats['max_concurrent']} running, {stats['queue_depth']} pending"
    )
    print_fields(
        [
            ("Jobs", ", ".join(f"{counts[name]} {name}" for name in shown)),
            ("Mean wait", None if wait is None else format_duration(wait)),
            ("Limits", f"at most {limits} at a time" if limits else "none"),
            ("Cloud", cloud if stats["running"] or stats["queue_depth"] else None),
            ("Unwatched", unwatched and f"{unwatched} (`dibs show` says why)"),
            ("Logs", _describe_logs(stats)),
            ("Machine", f"{local['node']}: " + ", ".join(f"{v} {k}" for k, v in offered.items())),
            *(
                ("Planned" if not d["in_force"] else "Closed", describe_drain(d, True))
                for d in stats["drains"]
            ),
            *(("Planned", describe_booked(each)) for each in local["booked"]),
            ("GPUs", f"{gpus}; {local['gpu_note']}" if local["gpu_note"] else gpus),
        ]
    )
    if local["devices"]:
        line()
        headings = ("GPU", "STATE", "HOLDER", "MODEL", "MEMORY", "USE")
        rows = [_row(gpu) for gpu in local["devices"]]
        print_table(headings, rows, elastic=("HOLDER", "MODEL", "USE"))
        for fault in describe_faults(local["devices"]):  # the table may have cut them short
            line(fault)
        for remark in _remarks(local["devices"]):
            line(remark)
    nodes = connection.get("/api/v1/nodes")["nodes"]
    if others := [node for node in nodes if node["place"] != "local"]:
        line()
        print_nodes(others[:_MOST_NODES])
        if len(others) > _MOST_NODES:
            line(f"`dibs node list` shows all {len(others)} nodes.")
        for node in others[_MOST_NODES:]:
            for trespass in gpu_words.describe_trespasses(node["devices"], node["name"]):
                line(trespass)
    return None


def _describe_logs(stats: dict[str, Any]) -> str:
    age, size, taken = stats["max_log_age"], stats["max_log_storage"], "still being measured"
    if logs := stats["logs"]:
        taken = f"{describe_size(logs['bytes'])} in {plural(logs['files'], 'file')}"
        if time.time() - datetime.fromisoformat(logs["measured_at"]).timestamp() > 60:
            taken += f", as of {local_time(logs['measured_at'])}"
    limits = [age and f"for {format_duration(age)}", size and f"up to {format_size(size)}"]
    return f"{taken}; kept {' and '.join(filter(None, limits)) or 'until their jobs are deleted'}"


def _remarks(gpus: list[dict[str, Any]]) -> list[str]:
    """Returns a line for each trespass, and for each card with less free than its parts leave."""
    lines = gpu_words.describe_trespasses(gpus)
    for gpu in gpus:
        if gpu["allocated"] and gpu["outsider"] and not gpu["trespassers"]:
            lines.append(f"GPU {gpu['index']}: also in use by {gpu['outsider']}")
        elif over := gpu["overdrawn_fraction"]:
            lines.append(f"GPU {gpu['index']}: {over} of its memory is in use beyond all parts")
    return lines


def _row(gpu: dict[str, Any]) -> list[object]:
    state, holder = "free", None
    if gpu["fault"]:
        state, holder = "fault", " ".join(filter(None, [gpu["job_id"], gpu["fault"]]))
    elif gpu_words.is_shared(gpu):
        state, holder = f"shared, {gpu['free_fraction']} free", gpu_words.describe_holders(gpu)
    elif gpu["allocated"]:
        state, holder = "running", gpu_words.describe_holders(gpu)
    elif gpu["trespassers"]:
        state = "trespassed"
        holder = ", ".join(job or gpu_words.SOMEONE_ELSE for job in gpu["trespassers"])
    elif gpu["outsider"]:
        state, holder = "outside dibs", gpu["outsider"]
    elif not gpu["available"]:
        state = "drained"
    memory = gpu["memory"] and format_size(gpu["memory"])
    return [gpu["index"], state, holder, gpu["name"], memory, describe_use(gpu) or None]
