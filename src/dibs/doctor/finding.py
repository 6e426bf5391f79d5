"""The result of a check: its status, its message and the remedy."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "warn", "fail"]
    message: str
    remedy: str | None = None


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warn(message: str, remedy: str) -> Finding:
    """Returns a warning: dibs works, but not as well or as safely as it should."""
    return Finding("warn", message, remedy)


def fail(message: str, remedy: str) -> Finding:
    return Finding("fail", message, remedy)


def fail_as(error: Exception) -> Finding:
    """Returns a failure made of an error whose message ends in its remedy."""
    message, _, remedy = str(error).rpartition("; ")
    return fail(message, remedy)
