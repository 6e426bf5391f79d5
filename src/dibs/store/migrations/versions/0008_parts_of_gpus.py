"""Usage counts parts of GPUs, and the time for which they idled. Groups have numbers."""

import json

import sqlalchemy as sa
from alembic import op

from dibs.store.rows import spec_from
from dibs.store.search_text import search_columns

revision = "0008"
down_revision = "0007"

_AT_A_TIME = 1000
_MOST_FAILURES_READ = 1000
_META = sa.table("meta", sa.column("key", sa.Text), sa.column("value", sa.Text))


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
    _fill_in_jobs(_number_groups())
    _index_tombstones()
    _add_dependency_lists()
    _list_failures()
    _widen_name_indexes()
    _widen_end_index()
    on_gpus = sa.text("gpus != '[]'")
    op.create_index(
        "attempts_on_gpus", "attempts", ["ended_at"], sqlite_where=on_gpus, postgresql_where=on_gpus
    )


def _widen_end_index() -> None:
    op.drop_index("jobs_by_end", "jobs")
    has_ended = sa.text("completed_at IS NOT NULL")
    op.create_index(
        "jobs_by_end",
        "jobs",
        ["status", "completed_at", "number", "group_id"],
        sqlite_where=has_ended,
        postgresql_where=has_ended,
    )


def _widen_name_indexes() -> None:
    op.drop_index("jobs_by_name", "jobs")
    op.create_index("jobs_by_name", "jobs", ["name", "number", "group_id"])
    op.drop_index("tombstones_by_name", "tombstones")
    is_named = sa.text("name_digest IS NOT NULL")
    op.create_index(
        "tombstones_by_name",
        "tombstones",
        ["name_digest", "number", "group_id"],
        sqlite_where=is_named,
        postgresql_where=is_named,
    )


def _number_groups() -> dict[str, int]:
    """Returns a number for each group. They follow all that jobs have had, and are used up."""
    connection, is_last = op.get_bind(), _META.c.key == "last_job_number"
    groups = sa.text(
        "SELECT group_id, MAX(number) FROM"
        " (SELECT number, group_id FROM jobs UNION ALL SELECT number, group_id FROM tombstones) j"
        " GROUP BY group_id ORDER BY MIN(number)"
    )
    rows = connection.execute(groups).all()  # the jobs without a group are one row too
    noted = connection.scalar(sa.select(_META.c.value).where(is_last))
    last = max([int(noted or 0), *(highest for _, highest in rows)])
    ids = (group for group, _ in rows if group)
    numbers = {group: number for number, group in enumerate(ids, last + 1)}
    if numbers:
        op.execute(_META.delete().where(is_last))
        op.execute(_META.insert().values(key="last_job_number", value=str(last + len(numbers))))
        update = sa.text("UPDATE tombstones SET group_number = :number WHERE group_id = :id")
        connection.execute(update, [{"id": group, "number": n} for group, n in numbers.items()])
    return numbers


def _index_tombstones() -> None:
    """Gives an array's deleted jobs the index of a kept job that they retry, or that retries them.

    Otherwise `123_4` would mean a job whose retry was deleted. No other index was ever stored.
    """
    members = sa.text(
        "SELECT id, retry_of, array_index, number FROM jobs WHERE array_index IS NOT NULL"
        " UNION ALL SELECT id, retry_of, NULL, number FROM tombstones WHERE group_id IS NOT NULL"
        " ORDER BY number"
    )
    connection, first_of, indices, deleted = op.get_bind(), dict[str, str](), {}, []
    for job_id, retry_of, index, _ in connection.execute(members):
        first = first_of[job_id] = first_of.get(retry_of, retry_of) or job_id
        if index is None:
            deleted.append((job_id, first))
        else:
            indices[first] = index
    if known := [{"id": job, "at": indices[first]} for job, first in deleted if first in indices]:
        connection.execute(sa.text("UPDATE tombstones SET array_index = :at WHERE id = :id"), known)


def _list_failures() -> None:
    """Lists the latest failed jobs for the server, which knows where their logs are."""
    latest = "SELECT id FROM jobs WHERE status = 'failed' ORDER BY number DESC LIMIT :most"
    if ids := op.get_bind().scalars(sa.text(latest), {"most": _MOST_FAILURES_READ}).all():
        op.execute(_META.insert().values(key="unread_failures", value=json.dumps(ids)))


def _add_dependency_lists() -> None:
    for name in ("after_list", "awaits_list"):
        op.add_column("jobs", sa.Column(name, sa.Text))
    op.create_table(
        "dependency_lists",
        sa.Column("group_id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )


def _fill_in_jobs(group_numbers: dict[str, int]) -> None:
    """Adds the text by which jobs are searched, and gives stored jobs that and their numbers."""
    names = "public_words", "private_words"
    for name in names:
        op.add_column("jobs", sa.Column(name, sa.Text, nullable=False, server_default=""))
    number = sa.column("number", sa.BigInteger)
    texts = (sa.column(name, sa.Text) for name in ("spec", "status", "error", "group_id", *names))
    numbers = (sa.column(name, sa.BigInteger) for name in ("group_number", "array_index"))
    jobs = sa.table("jobs", number, *texts, *numbers)
    failure = sa.case((jobs.c.status == "failed", jobs.c.error))
    specs = (
        sa.select(number, jobs.c.spec, failure, jobs.c.group_id).order_by(number).limit(_AT_A_TIME)
    )
    update = jobs.update().where(number == sa.bindparam("job"))
    connection, last = op.get_bind(), 0
    while rows := connection.execute(specs.where(number > last)).all():
        filled = []
        for job, stored, why, group in rows:
            spec = spec_from(stored)
            index = spec.point.array_index if group and spec.point else None
            place = {"group_number": group_numbers.get(group), "array_index": index}
            filled.append({"job": job, **place, **search_columns(spec, why)})
        connection.execute(update, filled)
        last = rows[-1].number
