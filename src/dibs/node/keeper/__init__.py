"""The keeper: a small process that owns one attempt's processes at a time, and outlives the server.

Everything here uses only the standard library, so that a keeper is quick to fork, and goes on
working while the installation around it is upgraded.
"""
