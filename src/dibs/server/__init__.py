"""The server as a process: its options, locks and sockets, and putting its parts together."""
