"""SimpleTuner's routes, translated to the native handlers and services. No rule lives here."""

from dibs.api.compat import approvals, cloud, queue, system, workers

ROUTES = [queue.ROUTES, cloud.ROUTES, approvals.ROUTES, system.ROUTES, workers.ROUTES]
