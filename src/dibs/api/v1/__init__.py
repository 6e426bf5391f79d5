"""The native API."""

from dibs.api.v1 import accounting, groups, jobs, nodes, notifications, people, queues, service

ROUTES = [
    jobs.ROUTES,
    groups.ROUTES,
    queues.ROUTES,
    nodes.ROUTES,
    people.ROUTES,
    accounting.ROUTES,
    notifications.ROUTES,
    service.ROUTES,
]
