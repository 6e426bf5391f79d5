"""SQLite, the default database."""
