"""One replica's Pod: its spec, its log and its end."""
