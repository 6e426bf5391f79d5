"""One machine: its GPUs, and the processes that run on them.

Keepers import this package without site-packages, so this file imports nothing.
"""
