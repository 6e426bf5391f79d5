"""Sweeps, dependencies and reordering."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("group_id", sa.Text))
    op.add_column("jobs", sa.Column("awaits", sa.Text))
    op.add_column("jobs", sa.Column("moved_to", sa.BigInteger))
    for name, column in (("jobs_by_group", "group_id"), ("jobs_by_retried", "retry_of")):
        stated = sa.text(f"{column} IS NOT NULL")
        op.create_index(name, "jobs", [column], sqlite_where=stated, postgresql_where=stated)
