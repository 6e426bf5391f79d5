"""The native API, which can do everything. dibs's own clients use no other."""

from dibs.api.v1 import (
    accounting,
    approval_rules,
    approvals,
    configs,
    edits,
    groups,
    jobs,
    nodes,
    notifications,
    outcomes,
    people,
    queues,
    service,
    workers,
)

ROUTES = [
    jobs.ROUTES,
    groups.ROUTES,
    approvals.ROUTES,
    approval_rules.ROUTES,
    outcomes.ROUTES,
    edits.ROUTES,
    configs.ROUTES,
    queues.ROUTES,
    nodes.ROUTES,
    workers.ROUTES,
    people.ROUTES,
    accounting.ROUTES,
    notifications.ROUTES,
    service.ROUTES,
]
