"""The current tables, of which a new database is made. A test checks that migrations lead here."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

REVISION = "0008"

# SQLite makes a key the row id only if its type is spelled INTEGER.
RowId = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()


def _sparse_index(name: str, *columns: str) -> Index:
    """Returns an index that leaves out the rows in which its last column is NULL."""
    return Index(name, *columns, sqlite_where=text(f"{columns[-1]} IS NOT NULL"))


jobs = Table(
    "jobs",
    metadata,
    Column("number", RowId, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False),
    Column("user_id", Integer, nullable=False),
    Column("user_name", Text, nullable=False),
    Column("name", Text),
    Column("queue", Text, nullable=False),
    Column("spec", Text, nullable=False),
    Column("payload_digest", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("priority_override", Integer),
    Column("max_attempts", Integer, nullable=False),
    Column("held", Boolean, nullable=False),
    Column("waited", Double, nullable=False),
    Column("waiting_since", Double),
    Column("queued_at", Double, nullable=False),
    Column("started_at", Double),
    Column("completed_at", Double),
    Column("error", Text),
    Column("retry_of", Text),
    Column("idempotency_key", Text),
    Column("request_digest", Text),
    Column("team", Text),
    Column("approval_id", BigInteger),
    Column("provider", Text, nullable=False, server_default="local"),
    Column("group_id", Text),
    Column("awaits", Text),
    Column("moved_to", BigInteger),
    Column("group_number", BigInteger),
    Column("array_index", BigInteger),
    Column("public_words", Text, nullable=False, server_default=""),
    Column("private_words", Text, nullable=False, server_default=""),
    # Names in `dependency_lists`, which then holds the spec's `after`, or what `awaits` would.
    Column("after_list", Text),
    Column("awaits_list", Text),
    Index("jobs_by_id", "id", unique=True),
    # With the group in it, a search passes over a sweep of that name without reading its rows.
    Index("jobs_by_name", "name", "number", "group_id"),
    Index("jobs_by_status", "status", "number"),
    Index("jobs_by_payload", "payload_digest"),
    Index("jobs_by_idempotency_key", "user_id", "idempotency_key", unique=True),
    _sparse_index("jobs_by_group", "group_id"),
    _sparse_index("jobs_by_group_number", "group_number"),
    _sparse_index("jobs_by_retried", "retry_of"),
    # With the group in it, a listing passes over a sweep's ends without reading their rows.
    Index(
        "jobs_by_end",
        *("status", "completed_at", "number", "group_id"),
        sqlite_where=text("completed_at IS NOT NULL"),
    ),
)

attempts = Table(
    "attempts",
    metadata,
    Column("job_number", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("handle", Text, nullable=False),
    Column("nodes", Text, nullable=False),
    Column("gpus", Text, nullable=False),
    Column("gpu_uuids", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("started_steady", Double, nullable=False),
    Column("stopping", Text),
    Column("evicted_for", Text),
    Column("ended_at", Double),
    Column("exit_code", Integer),
    Column("signal", Integer),
    Column("outcome", Text),
    Column("detail", Text),
    Column("remote", Text),
    Column("parts", Text),
    Index("attempts_on_gpus", "ended_at", sqlite_where=text("gpus != '[]'")),
)

events = Table(
    "events",
    metadata,
    Column("number", RowId, primary_key=True),
    Column("job_number", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Index("events_by_job", "job_number"),
)

# What is left of each deleted job, so that cleaning up changes no outcome. It holds nothing that a
# user wrote: a name and an idempotency key are only ever compared, so digests suffice.
tombstones = Table(
    "tombstones",
    metadata,
    Column("number", RowId, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False),
    Column("user_id", Integer, nullable=False),
    Column("team", Text),
    Column("name_digest", Text),
    Column("group_id", Text),
    Column("has_group_name", Boolean, nullable=False),
    Column("status", Text, nullable=False),
    Column("cancelled_by_owner", Boolean, nullable=False),
    Column("retry_of", Text),
    Column("queued_at", Double, nullable=False),
    Column("completed_at", Double),
    Column("key_digest", Text),
    Column("request_digest", Text),
    Column("group_number", BigInteger),
    Column("array_index", BigInteger),
    Index("tombstones_by_id", "id", unique=True),
    Index(
        "tombstones_by_name",
        *("name_digest", "number", "group_id"),
        sqlite_where=text("name_digest IS NOT NULL"),
    ),
    _sparse_index("tombstones_by_group", "group_id"),
    _sparse_index("tombstones_by_group_number", "group_number"),
    _sparse_index("tombstones_by_retried", "retry_of"),
    _sparse_index("tombstones_by_end", "status", "completed_at"),
    _sparse_index("tombstones_by_key", "key_digest"),
)

# Environments and config snapshots. Jobs that have the same payload share a row. A job whose
# payload has been erased has an empty digest.
payloads = Table(
    "payloads",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# Dependencies that the jobs of a group share. They go with the group's last job.
dependency_lists = Table(
    "dependency_lists",
    metadata,
    Column("group_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

queues = Table(
    "queues",
    metadata,
    Column("name", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

# Users, teams, tokens, rules, budgets and workers, which are few enough to be held in memory whole;
# and the bulk changes that are under way, with their slices.
records = Table(
    "records",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

approvals = Table(
    "approvals",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("job_id", Text, nullable=False),
    Column("user_id", Integer, nullable=False),
    Column("status", Text, nullable=False),
    Column("body", Text, nullable=False),
    Index("approvals_by_job", "job_id"),
    Index("approvals_by_status", "status", "id"),
)

# The three tables below outlive the jobs that they speak of.
submissions = Table(
    "submissions",
    metadata,
    Column("number", RowId, primary_key=True),
    Column("user_id", Integer, nullable=False),
    Column("at", Double, nullable=False),
    Column("jobs", Integer, nullable=False),
    Index("submissions_by_user", "user_id", "at"),
)

usage = Table(
    "usage",
    metadata,
    Column("number", RowId, primary_key=True),
    Column("job_id", Text, nullable=False),
    Column("user_id", Integer, nullable=False),
    Column("user_name", Text, nullable=False),
    Column("team", Text),
    Column("queue", Text, nullable=False),
    Column("provider", Text, nullable=False),
    Column("gpus", Double, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("usd", Double, nullable=False),
    Column("waited", Double),
    Column("idle_gpu_seconds", Double, nullable=False, server_default=text("0")),
    Index("usage_by_end", "ended_at"),
)

audit = Table(
    "audit",
    metadata,
    Column("number", RowId, primary_key=True),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("detail", Text, nullable=False),
)

# Small JSON values: the settings, and facts about this installation.
meta = Table(
    "meta",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
