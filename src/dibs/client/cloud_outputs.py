"""Downloads a cloud job's output files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dibs.client.connection import Connection, percent_encode
from dibs.client.groups import path_of
from dibs.model.errors import Invalid, NotFound
from dibs.model.text import listing, quote


def is_cloud_job(found: dict[str, Any]) -> bool:
    return bool(found.get("job_id") and found["provider"] != "local")


def download_outputs(
    connection: Connection, job: dict[str, Any], names: Sequence[str], folder: str, overwrite: bool
) -> Iterator[str]:
    """Copies the named output files, or else all, into a folder. Yields the path of each."""
    if not job["output_files"]:
        where = f"; its output is at {listing(job['outputs'])}" if job["outputs"] else ""
        raise NotFound(f"job {job['job_id']} has no output files{where}")
    if unknown := set(names).difference(job["output_files"]):
        raise NotFound(f"job {job['job_id']} has no output file {quote(min(unknown))}")
    wanted = names or job["output_files"]
    paths = {name: os.path.join(folder, os.path.basename(name)) for name in wanted}
    if not overwrite and (taken := next(filter(os.path.lexists, paths.values()), None)):
        raise Invalid(f"{quote(taken)} already exists; name another folder")
    for name, path in paths.items():
        route = f"{path_of(job)}/outputs/{percent_encode(name)}"
        with connection.stream(route, {}) as (_, chunks):
            try:
                _write_whole(path, chunks)
            except OSError as error:
                raise Invalid(f"cannot write {quote(path)}: {error.strerror}") from None
        yield path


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
