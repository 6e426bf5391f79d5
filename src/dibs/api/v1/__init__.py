"""The native API."""

from dibs.api.v1 import (
    accounting,
    actions,
    approvals,
    edits,
    groups,
    jobs,
    nodes,
    notifications,
    outcomes,
    people,
    queues,
    service,
)

ROUTES = [
    jobs.ROUTES,
    groups.ROUTES,
    approvals.ROUTES,
    outcomes.ROUTES,
    edits.ROUTES,
    actions.ROUTES,
    queues.ROUTES,
    nodes.ROUTES,
    people.ROUTES,
    accounting.ROUTES,
    notifications.ROUTES,
    service.ROUTES,
]
