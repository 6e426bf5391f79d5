"""The routes that only the dashboard needs. They are internal, and change with it."""

from dibs.api.dashboard import cluster, jobs, sweeps, viewer

ROUTES = [viewer.routes, jobs.routes, sweeps.routes, cluster.routes]
