"""`dibs fetch`, which brings back what a job with a snapshot wrote, or a cloud job's outputs."""

import click

from dibs.cli.common import JOB, connect, examples
from dibs.cli.output import line, say
from dibs.client import groups
from dibs.client.cloud_outputs import download_outputs, is_cloud_job
from dibs.model.errors import DibsError
from dibs.model.text import os_to_wire, plural, printable
from dibs.model.units import describe_size
from dibs.snapshots.results import lower_priority


@click.command()
@click.argument("job", type=JOB)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "--to",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="The folder that stands for the top of the job's tree.",
)
@click.option("--overwrite", is_flag=True, help="Replace files that differ here, too.")
@examples("dibs fetch a3f9", "dibs fetch a3f9 out/last.ckpt --to results", "dibs fetch scan")
def fetch(job: str, paths: tuple[str, ...], to: str | None, overwrite: bool) -> None:
    """Bring back what a job with a snapshot wrote, or a cloud job's output files.

    Each PATH is a file, a folder or a glob, from the job's directory. Files go to their places in
    your work tree if you are in it, and else below this directory. Each job of a sweep gets a
    folder of its own.
    """
    connection = connect()
    found = groups.find(connection, job, to_change=True)
    if is_cloud_job(found):
        for path in download_outputs(connection, found, paths, to or ".", overwrite):
            line(path)
        return
    from dibs.client.snapshots.fetch import Fetcher

    def show(path: str) -> None:
        line(printable(os_to_wire(path)))

    lower_priority()
    report = Fetcher(connection, paths, to, overwrite, say, show).fetch(found)
    size = describe_size(sum(report.written.values()))
    had = f"; {len(report.unchanged):,} here already" if report.unchanged else ""
    say(f"fetched {plural(len(report.written), 'file')}, {size}{had}")
    if problem := report.problem("--overwrite"):
        raise DibsError(problem)
