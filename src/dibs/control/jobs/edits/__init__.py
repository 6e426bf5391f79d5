"""Edits of what is in the queue: a job's options, its place or its time limit, and a group."""
