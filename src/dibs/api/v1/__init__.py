"""The native API."""

from dibs.api.v1 import accounting, jobs, people, queues, service

ROUTES = [jobs.ROUTES, queues.ROUTES, people.ROUTES, accounting.ROUTES, service.ROUTES]
