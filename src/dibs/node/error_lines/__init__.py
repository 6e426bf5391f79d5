"""Finds the line of a failed job's output that says why it failed."""
