"""Habits from other tools earn a hint."""

import click
import pytest

from dibs.cli.jobs.interactive.commands import execute
from dibs.cli.jobs.submit import run


@pytest.mark.parametrize(
    ("command", "line", "hint"),
    [
        (run, "-it -g 1 bash", "-i alone gives a terminal"),
        (run, "-ti -- bash", "-i alone gives a terminal"),
        (run, "-t nowhere", "is not one of"),
        (execute, "-it a3f9 bash", "-i alone gives a terminal"),
        (execute, "a3f9 ls -la", "put -- before"),
    ],
)
def test_a_refusal_says_what_to_type(command, line, hint):
    with pytest.raises(click.UsageError, match=hint):
        command.make_context("dibs", line.split())
