"""SimpleTuner's routes, translated to the native handlers and services. No rule lives here."""

from dibs.api.compat import approvals, cloud, queue, system, workers

ROUTES = [queue.routes, cloud.routes, approvals.routes, system.routes, workers.routes]
