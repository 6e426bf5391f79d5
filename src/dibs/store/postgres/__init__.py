"""PostgreSQL. Only this package imports psycopg, and only once a URL has asked for it."""
