"""The native API."""

from dibs.api.v1 import (
    accounting,
    edits,
    groups,
    jobs,
    nodes,
    notifications,
    people,
    queues,
    requeue,
    service,
)

ROUTES = [
    jobs.ROUTES,
    groups.ROUTES,
    edits.ROUTES,
    requeue.ROUTES,
    queues.ROUTES,
    nodes.ROUTES,
    people.ROUTES,
    accounting.ROUTES,
    notifications.ROUTES,
    service.ROUTES,
]
