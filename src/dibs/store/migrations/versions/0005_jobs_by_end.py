"""Finding what ended lately without reading every job."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    ended = sa.text("completed_at IS NOT NULL")
    columns = ["status", "completed_at"]
    op.create_index("jobs_by_end", "jobs", columns, sqlite_where=ended, postgresql_where=ended)
