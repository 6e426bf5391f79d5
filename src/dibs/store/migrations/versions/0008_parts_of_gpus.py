"""Usage counts parts of GPUs, and the time for which they idled. Groups have numbers."""

import sqlalchemy as sa
from alembic import op

from dibs.store.rows import spec_from
from dibs.store.search_text import search_columns

revision = "0008"
down_revision = "0007"

_AT_A_TIME = 1000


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
        op.create_index(
            f"{table}_by_group_number",
            table,
            ["group_number"],
            sqlite_where=is_set,
            postgresql_where=is_set,
        )
    _add_search_words()
    _add_dependency_lists()


def _add_dependency_lists() -> None:
    for name in ("after_list", "awaits_list"):
        op.add_column("jobs", sa.Column(name, sa.Text))
    op.create_table(
        "dependency_lists",
        sa.Column("group_id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )


def _add_search_words() -> None:
    """Adds the text by which jobs are searched, and fills it in for those that are stored."""
    names = "public_words", "private_words"
    for name in names:
        op.add_column("jobs", sa.Column(name, sa.Text, nullable=False, server_default=""))
    number = sa.column("number", sa.BigInteger)
    texts = (sa.column(name, sa.Text) for name in ("spec", "status", "error", *names))
    jobs = sa.table("jobs", number, *texts)
    failure = sa.case((jobs.c.status == "failed", jobs.c.error))
    specs = sa.select(number, jobs.c.spec, failure).order_by(number).limit(_AT_A_TIME)
    update = jobs.update().where(number == sa.bindparam("job"))
    connection, last = op.get_bind(), 0
    while rows := connection.execute(specs.where(number > last)).all():
        words = [{"job": job, **search_columns(spec_from(spec), why)} for job, spec, why in rows]
        connection.execute(update, words)
        last = rows[-1].number
