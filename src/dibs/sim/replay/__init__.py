"""A whole workload, run through the real scheduler in simulated time.

`trace` reads the jobs, with `columns`, `cells` and `moments`; `history` takes a server's instead.
`quotas` gives the queues to try, `engine` runs them, and `summary` and `page` say what happened.
`study` puts these together.
"""
