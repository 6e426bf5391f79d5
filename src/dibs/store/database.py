"""What the store needs of a kind of database."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any, Protocol

from sqlalchemy import Connection, Executable, Select

from dibs.model.db_url import is_postgres
from dibs.model.errors import Invalid
from dibs.model.transaction import Changes
from dibs.store.sqlite.database import SqliteDatabase


class Writing(Protocol):
    def execute(self, statement: Executable, rows: Sequence[Mapping[str, Any]], /) -> object: ...


class Database(Protocol):
    """Its transactions raise Unavailable, with the cause, if the database fails them."""

    superseded: bool  # another server has taken over since this one did
    progress: int  # of the last commit, so that it can tell if it comes back without that

    def take(self) -> bool:
        """Becomes its one writer and migrates it, unless another server is active."""

    def is_surely_held(self) -> bool:
        """False whenever another server may be about to take over."""

    def watch(self, changed: Callable[[], object]) -> None:
        """`changed` is called, on any thread, when the right to write is lost or regained."""

    def reading(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one snapshot."""

    def look_up(self, statement: Select[Any], parameters: Mapping[str, object]) -> Any:
        """One value or None, as quickly as it can be had. The statement must be a constant."""

    def writing(self, deletes_secrets: bool) -> AbstractContextManager[Writing]:
        """A transaction that is durable once it is left."""

    def require_room(self) -> None:
        """Raises NoRoom if all the room that it has left is needed to end and delete jobs."""

    def make_room(self, changes: Changes) -> bool:
        """Frees some of its disk for changes that met NoRoom. False if it has none for them."""

    def scrub(self) -> bool:
        """Rids its files of deleted rows, as far as it can. False if it must be asked again."""

    def close(self) -> None: ...


def database_at(location: str) -> Database:
    if not is_postgres(location):
        return SqliteDatabase(location)
    check_postgres_url(location)
    from dibs.store.postgres.database import PostgresDatabase

    return PostgresDatabase(location)


def check_postgres_url(url: str) -> None:
    """Loads the driver, which nothing may do before it is known to be wanted."""
    remedy = "install the extra dibs-queue[postgres]"
    if not find_spec("psycopg"):
        raise Invalid(f"PostgreSQL needs psycopg; {remedy}")
    try:
        from dibs.store.postgres.driver import read_url
    except ImportError as error:
        raise Invalid(f"cannot load psycopg: {str(error).splitlines()[0]}; {remedy}") from None
    read_url(url)
