"""Copies of a SQLite installation: a backup, and the move to PostgreSQL."""

import os
import sqlite3
from contextlib import closing
from typing import Any

from dibs.home import Home
from dibs.model.db_url import is_postgres, without_password
from dibs.model.errors import Invalid
from dibs.model.transaction import Changes
from dibs.server import locations
from dibs.server.locks import ServerLock
from dibs.server.options import configured_in
from dibs.server.storage.home_binding import claim_file, place_of
from dibs.server.storage.restores import RestoreCheck
from dibs.store import Store
from dibs.store.sqlite.files import copy_database
from dibs.store.sqlite.mirror import MirroredDatabase
from dibs.store.store import check_postgres_url, database_at

_SIDE_FILES = ("", "-wal", "-shm", "-journal", ".lock")


def back_up(database: str, file: str, overwrite: bool) -> dict[str, Any]:
    if is_postgres(database):
        raise Invalid(
            "the database is PostgreSQL, which has its own tool: "
            f"pg_dump --format=custom --file=FILE '{without_password(database)}'"
        )
    _require(database)
    file = os.path.abspath(file)
    if os.path.realpath(file) in (database + suffix for suffix in _SIDE_FILES):
        raise Invalid(f"{file} belongs to the live database; choose another name")
    if os.path.exists(f"{file}-wal"):
        raise Invalid(f"{file} has a write-ahead log, so it may be in use; choose another name")
    try:
        copy_database(database, file, overwrite)
    except FileExistsError:
        raise Invalid(f"{file} exists; --force replaces it") from None
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Invalid(f"cannot back up {database} to {file}: {cause}") from None
    return {"database": database, "file": file, "bytes": os.path.getsize(file)}


def move_to_postgres(home: Home, database: str, url: str) -> dict[str, Any]:
    if not is_postgres(url):
        raise Invalid("copy-db needs a URL like postgresql://USER@HOST/NAME")
    check_postgres_url(url)
    from dibs.store.postgres.copy import copy_tables

    _require(database)
    os.umask(0o077)
    home.create()
    # Held until this process ends, so that no server starts half-way.
    ServerLock(home.server_lock, home.path)
    ServerLock(f"{database}.lock", database)
    restores = RestoreCheck(home, database)
    file = database_at(database)
    if mirror := home.mirror_of(database):  # a stale mirror would keep the secrets and the jobs
        file = MirroredDatabase(file, database, mirror)
    with closing(file):
        store = Store(file)
        claim_file(store, home)
        restores.hold_if_restored(store)
        with store.database.reading() as source:
            on_top = Changes(meta={"place": place_of(home), "moved_to": None})
            rows = copy_tables(source, url, on_top)
        store.commit(Changes(meta={"moved_to": without_password(url)}))
        locations.remember(home, {"db": url}, configured_in(home))
        # No server starts on the file again, so nothing else would erase its environments.
        store.erase_payloads()
    return {"source": database, "target": without_password(url), "rows": rows}


def refuse_if_moved(store: Store, database: str) -> None:
    """Refuses a file that has moved to PostgreSQL, whose jobs would otherwise run again."""
    with store.read() as reader:
        if target := reader.meta().get("moved_to"):
            raise Invalid(
                f"{database} has moved to {target}; start the server with that as its --db"
            )


def _require(database: str) -> None:
    if not os.path.isfile(database):
        raise Invalid(f"there is no database at {database}; --db names another")
