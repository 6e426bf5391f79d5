"""The native API, which can do everything. dibs's own clients use no other."""

from dibs.api.v1 import (
    accounting,
    approval_rules,
    approvals,
    briefs,
    configs,
    drains,
    files,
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
    jobs.routes,
    groups.routes,
    briefs.routes,
    files.routes,
    approvals.routes,
    approval_rules.routes,
    outcomes.routes,
    configs.routes,
    queues.routes,
    nodes.routes,
    drains.routes,
    workers.routes,
    people.routes,
    accounting.routes,
    notifications.routes,
    service.routes,
]
