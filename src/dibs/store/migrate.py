"""Brings a database up to this release's schema, or refuses it untouched."""

import logging
import os
import sqlite3

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from dibs import __version__
from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.store import schema
from dibs.store.sqlite import copy_database, open_engine, peek_revision

log = logging.getLogger(__name__)

MIGRATIONS = os.path.join(os.path.dirname(__file__), "migrations")


def open_migrated(path: str) -> Engine:
    try:
        has_tables, revision = peek_revision(path)
        if revision == schema.REVISION:
            return open_engine(path)
        if has_tables and revision is None:
            raise Invalid(f"{path} is not a dibs database; it was left untouched")
        return _upgrade(path, revision)
    except (DBAPIError, OSError, sqlite3.Error) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise Invalid(f"cannot open the database {path}: {cause}") from None


def _upgrade(path: str, revision: str | None) -> Engine:
    # Alembic is slow to import, and most starts do not need it.
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", MIGRATIONS.replace("%", "%%"))
    if revision is not None:
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        if revision not in known:
            raise Invalid(
                f"{path} was written by a newer release of dibs (schema {quote(revision)}; dibs "
                f"{__version__} knows up to {schema.REVISION}); it was left untouched: upgrade dibs"
            )
        backup = f"{path}.before-{schema.REVISION}"
        copy_database(path, backup)
        log.warning("upgrading the database; a copy of the old one is at %s", backup)
    engine = open_engine(path)
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return engine
