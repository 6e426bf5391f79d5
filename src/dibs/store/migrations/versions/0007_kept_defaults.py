"""An existing database keeps a `local_job_max_concurrent` of 1 that counts every job with GPUs.

It is stored apart from the settings, which would beat a value in config.toml or in a variable.
"""

import json

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    meta = sa.table("meta", sa.column("key", sa.Text), sa.column("value", sa.Text))
    kept = json.dumps({"local_job_max_concurrent": 1})
    # A database that no server has opened has no installation, and nothing to keep.
    row = sa.select(sa.literal("kept_defaults"), sa.literal(kept))
    op.execute(meta.insert().from_select(["key", "value"], row.where(meta.c.key == "installation")))
