"""The schema of the first release, which is the oldest that dibs upgrades."""

revision = "0006"
down_revision = None


def upgrade() -> None:
    raise NotImplementedError("a new database is made from dibs.store.schema, not by migrations")
