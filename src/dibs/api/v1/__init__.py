"""The native API."""

from dibs.api.v1 import (
    accounting,
    approvals,
    edits,
    groups,
    jobs,
    nodes,
    notifications,
    outcomes,
    people,
    queues,
    requeue,
    restores,
    service,
)

ROUTES = [
    jobs.ROUTES,
    groups.ROUTES,
    approvals.ROUTES,
    outcomes.ROUTES,
    edits.ROUTES,
    requeue.ROUTES,
    restores.ROUTES,
    queues.ROUTES,
    nodes.ROUTES,
    people.ROUTES,
    accounting.ROUTES,
    notifications.ROUTES,
    service.ROUTES,
]
