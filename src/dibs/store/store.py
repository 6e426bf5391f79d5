"""The one place that writes to the database."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from dibs.model.changes import Changes
from dibs.model.errors import Standby
from dibs.store.database import Database, database_at
from dibs.store.reader import Reader
from dibs.store.writer import write


class Store:
    """`commit` belongs to the control loop. Any thread may `read`."""

    def __init__(self, database: Database) -> None:
        """The database must have been taken."""
        self.database = database
        with self.read() as reader:
            known = reader.meta().get("installation")
        self.installation: str = known or secrets.token_hex(8)
        if not known:
            self.commit(Changes(meta={"installation": self.installation}))

    @classmethod
    def open(cls, location: str) -> "Store":
        """A path or a PostgreSQL URL, for those who will not wait as a standby."""
        database = database_at(location)
        try:
            if not database.take():
                raise Standby("a server is active on this database; stop it first")
            return cls(database)
        except BaseException:
            database.close()
            raise

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with self.database.reading() as connection:
            yield Reader(connection)

    def commit(self, changes: Changes) -> None:
        """Writes all of the changes durably, or none of them. If it raises, either may be so."""
        with self.database.writing(deletes_secrets=bool(changes.deleted_jobs)) as connection:
            write(connection, changes)
