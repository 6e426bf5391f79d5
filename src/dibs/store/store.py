"""The one place that writes to the database."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy.exc import DBAPIError

from dibs.model.changes import Changes
from dibs.model.errors import Unavailable
from dibs.store.migrate import open_migrated
from dibs.store.reader import Reader
from dibs.store.sqlite import scrub_log
from dibs.store.writer import write


class Store:
    """`commit` belongs to the control loop. Any thread may `read`."""

    def __init__(self, path: str) -> None:
        self._engine = open_migrated(path)
        with self.read() as reader:
            known = reader.meta().get("installation")
        self.installation: str = known or secrets.token_hex(8)
        if not known:
            self.commit(Changes(meta={"installation": self.installation}))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with _reporting("read"), self._engine.connect() as connection:
            yield Reader(connection)

    def commit(self, changes: Changes) -> None:
        """Writes all of the changes durably, or none of them."""
        with _reporting("write to"), self._engine.connect() as connection:
            with connection.begin():
                write(connection, changes)
            if changes.deleted_jobs:
                # The deletion stands even if this fails.
                with suppress(sqlite3.Error):
                    scrub_log(connection)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise Unavailable(f"cannot {action} the database: {error.orig}") from None
