"""A whole workload, run through the real scheduler in simulated time. `study` is the entry point.

`trace` reads the jobs from a file, and `history` takes a server's instead. `quotas` gives the
queues to try, `engine` runs the jobs, and `summary` and `page` say what happened.
"""
