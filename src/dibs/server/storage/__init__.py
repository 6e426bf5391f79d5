"""A server's care of its home and database: binding, copying, moving and restoring."""
