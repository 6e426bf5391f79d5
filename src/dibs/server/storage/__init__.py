"""Upkeep of a server's home and database: binding, copying, moving and restoring."""
