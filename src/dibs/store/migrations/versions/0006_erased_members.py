"""What a group knows of its deleted jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    row_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "erased_members",
        sa.Column("number", row_id, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("group_id", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("retry_of", sa.Text),
    )
    op.create_index("erased_members_by_group", "erased_members", ["group_id"])
    op.create_index("erased_members_by_retried", "erased_members", ["retry_of"])
