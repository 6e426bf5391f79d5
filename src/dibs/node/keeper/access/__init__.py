"""The ways into a running job: its terminal or its input, and commands that run beside it."""
