"""The `dibs` command: parse, ask the server, print."""
