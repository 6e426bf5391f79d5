"""The server's side of its workers: their connections, and the logs that they send."""
