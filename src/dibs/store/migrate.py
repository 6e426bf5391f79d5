"""Brings a database up to this release's schema, or refuses it untouched."""

import os
from collections.abc import Set
from typing import TYPE_CHECKING

from sqlalchemy import Column, Connection, MetaData, PrimaryKeyConstraint, String, Table, insert

from dibs import __version__
from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.store import schema

# Alembic is slow to import, and most starts do not need it.
if TYPE_CHECKING:
    from alembic.config import Config

MIGRATIONS = os.path.join(os.path.dirname(__file__), "migrations")

# Other programs use Alembic too, so a revision alone does not make a database ours.
_IN_EVERY_RELEASE = {"jobs", "attempts", "meta"}
_NEVER_RELEASED = {"0001", "0002", "0003", "0004", "0005"}

# The table in which Alembic keeps the revision, as Alembic would make it.
_VERSION = Table(
    "alembic_version",
    MetaData(),
    Column("version_num", String(32)),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def is_current(name: str, tables: Set[str], revision: str | None) -> bool:
    """Returns whether a database has this release's schema; False if it is empty or upgradable.

    Raises Invalid for any other database.
    """
    if not tables:
        return False
    if revision is None or not tables >= _IN_EVERY_RELEASE:
        raise Invalid(f"{name} is not a dibs database; it was left untouched")
    if revision == schema.REVISION:
        return True
    if revision in _NEVER_RELEASED:
        raise Invalid(
            f"{name} was written before the first release of dibs (schema {revision}), and cannot "
            "be upgraded; it was left untouched: move it away, or name a new one with --db"
        )
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory.from_config(_config()).walk_revisions()
    if revision not in {script.revision for script in scripts}:
        raise Invalid(
            f"{name} was written by a newer release of dibs (schema {quote(revision)}; dibs "
            f"{__version__} knows up to {schema.REVISION}); it was left untouched: upgrade dibs"
        )
    return False


def upgrade(connection: Connection, revision: str | None) -> None:
    """Migrates a database in the caller's transaction, or creates its tables if it has none."""
    if revision is None:
        schema.metadata.create_all(connection, checkfirst=False)
        _VERSION.create(connection)
        connection.execute(insert(_VERSION).values(version_num=schema.REVISION))
        return
    from alembic import command

    config = _config()
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


def _config() -> "Config":
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", MIGRATIONS.replace("%", "%%"))
    return config
