"""Upkeep of a server's data: before it opens the database, once it has, and while it runs."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from sqlalchemy import inspect

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.erasure import Eraser
from dibs.home import Home, former_shared_snapshots_of, shared_snapshots_of
from dibs.model.db_url import is_postgres
from dibs.model.errors import Invalid, Unavailable
from dibs.server import locations
from dibs.server.options import ServerOptions, configured_in
from dibs.server.storage import clearing
from dibs.server.storage.file_moves import FileMoves, move_content
from dibs.server.storage.home_binding import hold_untraceable_successors
from dibs.server.storage.restores import RestoreCheck
from dibs.store import Store
from dibs.store.database import Database
from dibs.store.sqlite.mirror import MirroredDatabase, recover_from_mirror

log = logging.getLogger(__name__)

_LOOK_SECONDS, _RETRY_SECONDS, _HOUR = 0.5, 60.0, 3600.0


class Storage:
    def __init__(self, home: Home, options: ServerOptions) -> None:
        """Readies the database's file. The server must hold its locks."""
        self._home, self._database, self._log_dir = home, options.database, options.log_dir
        self._mirror = home.mirror_of(options.database)
        self._notices: list[str] = []
        with _reporting(f"open the database {options.database}"):
            if home.may_be_cleared:
                clearing.lock_lasting_folder(home)
                clearing.move_kept_files(home)
            is_gone = self._mirror and not locations.has_content(options.database)
            if self._mirror and is_gone and locations.has_content(self._mirror):
                recover_from_mirror(self._mirror, options.database)
                self._notices.append(f"{home.path} was cleared; its jobs are back from the mirror")
            self._restores = RestoreCheck(home, options.database)

    def wrap(self, database: Database) -> Database:
        """Returns the database to take, with its mirror if it has one. Refuses an emptied one."""
        if is_postgres(self._database) and locations.was_used(self._home, self._database):
            # A database that cannot be reached is for `take` to report.
            with suppress(Unavailable), database.reading() as connection:
                if not inspect(connection).get_table_names():
                    raise locations.gone_missing(self._database)
        if self._mirror:
            return MirroredDatabase(database, self._database, self._mirror)
        return database

    def remember(self) -> list[str]:
        """Has the home's next server use the same database and logs. Returns notices."""
        used = {"db": self._database, "log_dir": self._log_dir}
        return locations.remember(self._home, used, configured_in(self._home))

    def prepare(self, store: Store) -> list[str]:
        """Recovers records, holds restored jobs and begins moving files. Returns notices."""
        home, notices = self._home, [*self._notices, *self.remember()]
        with _reporting("take up the jobs' files"):
            if home.may_be_cleared:
                notices += clearing.recover_records(home, store)
            notices += self._restores.hold_if_restored(store)
            notices += hold_untraceable_successors(store, home)
            folders = self._former_folders(store.installation)
            for old in (old for old, new in folders.items() if new == self._log_dir):
                move_content(old, self._log_dir, store.installation)
            self._moves = FileMoves(store, folders)
            return notices + self._moves.begin()

    async def maintain(self, loop: ControlLoop, start_afresh: Callable[[], NoReturn]) -> None:
        """Moves files, erases what has expired and watches the mirror, while the server runs."""
        home, store = self._home, loop.store
        # The copies that an upgrade made before a move to PostgreSQL expire too.
        file = home.database if is_postgres(self._database) else self._database
        eraser = Eraser(loop, file, [home.snapshots, shared_snapshots_of(store.installation)])

        async def move_files() -> float | None:
            if await asyncio.to_thread(self._moves.move_idle_files):
                return _LOOK_SECONDS
            await eraser.sweep_snapshots()
            return None

        async def expire() -> float:
            await eraser.expire()
            if results := home.results_of(store.installation):
                await asyncio.to_thread(clearing.remove_spent_results, results, store)
            return _HOUR

        async def watch_mirror() -> float | None:
            if not isinstance(database := store.database, MirroredDatabase):
                return None
            if database.is_cleared:
                log.warning("%s was cleared; the server starts again", home.path)
                start_afresh()
            database.catch_up()
            return _LOOK_SECONDS

        await asyncio.gather(*map(_repeat, (move_files, expire, watch_mirror)))

    def _former_folders(self, installation: str) -> dict[str, str]:
        home = self._home
        logs = (os.path.join(home.path, "logs"), home.logs, *locations.log_dirs_used(home))
        folders = dict.fromkeys(logs, self._log_dir)
        folders[os.path.join(home.path, "snapshots")] = home.snapshots
        shared = former_shared_snapshots_of(installation)
        # Anyone could have made a folder of that name.
        if os.path.lexists(shared) and os.lstat(shared).st_uid == os.geteuid():
            folders[shared] = shared_snapshots_of(installation)
        return folders


async def _repeat(step: Callable[[], Awaitable[float | None]]) -> None:
    """Repeats a step, which returns the seconds until it is due again, or None once it is done."""
    while True:
        try:
            seconds = await step()
        except (OSError, Unavailable) as error:
            log.warning("cannot tidy the server's files, and will try again: %s", error)
            seconds = _RETRY_SECONDS
        if seconds is None:
            return
        await asyncio.sleep(seconds)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise Invalid(f"cannot {action}: {error}") from None
