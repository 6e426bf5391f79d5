"""Goes through a folder of logs: what they take, and which of them are beyond their limits."""

import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from dibs.model.log_limits import LogLimits
from dibs.model.units import format_duration, format_size

# An attempt's log, one that a restore set aside, or the folder of its other ranks' logs.
_NAME = re.compile(r"(?P<job_id>.+)\.[0-9]+\.(?:log|log\.old|ranks)")


class LogFile(NamedTuple):
    job_id: str  # on a worker, a replica's handle
    size: int
    written_at: float


class LogTotals(NamedTuple):
    files: int
    size: int
    oldest_write: float


def walk(folder: str) -> Iterator[LogFile]:
    """Yields each log. The folder's other files, such as snapshots and outputs, are left out."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if named := _NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # it was removed meanwhile
                    is_folder = entry.is_dir(follow_symlinks=False)
                    for file in list(os.scandir(entry.path)) if is_folder else [entry]:
                        facts = file.stat(follow_symlinks=False)
                        yield LogFile(named["job_id"], facts.st_size, facts.st_mtime)


def add_up(folder: str) -> LogTotals:
    files, size, oldest_write = 0, 0, math.inf
    for log in walk(folder):
        files, size, oldest_write = files + 1, size + log.size, min(oldest_write, log.written_at)
    return LogTotals(files, size, oldest_write)


def sizes_by_job(folder: str) -> Counter[str]:
    sizes = Counter[str]()
    for log in walk(folder):
        sizes[log.job_id] += log.size
    return sizes


def beyond_limits(
    limits: LogLimits, sizes: Mapping[str, int], ends: Mapping[str, float | None], now: float
) -> dict[str, str]:
    """Returns the jobs whose logs are to go, each with the cause. The oldest go first.

    `ends` says when each job ended, or None if its logs must stay. A job whose logs alone are over
    the limit is left out of the sum, since removing everyone else's would not make room for them.
    """
    most = limits.size or math.inf
    total = sum(sizes[job_id] for job_id in ends if sizes[job_id] <= most)
    too_old = f"max_log_age is {format_duration(limits.age or 0)}"
    too_large = f"max_log_storage is {format_size(limits.size or 0)}"
    causes = {}
    for end, job_id in sorted((end, job_id) for job_id, end in ends.items() if end is not None):
        if limits.age and now - end > limits.age:
            causes[job_id] = too_old
        elif sizes[job_id] and max(total, sizes[job_id]) > most:
            causes[job_id] = too_large
        if job_id in causes and sizes[job_id] <= most:
            total -= sizes[job_id]
    return causes


def remove(folder: str, job_id: str, attempts: int) -> None:
    """Removes the logs of a job's attempts, and none of its other files."""
    for attempt in range(1, attempts + 1):
        stem = os.path.join(folder, f"{job_id}.{attempt}")
        for path in (f"{stem}.log", f"{stem}.log.old"):
            with suppress(FileNotFoundError):
                os.unlink(path)
        shutil.rmtree(f"{stem}.ranks", ignore_errors=True)
