"""Usage counts parts of GPUs, and the time for which they idled. Groups have numbers."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    with op.batch_alter_table("usage") as usage:
        usage.alter_column("gpus", type_=sa.Double, existing_nullable=False)
        usage.add_column(
            sa.Column("idle_gpu_seconds", sa.Double, nullable=False, server_default=sa.text("0"))
        )
    for table in ("jobs", "tombstones"):
        op.add_column(table, sa.Column("group_number", sa.BigInteger))
        op.add_column(table, sa.Column("array_index", sa.BigInteger))
        is_set = sa.text("group_number IS NOT NULL")
        op.create_index(f"{table}_by_group_number", table, ["group_number"], sqlite_where=is_set)
