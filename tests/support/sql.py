"""Reaching into a database of either kind, behind the back of dibs."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from dibs.model.db_url import is_postgres

LOCK_HOLDER = (
    "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


def connect(location):
    if is_postgres(str(location)):
        return psycopg.connect(location, autocommit=True)
    return closing(sqlite3.connect(location, isolation_level=None))


def sql(location, statement):
    with connect(location) as database:
        cursor = database.execute(statement)
        return cursor.fetchall() if cursor.description else None


def end_lock_session(url):
    """Returns once it is gone."""
    assert sql(url, f"SELECT pg_terminate_backend(({LOCK_HOLDER}), 30000)") == [(True,)]


@contextmanager
def locked(location):
    """It can be read, and not written."""
    with connect(location) as database:
        in_postgres = "BEGIN; LOCK TABLE jobs IN EXCLUSIVE MODE"
        database.execute(in_postgres if is_postgres(location) else "BEGIN IMMEDIATE")
        yield
