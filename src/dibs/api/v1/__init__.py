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
    restores,
    service,
)

ROUTES = [
    jobs.ROUTES,
    groups.ROUTES,
    edits.ROUTES,
    restores.ROUTES,
    queues.ROUTES,
    nodes.ROUTES,
    people.ROUTES,
    accounting.ROUTES,
    notifications.ROUTES,
    service.ROUTES,
]
