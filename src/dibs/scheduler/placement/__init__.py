"""Choosing the nodes and GPUs on which a job runs."""
