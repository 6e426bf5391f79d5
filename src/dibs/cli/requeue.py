"""`requeue`."""

import click

from dibs.cli.common import JOB, connect, format_option
from dibs.cli.output import line, print_json, say
from dibs.client.jobs import Job
from dibs.model.errors import DibsError, WrongState


@click.command()
@click.argument("jobs", nargs=-1, type=JOB, required=True, metavar="JOB...")
@click.option(
    "--force",
    is_flag=True,
    help="Give up a job whose node is away. If it still runs there, it then runs twice at once.",
)
@format_option()
def requeue(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Stop running jobs, and give them back their places.

    A job gets its stop signal and its grace. The attempt counts as neither a failure nor a loss.

    \b
    Examples:
      dibs requeue a3f9
      dibs requeue a3f9 --force
    """
    connection = connect()
    found = [connection.get("/api/v1/lookup", job=reference) for reference in jobs]
    results: list[Job] = []
    refusals = []
    for job_id, number in {job["job_id"]: job["attempt"] for job in found}.items():
        body = {"force": force, "attempt": number}
        try:
            results.append(job := connection.call("POST", f"/api/v1/jobs/{job_id}/requeue", body))
        except WrongState as refusal:
            refusals.append(str(refusal))
            continue
        if not as_json:
            line(f"{job_id} {_describe(job)}.")
            if job["unwatched"]:
                say(f"it may run on until dibs can reach it: {job['unwatched']}")
    if as_json:
        print_json(results)
    if refusals:
        raise DibsError("; ".join(refusals))


def _describe(job: Job) -> str:
    if job["stopping"]:
        return f"is stopping: {job['stop_cause']}"
    if job["status"] == "running":
        return f"was given up, and runs again as attempt {job['attempt']}"
    if job["is_terminal"]:
        return f"was given up, and is {job['status']}"
    return "was given up, and is back at its place"
