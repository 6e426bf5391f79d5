"""`dibs edit`, which changes a job that is in the queue."""

from contextlib import ExitStack
from typing import Any

import click

from dibs.cli.common import JOB, connect, examples, format_option
from dibs.cli.jobs.options import flags_of, group_options, snapshot_option, stated_options
from dibs.cli.jobs.show import print_wait
from dibs.cli.output import line, print_json, say
from dibs.client import groups
from dibs.client.origin import anew
from dibs.model.units import format_duration


@click.command()
@click.argument("job", type=JOB)
@click.option("--before", type=JOB, help="Put it ahead of this other job of yours.")
@group_options
@flags_of(lambda option: option.offered != "groups" and option.edit != "never")
@snapshot_option
@format_option()
@examples("dibs edit a3f9 --gpus 1 --time-limit 12h", "dibs edit a3f9 --before 7c21")
def edit(job: str, snapshot: bool, as_json: bool, **options: Any) -> None:
    """Change a waiting job or sweep, or a running job's time limit.

    It keeps its place in line. Limits, budgets and approval rules are checked again.
    """
    connection = connect()
    body = stated_options(options)
    if not (body or snapshot):
        raise click.UsageError("say what to change, as in: --time-limit 12h")
    found = groups.find(connection, job, to_change=True)
    with ExitStack() as stack:
        if snapshot or "cwd" in body:
            body = stack.enter_context(anew(connection, body, found, snapshot, say))
        reply = connection.call("PATCH", groups.path_of(found), body)
    edited = groups.unwrap(reply)
    shown = edited.get("foremost", edited)
    say(*reply["warnings"])
    if as_json:
        return print_json(edited)
    subject = f"{groups.id_of(edited)} is edited"
    if shown["waiting"]:
        group_id = edited["group_id"] if groups.is_group(edited) else None
        verb = f"; {shown['job_id']} waits" if group_id else ", and waits"
        return print_wait(subject + verb, shown["position"], shown["waiting"], None, group_id)
    limit = shown["time_limit"] and f", with a time limit of {format_duration(shown['time_limit'])}"
    if not limit and "time_limit" in body:
        limit = ", with no time limit"
    return line(f"{subject}, and is {edited['status']}{limit or ''}.")
