"""What the store needs of a kind of database."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sqlalchemy import Connection, Executable, Select

from dibs.model.transaction import Changes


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

    def writing(self) -> AbstractContextManager[Writing]:
        """A transaction that is durable once it is left."""

    def require_room(self) -> None:
        """Raises NoRoom if all the room that it has left is needed to end and delete jobs."""

    def make_room(self, changes: Changes) -> bool:
        """Frees some of its disk for changes that met NoRoom. False if it has none for them."""

    def scrub(self) -> bool:
        """Rids its files of deleted rows, as far as it can. False if it must be asked again."""

    def close(self) -> None: ...
