"""Words for how far a sweep or an array has got."""

import shlex

from dibs.client.groups import Group
from dibs.client.jobs import Job

_ORDER = ("completed", "failed", "cancelled", "running", "pending", "blocked")


def progress(group: Group) -> str:
    counts = group["counts"]
    others = (f"{counts[status]:,} {status}" for status in _ORDER[1:] if counts[status])
    words = ", ".join([f"{counts['completed']:,} of {group['size']:,} completed", *others])
    return words + f" ({group['deleted']:,} deleted)" * bool(group["deleted"])


def values_of(job: Job) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in job["values"].items())
