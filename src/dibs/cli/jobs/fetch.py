"""`dibs fetch`, which downloads a cloud job's output files."""

import os
from collections.abc import Iterable

import click

from dibs.cli.common import JOB, connect, examples
from dibs.cli.output import line
from dibs.client.connection import percent_encode
from dibs.client.groups import path_of
from dibs.model.errors import Invalid, NotFound
from dibs.model.text import listing, quote


@click.command()
@click.argument("job", type=JOB)
@click.argument("folder", type=click.Path(file_okay=False), default=".")
@examples("dibs fetch a3f9 weights")
def fetch(job: str, folder: str) -> None:
    """Copy a cloud job's output files into a folder."""
    connection = connect()
    found = connection.get("/api/v1/lookup", job=job)
    if not found["output_files"]:
        where = f"; its output is at {listing(found['outputs'])}" if found["outputs"] else ""
        raise NotFound(f"job {found['job_id']} has no output files{where}")
    paths = {name: os.path.join(folder, os.path.basename(name)) for name in found["output_files"]}
    if taken := next(filter(os.path.lexists, paths.values()), None):
        raise Invalid(f"{quote(taken)} already exists; name another folder")
    for name, path in paths.items():
        route = f"{path_of(found)}/outputs/{percent_encode(name)}"
        with connection.stream(route, {}) as (_, chunks):
            try:
                _write_whole(path, chunks)
            except OSError as error:
                raise Invalid(f"cannot write {quote(path)}: {error.strerror}") from None
        line(path)


def _write_whole(path: str, chunks: Iterable[bytes]) -> None:
    """Writes a new file, which gets its name only once it is complete."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    partial = f"{path}.{os.getpid()}.partial"
    with open(partial, "xb") as file:
        try:
            file.writelines(chunks)
            file.flush()
        except BaseException:
            os.unlink(partial)
            raise
    os.replace(partial, path)
