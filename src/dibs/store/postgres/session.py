"""The one session that may hold the advisory lock, and through which every write goes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, StaticPool, func, inspect, select, text

from dibs.store.postgres.dialect import engine_over
from dibs.store.postgres.driver import FAILURES, connect

# An advisory lock belongs to one database, so installations in others do not meet.
LOCK_KEY = int.from_bytes(b"dibs")

_SETTINGS = {
    # PostgreSQL ends the session, and so frees the lock, 5 s after the holder's host vanishes,
    "tcp_keepalives_idle": "2",
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "5000",
    # and somewhat later if the holder is frozen, or a proxy hides that it is gone.
    "idle_session_timeout": "10s",
    "idle_in_transaction_session_timeout": "30s",
    # The control loop waits with a write that waits for another program's lock.
    "lock_timeout": "1s",
}
_BE_DURABLE = text(
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)


class Session:
    def __init__(self, url: str) -> None:
        self._driver = driver = connect(url, _SETTINGS)
        # SQLAlchemy replaces a connection that broke. This gives it only the broken one again,
        # so nothing can be written by a session that does not hold the lock.
        self._engine = engine_over(lambda: driver, poolclass=StaticPool, pool_reset_on_return=None)
        try:
            with self.transaction() as connection:
                connection.execute(_BE_DURABLE)
        except BaseException:
            self.close()
            raise

    @property
    def broken(self) -> bool:
        """Whether the session is closed, or stuck in a batch. Valid only between transactions."""
        return self._driver.closed or self._driver.info.transaction_status != TransactionStatus.IDLE

    @contextmanager
    def transaction(self, patient: bool = False) -> Iterator[Connection]:
        self._driver.be_patient(patient)
        with self._engine.begin() as connection:
            yield connection

    def try_lock(self) -> bool:
        with self.transaction() as connection:
            return bool(connection.scalar(select(func.pg_try_advisory_lock(LOCK_KEY))))

    def ping(self) -> None:
        with self.transaction() as connection:
            connection.execute(select(1))

    def peek_schema(self) -> tuple[set[str], str | None]:
        """Returns the database's tables and schema revision."""
        with self.transaction() as connection:
            tables = set(inspect(connection).get_table_names())
            if "alembic_version" not in tables:
                return tables, None
            return tables, connection.scalar(text("SELECT version_num FROM alembic_version"))

    def close(self) -> None:
        with suppress(*FAILURES):
            self._driver.close()
