"""A snapshot's files: their list, their store, and their way between two machines.

The client, the server and workers all use this, so it blocks, and needs only the standard library.
"""
