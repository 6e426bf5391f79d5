"""A job's `output` and `error` files: their patterns' checks, and the paths that those name."""

import os

from dibs.model.file_patterns import fill_pattern
from dibs.model.job import JobRecord


def path_of(job: JobRecord, pattern: str) -> str:
    """Returns the file of a job's rank 0, in its last attempt or else as far as it is known."""
    values = _values_of(job) | {"rank": "0"}
    if job.attempts:
        values |= {"attempt": str(job.attempts[-1].number), "node": job.attempts[-1].nodes[0]}
    return os.path.join(job.spec.cwd, fill_pattern(pattern, values | _swept(job)))


def _values_of(job: JobRecord) -> dict[str, str]:
    spec = job.spec
    program = spec.config.name if spec.config else os.path.basename(spec.command[0])
    return {
        "number": str(job.number),
        "id": job.id,
        "group": job.group_id or job.id,
        "name": spec.name or program,
        "user": job.user,
    }


def _swept(job: JobRecord) -> dict[str, str]:
    return dict(job.spec.point.values) if job.spec.point else {}
