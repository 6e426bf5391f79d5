"""Nodes and workers: their status, their administration, and a worker that joins or is lost."""
