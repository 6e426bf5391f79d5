"""`dibs logs` by lines: `--grep`, and the logs of a whole group."""

import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import click

from dibs.cli.jobs.listing import shown_status, values_of
from dibs.cli.output import say
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.groups import Group
from dibs.client.jobs import Follower, Job, each_job
from dibs.model.errors import NotFound
from dibs.model.terminal_lines import ESCAPE, plain_text, shown_lines
from dibs.model.text import plural, printable, quote


@dataclass(frozen=True)
class LineChoice:
    """Which lines of a log to print. With a pattern, `tail` counts those that match."""

    pattern: re.Pattern[str] | None
    tail: int | None
    attempt: int | None
    rank: int

    def read(self, connection: Connection, job: Job) -> Iterator[bytes]:
        query = {"attempt": self.attempt, "rank": self.rank, "shown": True}
        query["tail"] = None if self.pattern else self.tail
        with connection.stream(groups.path_of(job) + "/logs", query) as (_, chunks):
            lines = self.matching(chunks)
            yield from lines if self.tail is None else deque(lines, min(self.tail, sys.maxsize))

    def matching(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        pattern = self.pattern
        for line in shown_lines(chunks, reach=0):
            if pattern is None or pattern.search(plain_text(line)):
                # A line by itself must not leave a colour switched on for the next job's.
                yield ESCAPE.sub(b"", line) if b"\x1b" in line else line


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise click.UsageError(
            f"--grep takes a regular expression, and {quote(text)} is none: {error}"
        ) from None


def print_chosen(
    connection: Connection,
    found: Job | Group,
    choice: LineChoice,
    follow: bool,
    filters: Mapping[str, object],
) -> bool:
    """Prints the chosen lines of a job or of a group's jobs, and returns whether there were any."""
    if groups.is_group(found):
        if follow:
            raise click.UsageError(
                f"--follow takes one job; `dibs list {found['group_id']}` has them"
            )
        return _print_group(connection, {"group": found["group_id"], **filters}, choice)
    if not follow:
        return _print_lines(choice.read(connection, found))
    follower = Follower(connection, found["job_id"], choice.attempt, choice.tail, choice.rank)
    output = follower.one_attempt() if choice.attempt else follower.to_the_end(lambda _: None)
    return _print_lines(choice.matching(output))


def _print_lines(lines: Iterable[bytes], prefix: str = "") -> bool:
    """Prints lines, and returns whether there were any."""
    out, start, any_line = sys.stdout.buffer, prefix.encode(), False
    for line in lines:
        out.write(b"%s%s\n" % (start, line))
        out.flush()
        any_line = True
    return any_line


def _print_group(connection: Connection, members: Mapping[str, object], choice: LineChoice) -> bool:
    """Prints each job's lines under a heading or, if they are matches, each after its job.

    Returns whether there were any.
    """
    total, ran, found = connection.get("/api/v1/jobs", limit=1, **members)["total"], 0, False
    for job in each_job(connection, None, order="oldest", started=True, **members):
        label = printable(f"{job['job_id']} {values_of(job)}")
        if not choice.pattern:
            gap = "\n" if ran else ""
            _print_lines([f"{gap}==> {label} ({shown_status(job)}) <==".encode()])
        try:
            found |= _print_lines(
                choice.read(connection, job), f"{label}: " if choice.pattern else ""
            )
        except NotFound as error:  # one job's missing log is no reason to withhold the others
            say(str(error))
        ran += 1
    if (waiting := total - ran) > 0:
        say(f"left out {plural(waiting, 'job')} that never started")
    elif not ran:
        say("no jobs match")
    return found
