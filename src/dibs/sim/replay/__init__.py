"""A whole workload, run through the real scheduler in simulated time. `study` is the entry point.

`trace` reads the jobs from a file, and `workload` takes a server's instead and gives the queues to
try. `engine` runs the jobs, and `summary` and `page` say what happened.
"""
