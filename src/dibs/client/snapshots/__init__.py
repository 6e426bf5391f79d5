"""Takes snapshots, sends them, and fetches what their jobs wrote."""
