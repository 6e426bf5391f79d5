"""The native API."""

from dibs.api.v1 import jobs, queues, service

HANDLERS = [*jobs.HANDLERS, *queues.HANDLERS, *service.HANDLERS]
