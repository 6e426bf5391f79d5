"""Kills a real server at random moments under load, on a disk that jobs fill.

The verdict comes from a ledger that the jobs write themselves. It needs root, to mount a small
tmpfs in a mount namespace of its own:

    .venv/bin/python -m tests.checks.storm [--kills 500] [--seed 0]
"""
