"""Follows an interactive job to its end, at its terminal or while it takes piped input."""

from typing import TextIO

from dibs.cli.jobs.interactive.piped_input import feeding
from dibs.cli.jobs.interactive.session import attend
from dibs.cli.jobs.logs_wait import Narrator, copy_out
from dibs.client.connection import Connection
from dibs.client.jobs import Follower


def take_part(
    connection: Connection,
    job_id: str,
    has_terminal: bool,
    follower: Follower,
    out: TextIO,
    is_own: bool = True,
) -> None:
    """Returns when the job has ended, and exits on a detach. It `is_own` if it was just made."""
    if not has_terminal:
        with feeding(connection, job_id, is_own):
            copy_out(follower.to_the_end(Narrator()), out)
    else:
        attend(connection, job_id, out, from_start=is_own)
