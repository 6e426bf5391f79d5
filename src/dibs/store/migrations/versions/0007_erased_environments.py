"""Completed jobs lose their environments, and the digests that could confirm a guess at one."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("UPDATE jobs SET payload_digest = '' WHERE status = 'completed'")
    op.execute(
        "DELETE FROM payloads"
        " WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE payload_digest = payloads.digest)"
    )
    # The 32 digits are followed by the number of jobs that the request made.
    op.execute(
        "UPDATE jobs"
        " SET request_digest = substr(request_digest, 1, 4) || substr(request_digest, 33)"
        " WHERE request_digest IS NOT NULL"
    )
    # Jobs that failed long ago can still be retried for the full period after the upgrade.
    note_the_time = sa.text(
        "INSERT INTO meta SELECT 'environments_kept_since', :now WHERE EXISTS (SELECT 1 FROM jobs)"
    )
    op.execute(note_the_time.bindparams(now=str(time.time())))
