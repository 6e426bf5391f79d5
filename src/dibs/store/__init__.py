"""The database: its tables, migrations and queries."""

from dibs.store.store import Store

__all__ = ["Store"]
