"""Finding out who a caller is."""
