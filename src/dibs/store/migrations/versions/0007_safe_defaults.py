"""Deleted jobs leave tombstones, completed ones lose their environments, and the job cap stays."""

import json
import time

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    _add_tombstones()
    _erase_environments()
    _keep_job_cap()


def _add_tombstones() -> None:
    """Every deleted job leaves a tombstone, as only the jobs of a group did."""
    row_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "tombstones",
        sa.Column("number", row_id, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("user_id", sa.Integer, nullable=False),
        sa.Column("team", sa.Text),
        sa.Column("name_digest", sa.Text),
        sa.Column("group_id", sa.Text),
        sa.Column("has_group_name", sa.Boolean, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("cancelled_by_owner", sa.Boolean, nullable=False),
        sa.Column("retry_of", sa.Text),
        sa.Column("queued_at", sa.Double, nullable=False),
        sa.Column("completed_at", sa.Double),
        sa.Column("key_digest", sa.Text),
        sa.Column("request_digest", sa.Text),
    )
    op.create_index("tombstones_by_id", "tombstones", ["id"], unique=True)
    for name, columns in {
        "name": ["name_digest"],
        "group": ["group_id"],
        "retried": ["retry_of"],
        "end": ["status", "completed_at"],
        "key": ["key_digest"],
    }.items():
        stated = sa.text(f"{columns[-1]} IS NOT NULL")
        op.create_index(
            f"tombstones_by_{name}",
            "tombstones",
            columns,
            sqlite_where=stated,
            postgresql_where=stated,
        )
    # An erased member's group still has a job, which tells whose it was.
    op.execute(
        "INSERT INTO tombstones (number, id, user_id, team, group_id, has_group_name, status,"
        " cancelled_by_owner, retry_of, queued_at)"
        " SELECT e.number, e.id, j.user_id, j.team, e.group_id, FALSE, e.status, FALSE,"
        " e.retry_of, j.queued_at"
        " FROM erased_members e"
        " JOIN (SELECT group_id, MIN(number) AS number FROM jobs WHERE group_id IS NOT NULL"
        " GROUP BY group_id) g ON g.group_id = e.group_id"
        " JOIN jobs j ON j.number = g.number"
    )
    op.drop_table("erased_members")


def _erase_environments() -> None:
    """Completed jobs lose their environments, and the digests that could confirm a guess at one."""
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


def _keep_job_cap() -> None:
    """An existing database keeps a `local_job_max_concurrent` of 1 that counts every GPU job.

    It is stored apart from the settings, which would beat a value in config.toml or a variable.
    """
    meta = sa.table("meta", sa.column("key", sa.Text), sa.column("value", sa.Text))
    kept = json.dumps({"local_job_max_concurrent": 1})
    # A database that no server has opened has no installation, and nothing to keep.
    row = sa.select(sa.literal("kept_defaults"), sa.literal(kept))
    op.execute(meta.insert().from_select(["key", "value"], row.where(meta.c.key == "installation")))
