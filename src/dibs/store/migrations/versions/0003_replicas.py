"""The replicas of an attempt. An older attempt has none stored, and is read as having one."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("parts", sa.Text))
