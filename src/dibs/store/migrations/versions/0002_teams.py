"""Users, approvals, cloud attempts, usage and the audit trail."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# An attempt's GPUs are a JSON list of numbers, so its commas count them.
_PAST_USAGE = """
INSERT INTO usage
    (job_id, user_id, user_name, queue, provider, gpus, started_at, ended_at, usd, waited)
SELECT j.id, j.user_id, j.user_name, j.queue, 'local',
    CASE WHEN a.gpus = '[]' THEN 0 ELSE length(a.gpus) - length(replace(a.gpus, ',', '')) + 1 END,
    a.started_at, a.ended_at, 0, CASE WHEN a.number = 1 THEN a.started_at - j.queued_at END
FROM attempts a JOIN jobs j ON j.number = a.job_number
WHERE a.ended_at IS NOT NULL
"""


def upgrade() -> None:
    row_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.add_column("jobs", sa.Column("team", sa.Text))
    op.add_column("jobs", sa.Column("approval_id", sa.BigInteger))
    op.add_column("jobs", sa.Column("provider", sa.Text, nullable=False, server_default="local"))
    op.add_column("attempts", sa.Column("remote", sa.Text))
    op.create_table(
        "records",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "approvals",
        sa.Column("id", row_id, primary_key=True, autoincrement=False),
        sa.Column("job_id", sa.Text, nullable=False),
        sa.Column("user_id", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("approvals_by_job", "approvals", ["job_id"])
    op.create_index("approvals_by_status", "approvals", ["status", "id"])
    op.create_table(
        "submissions",
        sa.Column("number", row_id, primary_key=True),
        sa.Column("user_id", sa.Integer, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("jobs", sa.Integer, nullable=False),
    )
    op.create_index("submissions_by_user", "submissions", ["user_id", "at"])
    op.create_table(
        "usage",
        sa.Column("number", row_id, primary_key=True),
        sa.Column("job_id", sa.Text, nullable=False),
        sa.Column("user_id", sa.Integer, nullable=False),
        sa.Column("user_name", sa.Text, nullable=False),
        sa.Column("team", sa.Text),
        sa.Column("queue", sa.Text, nullable=False),
        sa.Column("provider", sa.Text, nullable=False),
        sa.Column("gpus", sa.Integer, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
        sa.Column("usd", sa.Double, nullable=False),
        sa.Column("waited", sa.Double),
    )
    op.create_index("usage_by_end", "usage", ["ended_at"])
    op.execute(_PAST_USAGE)
    op.create_table(
        "audit",
        sa.Column("number", row_id, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("target", sa.Text, nullable=False),
        sa.Column("detail", sa.Text, nullable=False),
    )
