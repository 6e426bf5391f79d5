"""Makes PostgreSQL hold and order what SQLite does, for every table and migration alike."""

import re
from collections.abc import Callable
from typing import Any

from sqlalchemy import Column, Dialect, Engine, Integer, String, create_engine
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.base import PGTypeCompiler
from sqlalchemy.dialects.postgresql.psycopg import PGCompiler_psycopg, PGDialect_psycopg

from dibs.store import schema

# PostgreSQL's text cannot hold NUL. This spelling keeps order and prefixes, and leaves JSON alone.
_ESCAPES = {"\0": "\1\1", "\1": "\1\2"}
_ESCAPING = str.maketrans(_ESCAPES)
_MEANINGS = {escape: char for char, escape in _ESCAPES.items()}


def _escape(text: str | None) -> str | None:
    return text.translate(_ESCAPING) if text and ("\0" in text or "\1" in text) else text


def _unescape(text: str | None) -> str | None:
    if text and "\1" in text:
        return re.sub("\1[\1\2]", lambda escape: _MEANINGS[escape[0]], text)
    return text


class _AnyText(String):
    render_bind_cast = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any]:
        return _escape

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        return _unescape


class _Types(PGTypeCompiler):
    def visit_integer(self, type_: Any, **kw: Any) -> str:
        return "BIGINT"  # every integer of SQLite's has 64 bits

    def visit_text(self, type_: Any, **kw: Any) -> str:
        # SQLite compares bytes, whatever the locale.
        return 'TEXT COLLATE "C"' if isinstance(kw.get("type_expression"), Column) else "TEXT"


class _Statements(PGCompiler_psycopg):
    def render_bind_cast(self, type_: Any, dbapi_type: Any, sqltext: str) -> str:
        # psycopg sends an integer in a type that holds it, however large it is.
        if isinstance(dbapi_type, Integer):
            return sqltext
        return str(super().render_bind_cast(type_, dbapi_type, sqltext))  # type: ignore[no-untyped-call]


class LikeSqlite(PGDialect_psycopg):
    supports_statement_cache = True
    statement_compiler = _Statements
    type_compiler_cls = _Types
    colspecs = {**PGDialect_psycopg.colspecs, String: _AnyText}  # noqa: RUF012


registry.register("postgresql.dibs", __name__, LikeSqlite.__name__)

# The schema states its partial indexes for SQLite alone, since naming PostgreSQL there would load
# its dialect, of about 3 MiB, in every server.
for _table in schema.metadata.tables.values():
    for _index in _table.indexes:
        _index.dialect_options["postgresql"]["where"] = _index.dialect_options["sqlite"]["where"]


def engine_over(connect: Callable[[], object], **options: Any) -> Engine:
    """Returns an engine that uses `connect`. It never has the URL, so it cannot show a password."""
    return create_engine(
        "postgresql+dibs://",
        creator=connect,
        hide_parameters=True,
        use_native_hstore=False,
        **options,
    )
