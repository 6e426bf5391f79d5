"""The server's side of its workers: `hub` knows them all, and a `link` is one connection."""
