"""The routes that SimpleTuner's clients use. Their oddities stay in this folder."""

from dibs.api.compat import approvals, cloud, queue, system, workers

ROUTES = [queue.ROUTES, cloud.ROUTES, approvals.ROUTES, system.ROUTES, workers.ROUTES]
