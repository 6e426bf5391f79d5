"""Ties an error to the job that was being handled, so that it fails no other."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from dibs.model.errors import DibsError, Unavailable
from dibs.model.job import JobRecord, JobSpec, SweepPoint
from dibs.model.resources import Request, Target
from dibs.model.text import printable
from dibs.model.units import UNIT

log = logging.getLogger(__name__)

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
_LONGEST_CAUSE = 600


class JobError(Exception):
    """Raised for jobs on which dibs itself has raised. The state may be half changed."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__("; ".join(f"job {job_id}: {cause}" for job_id, cause in causes.items()))
        self.causes = causes  # by the job's id


@contextmanager
def blaming(job_id: str, doing: str = "handle") -> Iterator[None]:
    """Turns whatever the block raises into a JobError, unless it is an outage."""
    try:
        yield
    except Exception as error:
        if isinstance(error, JobError) or is_outage(error):
            raise
        raise JobError({job_id: log_cause(job_id, doing, error)}) from error


def is_outage(error: BaseException) -> bool:
    """Whether the database or the machine is at fault, so that any job would have met the error."""
    is_shortage = isinstance(error, OSError) and error.errno in _SHORTAGES
    return is_shortage or isinstance(error, Unavailable | MemoryError)


def plain_spec(job: JobRecord) -> JobSpec:
    """Returns a spec that is safe to keep in memory for a job that is only to be failed."""
    spec, attempt = job.spec, job.running_attempt
    amount = attempt.parts[0].gpu_amount if attempt else UNIT
    in_cloud = bool(attempt and attempt.remote)
    return JobSpec(
        command=spec.command,
        cwd=spec.cwd,
        name=spec.name,
        request=Request(
            gpus=len(attempt.parts[0].gpu_uuids) if attempt else 0,
            gpu_fraction=amount if amount < UNIT else None,
            target=Target.CLOUD if in_cloud else Target.AUTO,
        ),
        replicas=len(attempt.parts) if attempt else 1,
        cloud=spec.cloud if in_cloud else None,
        point=(spec.point or SweepPoint((), spec.title)) if job.group_id else None,
        notify=spec.notify,
    )


def log_cause(job_id: str, doing: str, error: BaseException) -> str:
    """Logs the error under the job's id, and returns the cause that the job's owner is shown."""
    log.error("job %s: dibs could not %s it", job_id, doing, exc_info=error)
    # Only a DibsError is known to quote no variable's value.
    said = (
        printable(str(error)[:_LONGEST_CAUSE])
        if isinstance(error, DibsError)
        else f"{type(error).__name__}; the server's log has the details"
    )
    return f"dibs could not {doing} job {job_id}: {said}"
