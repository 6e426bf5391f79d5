"""The protocol that SQLite and PostgreSQL implement for the store."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sqlalchemy import Connection, Executable, Select

from dibs.model.transaction import Changes


class Writing(Protocol):
    def execute(self, statement: Executable, rows: Sequence[Mapping[str, Any]], /) -> object: ...


class Database(Protocol):
    """A connection to one database. A transaction that fails raises Unavailable, with the cause.

    By default no other server can take it over, and dibs does not manage its disk.
    """

    superseded: bool = False  # another server has taken over since this one did
    progress: int = 0  # the last commit's counter, by which a reconnect detects lost commits

    def take(self) -> bool:
        """Becomes the database's one writer and migrates it. False if another server is active."""
        return True

    def is_surely_held(self) -> bool:
        """Returns whether the right to write is safe; False if another server may take over."""
        return True

    def watch(self, changed: Callable[[], object]) -> None:
        """Has `changed` called, on any thread, when the right to write is lost or regained."""
        return

    def reading(self) -> AbstractContextManager[Connection]:
        """Opens a transaction that sees one snapshot."""

    def look_up(self, statement: Select[Any], parameters: Mapping[str, object]) -> Any:
        """Returns one value or None, by the quickest path. The statement must be a constant."""

    def writing(self) -> AbstractContextManager[Writing]:
        """Opens a transaction that is durable once the block is left."""

    def require_room(self) -> None:
        """Raises NoRoom if all the disk space that is left is needed to end and delete jobs."""
        return

    def make_room(self, changes: Changes) -> bool:
        """Frees disk space for changes that met NoRoom. False if none is left for them."""
        return False

    def scrub(self) -> bool:
        """Rids the database's files of deleted rows. False if the caller must try again later."""
        return True

    def close(self) -> None: ...
