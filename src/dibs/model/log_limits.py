"""How long the logs of ended jobs are kept."""

from typing import NamedTuple


class LogLimits(NamedTuple):
    """The settings `max_log_age`, in seconds, and `max_log_storage`, in bytes. None is no limit."""

    age: float | None = None
    size: int | None = None
