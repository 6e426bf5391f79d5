"""Prints the server's reply to a submission or a retry."""

from contextlib import suppress
from typing import Any

from dibs.cli import gpu_words
from dibs.cli.output import line, print_json, say
from dibs.client.connection import Connection
from dibs.model.errors import DibsError, Invalid
from dibs.model.text import listing, plural

# `--format json` prints a refusal with all the fields of a submit reply.
_REFUSED: dict[str, Any] = {
    "success": False,
    "job_id": None,
    "group_id": None,
    "job_ids": [],
    "count": 0,
    "status": "rejected",
    **dict.fromkeys(("allocated_gpus", "gpu_fraction", "allocated_worker_id")),
    "nodes": [],
    "queue_position": None,
    "requires_approval": False,
    "approval_id": None,
    "estimated_cost": 0.0,
    **dict.fromkeys(("error", "reason", "waiting")),
    "simulated": False,
    "dry_run": False,
    "warnings": [],
}


def as_reply(refusal: DibsError) -> dict[str, Any]:
    return _REFUSED | {"error": str(refusal), "reason": str(refusal)}


def print_id(reply: dict[str, Any], number: int | None) -> None:
    """Prints only the id, for `$(...)`. All else goes to standard error."""
    if not reply["success"]:
        raise Invalid(reply["error"])
    line(str(number or reply["group_id"] or reply["job_id"]))
    if reply["status"] == "cancelled":
        raise Invalid(f"{reply['job_id']} was {reply['reason']}")
    say(*reply["warnings"])


def print_reply(connection: Connection, reply: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(reply)
    if not reply["success"]:
        raise Invalid(reply["error"])
    if as_json:
        return
    if reply["count"] > 1 and reply["dry_run"]:
        line(f"That is {plural(reply['count'], 'job')}. As for the first:")
    elif reply["count"] > 1:
        group = reply["group_id"]
        line(f"{group} has {plural(reply['count'], 'new job')}; `dibs list {group}` shows them.")
    if reply["status"] == "cancelled":
        raise Invalid(f"{reply['job_id']} was {reply['reason']}")
    if waiting := reply["waiting"]:
        from dibs.cli.jobs.show import describe_forecast, print_wait

        subject = "It would wait" if reply["dry_run"] else f"{reply['job_id']} waits"
        forecast = None
        if not reply["dry_run"]:
            with suppress(DibsError):  # the job is in, whatever becomes of this
                why = connection.get(f"/api/v1/jobs/{reply['job_id']}/why", hurry=True)
                forecast = describe_forecast(why) if why["forecast_basis"] else None
        group_id = reply["group_id"] if reply["count"] > 1 else None
        print_wait(subject, reply["queue_position"], waiting, forecast, group_id)
    else:
        line(describe_start(reply) + ".")
    if reply["estimated_cost"]:
        whose = "Their" if reply["count"] > 1 else "Its"
        line(f"{whose} estimated cost is ${reply['estimated_cost']:,.2f}.")
    say(*reply["warnings"])


def describe_start(reply: dict[str, Any]) -> str:
    state = f"{reply['job_id']} is {reply['status']}"
    subject = "It would start now" if reply["dry_run"] else state
    nodes, gpus = reply["nodes"], reply["allocated_gpus"]
    where = [listing(list(dict.fromkeys(nodes)))] if nodes else []
    if gpus and len(nodes) <= 1:
        simulated = " (simulated)" if reply["simulated"] else ""
        where.append(gpu_words.granted(reply) + simulated)
    if where:
        return f"{subject} on {', '.join(where)}"
    return subject + (" in the cloud" if reply["estimated_cost"] else "")
