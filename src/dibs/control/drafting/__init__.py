"""Turning a submission's options into a `JobSpec`, with no access to the state."""
