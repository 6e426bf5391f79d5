"""Copies every table into an empty PostgreSQL database."""

from sqlalchemy import Connection, Table, func, insert, select

from dibs.model.db_url import without_password
from dibs.model.errors import Invalid
from dibs.model.text import listing
from dibs.model.transaction import Changes
from dibs.store import migrate, schema
from dibs.store.postgres.driver import FAILURES, cause_of
from dibs.store.postgres.session import Session
from dibs.store.writer import write

_ROWS_AT_A_TIME = 500


def copy_tables(source: Connection, url: str, changes: Changes) -> dict[str, int]:
    """Copies all tables and then writes `changes`, in one transaction. Returns the row counts."""
    name, session = without_password(url), None
    try:
        session = Session(url)
        if not session.try_lock():
            raise Invalid(f"a dibs server is active on {name}; copy-db needs an empty database")
        if tables := sorted(session.peek_schema()[0]):
            raise Invalid(f"{name} is not empty (it has {listing(tables)}); it was left untouched")
        with session.transaction(patient=True) as target:
            migrate.upgrade(target, None)
            counts = {t.name: _copy(t, source, target) for t in schema.metadata.sorted_tables}
            write(target, changes)
        return counts
    except FAILURES as error:
        raise Invalid(f"cannot copy to {name}: {cause_of(error)}") from None
    finally:
        if session:
            session.close()


def _copy(table: Table, source: Connection, target: Connection) -> int:
    count = 0
    for rows in source.execute(select(table)).mappings().partitions(_ROWS_AT_A_TIME):
        target.execute(insert(table), [dict(row) for row in rows])
        count += len(rows)
    if count and (key := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, key.name)
        target.execute(select(func.setval(sequence, func.max(key))))
    return count
